//go:build unix

package chaos

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony"
)

// Multicast and direct events are "live events" here: colony owes them only to
// live instances. Every instance sends them, and every replica handles them. This
// file records what happens, and audit_test.go judges it.

const (
	multicastType = "multicast"
	directType    = "direct"

	// These have room for twice liveLength at the full rate. Longer runs send less often.
	liveLength      = 10 * time.Minute
	maxLiveEvents   = 1 << 21
	maxPublications = 1 << 19
	maxLiveBatch    = 12

	// colony repairs what an instance missed out of the roster for repairTime.
	// The test expects a little less.
	repairTime  = 30 * time.Second
	recently    = 20 * time.Second
	longAbsence = 25 * time.Second
)

func isLiveFlaky(n int64) bool   { return n%101 == 1 }
func isLivePoison(n int64) bool  { return n%499 == 2 }
func isLiveDelayed(n int64) bool { return n%37 == 3 }
func isLiveSlow(n int64) bool    { return n%53 == 4 }

// A publication is one Publish of live events. Its sender fills in the plain
// fields before it stores the state that makes them count.
type publication struct {
	state        atomic.Uint32
	sender       runID
	first, count int64
	began, ended moment
	to           audience
	receivers    [len(cast)]sighting
}

// The states of a publication.
const (
	publishing = iota + 1
	accepted
	refused
)

// An audience is whom a publication addresses. The zero value is every replica.
type audience struct {
	service int   // one more than an index of services
	run     runID // of a direct event
}

func (a audience) includes(l *ledger, id runID) bool {
	return (a.run == 0 || a.run == id) && (a.service == 0 || a.service-1 == cast[l.runs[id].part].service)
}

// A sighting is the newest run of a part that the sender had seen in Members, with
// its handlers live, before a Publish began.
type sighting struct {
	run           runID
	before, after bool  // it was listed then
	last          int64 // when it had last been listed, in Unix nanoseconds
}

type liveEvent struct {
	parts    [len(cast)]liveMark
	services [len(services)]struct {
		poisoned, dead atomic.Uint32 // planned permanent failures, and dead letters
		firstDead      moment
	}
}

// A liveMark says what the runs of one part did with an event. They never overlap,
// and a run that is owed an event is the first that can get it.
type liveMark struct {
	starts     atomic.Uint32 // the latest run to start it, shifted by 16, plus how often it did
	finishedBy atomic.Uint32 // the first run to get past its planned retry
	started    moment        // the latest start
}

// start returns how often a run has now started the event.
func (m *liveMark) start(id runID) uint32 {
	for {
		old := m.starts.Load()
		next := max(old, uint32(id)<<16) + 1
		if m.starts.CompareAndSwap(old, next) {
			return next & 0xffff
		}
	}
}

// A lookout remembers whom an instance has seen in Members.
type lookout struct {
	mu   sync.Mutex
	seen [len(cast)]sighting
}

// look reads Members, and returns all sightings with before set for those listed.
func (in *instance) look() [len(cast)]sighting {
	in.lookout.mu.Lock()
	defer in.lookout.mu.Unlock()
	seen, now := &in.lookout.seen, time.Now()
	for i := range seen {
		seen[i].before = false
	}
	for _, m := range in.Members() {
		id := runOf(m.ID)
		r := &in.ledger.runs[id]
		if id >= seen[r.part].run && r.subscribed.came() && slices.Contains(m.Consumes, multicastType) && slices.Contains(m.Consumes, directType) {
			seen[r.part] = sighting{run: id, before: true, last: now.UnixNano()}
		}
	}
	for _, s := range seen {
		if s.run != 0 && now.Sub(time.Unix(0, s.last)) > longAbsence {
			absent := &in.ledger.runs[s.run].absent[in.index]
			absent.from.CompareAndSwap(0, s.last)
			absent.until.mark()
		}
	}
	return *seen
}

// multicast sends a few events to every replica, or to those of one service.
func (in *instance) multicast(ctx context.Context) {
	var to audience
	if rand.IntN(4) == 0 {
		to.service = 1 + rand.IntN(len(services))
	}
	in.publishLive(ctx, multicastType, to, in.look())
}

// direct sends a few events to one replica, which may be this one.
func (in *instance) direct(ctx context.Context) {
	seen, part := in.look(), rand.IntN(len(cast))
	if seen[part].before {
		in.publishLive(ctx, directType, audience{1 + cast[part].service, seen[part].run}, seen)
	}
}

// publishLive never sends an event again, so every repeat is colony's.
func (in *instance) publishLive(ctx context.Context, contentType string, to audience, seen [len(cast)]sighting) {
	l, count := in.ledger, 1+rand.Int64N(maxLiveBatch)
	first, index := l.liveIssued.Add(count)-count, l.publicationCount.Add(1)-1
	if first+count > maxLiveEvents || index >= maxPublications {
		return // the audit reports it
	}
	batch := make([]colony.Message, count)
	for i := range batch {
		n, m := first+int64(i), &batch[i]
		*m = colony.Message{ContentType: contentType, Payload: binary.BigEndian.AppendUint64(nil, uint64(n))}
		m.Payload = binary.BigEndian.AppendUint64(m.Payload, uint64(index))
		if to.service != 0 {
			m.ToName = services[to.service-1]
		}
		if to.run != 0 {
			m.ToID = l.name(to.run)
		}
		if isLiveDelayed(n) {
			m.NotBefore = time.Now().Add(rand.N(time.Second))
			m.Payload = binary.BigEndian.AppendUint64(m.Payload, uint64(m.NotBefore.UnixNano()))
		}
	}
	p := &l.publications[index]
	p.sender, p.first, p.count, p.to, p.receivers = in.run, first, count, to, seen
	p.began.mark()
	p.state.Store(publishing)

	err := in.Publish(ctx, batch...)
	for i, s := range in.look() {
		p.receivers[i].after = s.before && s.run == seen[i].run
	}
	p.ended.mark()
	if err != nil {
		p.state.Store(refused)
		return
	}
	p.state.Store(accepted)
	l.liveAccepted.Add(count)
}

func (in *instance) handleLive(_ context.Context, m colony.Message) ([]byte, error) {
	l, n, now := in.ledger, number(m), time.Now()
	event := &l.liveEvents[n]
	if p := &l.publications[binary.BigEndian.Uint64(m.Payload[8:])]; !p.to.includes(l, in.run) {
		in.report(strayLive, "%s was not for this instance", origin(m))
	}
	if isLiveDelayed(n) {
		if due := time.Unix(0, int64(binary.BigEndian.Uint64(m.Payload[16:]))); now.Before(due) {
			in.report(strayLive, "%s was not due until %s", origin(m), clock(due))
		}
	}

	mark, planned := &event.parts[in.index], uint32(1)
	if isLiveFlaky(n) {
		planned++
	}
	starts, previous := mark.start(in.run), mark.started.Swap(now.UnixNano())
	switch {
	case starts > planned:
		in.report(repeatedLive, "%s: start %d of %d planned; the last was at %s", origin(m), starts, planned, clock(time.Unix(0, previous)))
	case starts < planned:
		return nil, errPlanned
	case isLiveSlow(n):
		time.Sleep(100 * time.Millisecond)
	}
	mark.finishedBy.CompareAndSwap(0, uint32(in.run))
	if isLivePoison(n) {
		event.services[in.service].poisoned.Add(1)
		return nil, colony.Permanent(errPlanned)
	}
	return nil, nil
}

// readLiveDead returns the handler for one service's dead letters of live events.
func (in *instance) readLiveDead(service int) colony.Func {
	return func(_ context.Context, m colony.Message) ([]byte, error) {
		fate := &in.ledger.liveEvents[number(m)].services[service]
		fate.firstDead.markOnce()
		fate.dead.Add(1)
		if !isLivePoison(number(m)) {
			in.log.Info("dead letter", "of", services[service], "event", number(m), "sent", clock(m.Time), "by", m.FromID, "reason", m.Header[colony.HeaderReason])
		}
		return nil, nil
	}
}
