package replica

import (
	"context"
	"maps"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
)

// pollInterval is the pause between steps while the Store waits for a quorum, a
// copy, an echo or an acknowledgement.
const pollInterval = 20 * time.Millisecond

// A session is a period in which this replica has missed no write. The Store's
// lock guards every field except serveUntil and table.
type session struct {
	serveUntil atomic.Int64 // reads are served before this local time
	table      *table

	id       int64 // the shared time at which it began
	started  time.Time
	unbroken map[*broker.Node]*broker.Link // the links that have missed no message
	leaseEnd int64                         // the local time at which the session ends, unless renewed
	leased   bool                          // a heartbeat has come back through a quorum
	synced   bool                          // table holds a complete copy

	seq       uint64
	lastClaim uint64       // the Seq of the last heartbeat with a claim
	queue     []*heartbeat // not yet sent; the last may still grow
	inFlight  *heartbeat   // sent, and not yet back through a quorum
	unacked   []*heartbeat // back, with writes that some peer has yet to confirm
	lastSent  int64

	transfer      *transfer
	buffered      [][]byte // entries that arrived before the copy did
	bufferedBytes int64
}

func (ss *session) serves(now int64) bool { return now < ss.serveUntil.Load() }

// run drives the sessions until the Store is closed.
func (s *Store) run() {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		changed := s.config.Cluster.Changed.Next()
		if s.session.Load() == nil {
			s.beginSession()
		}
		runtime.Gosched() // lets writers that are ready join the next heartbeat
		timer.Reset(s.step())
		select {
		case <-s.ctx.Done():
			return
		case <-s.wakeup:
		case <-changed:
		case <-timer.C:
		}
	}
}

// beginSession starts a session if the subscription has links to a quorum of
// nsqd.
func (s *Store) beginSession() {
	links, started := s.sub.Load().Links(), time.Now()
	if s.config.Roster.Err() != nil {
		return
	}
	cluster, maxMessage := s.config.Cluster.Snapshot(), s.config.Cluster.MaxMessage()
	s.mu.Lock()
	if !s.hasQuorum(cluster, links, links) {
		s.mu.Unlock()
		return
	}
	s.maxMessage = maxMessage
	now := s.clock.local()
	ss := &session{table: newTable(s.config.MaxBytes), id: s.clock.tick(now), started: started, unbroken: links, leaseEnd: now + int64(leaseDuration)}
	ss.table.sweptAt.Store(now)
	for _, p := range s.peers {
		*p = peer{expires: p.expires, saidBye: p.saidBye}
	}
	if s.ctx.Err() == nil {
		s.session.Store(ss)
	}
	s.mu.Unlock()

	// Any replica that is subscribed may hold a lease from a heartbeat that this
	// one never saw. Each nsqd is asked who is subscribed, so that writes wait for
	// them all. An nsqd that does not answer does not count towards the quorum.
	ctx, cancel := context.WithTimeout(s.ctx, time.Second)
	defer cancel()
	var asking sync.WaitGroup
	for n := range maps.Clone(links) {
		asking.Go(func() {
			tokens, err := n.Owners(ctx, s.config.Topic)
			s.mu.Lock()
			defer s.mu.Unlock()
			if err != nil {
				delete(ss.unbroken, n)
			}
			for token := range tokens {
				if token != s.config.Token {
					p := s.peer(token)
					p.expires = max(p.expires, now+int64(peerTimeout))
				}
			}
		})
	}
	asking.Wait()

	cluster = s.config.Cluster.Snapshot()
	s.mu.Lock()
	defer s.unlockAndFlush()
	if !s.hasQuorum(cluster, ss.unbroken, ss.unbroken) {
		s.endSession()
	}
}

// hasQuorum reports whether links reach a quorum of nsqd. intact holds the links
// that have missed no message. The caller holds mu.
func (s *Store) hasQuorum(cluster broker.Snapshot, links, intact map[*broker.Node]*broker.Link) bool {
	return s.quorum.satisfied(cluster, time.Now(), func(n *broker.Node) contact {
		switch links[n] {
		case nil:
			return unreached
		case intact[n]:
			return unbroken
		}
		return reconnected
	})
}

// endSession stops serving reads and wakes the waiting writers, which repeat
// their writes in the next session. The caller holds mu.
func (s *Store) endSession() {
	ss := s.session.Swap(nil)
	if ss == nil {
		return
	}
	ss.serveUntil.Store(0)
	if ss.inFlight != nil {
		ss.queue = append(ss.queue, ss.inFlight)
	}
	for _, b := range append(ss.queue, ss.unacked...) {
		close(b.done)
	}
	if ss.synced && !s.outage && s.ctx.Err() == nil {
		s.outage, s.effects.lostLease = true, true
	}
}

// step does whatever is due, and returns the time until the next step.
func (s *Store) step() time.Duration {
	f := s.readFacts()
	s.mu.Lock()
	defer s.unlockAndFlush()
	s.maxMessage = f.maxMessage
	s.noteDepartures(f.departed)
	outvoted := s.quorum.outvoted(f.cluster, time.Now())
	s.outvoted, s.effects.outvoted = outvoted, outvoted && !s.outvoted
	ss, now := s.session.Load(), s.clock.local()
	if ss != nil {
		maps.DeleteFunc(ss.unbroken, func(n *broker.Node, l *broker.Link) bool { return f.links[n] != l })
	}
	if ss == nil || len(ss.unbroken) == 0 || now >= ss.leaseEnd || ss.bufferedBytes > s.config.MaxBytes+maxBufferExcess {
		s.endSession()
		s.effects.changed = true // the waiting callers check whether the cause is now final
		return 5 * pollInterval
	}

	s.renewLease(ss, f.cluster, now)
	if ss.leased && !ss.synced {
		s.syncCopy(ss, f.siblings, now)
	}
	s.completeWrites(ss, now)
	s.sendHeartbeat(ss, &f, now)

	// Reads stop as soon as the quorum is lost, even within the lease, because a
	// new replica might not find this one in the channel list of any nsqd that it
	// asks.
	hasQuorum := s.hasQuorum(f.cluster, f.links, ss.unbroken)
	if !hasQuorum || !ss.synced {
		ss.serveUntil.Store(0)
		// The session can continue if the unreachable nsqd turns out to have
		// stopped. But if only a reconnected nsqd would restore the quorum, the
		// session must end, because that nsqd may have accepted writes while the
		// link was down.
		if !hasQuorum && s.hasQuorum(f.cluster, f.links, f.links) {
			s.endSession()
		}
		return pollInterval
	}
	s.lastServed.Store(now)
	if was := ss.serveUntil.Swap(ss.leaseEnd); was <= now {
		s.everSynced.Store(true)
		s.effects.changed = true
		if s.outage {
			s.outage, s.effects.recovered = false, true
		}
	}
	if ss.inFlight != nil || len(ss.unacked) > 0 {
		return pollInterval
	}
	return time.Duration(ss.lastSent-now) + heartbeatInterval
}
