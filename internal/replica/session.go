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

// hurriedStep is the pause between steps while something is awaited.
const hurriedStep = 20 * time.Millisecond

// A session is a stretch of time in which this replica has missed no write.
// The Store's lock guards all but until and table.
type session struct {
	until atomic.Int64 // reads are served before this local time
	table *table

	id      int64 // the shared time at which it began
	started time.Time
	links   map[*broker.Node]*broker.Link // those on which nothing has been missed
	lease   int64                         // local time at which the session ends, unless a beat returns
	proven  bool                          // a beat has returned
	synced  bool

	seq       uint64
	lastClaim uint64  // the Seq of the last beat with a claim
	queue     []*beat // not yet sent; the last may still grow
	flying    *beat   // sent, not yet back
	unacked   []*beat // back, with writes that some peer has yet to confirm
	lastSent  int64

	transfer     *transfer
	backlog      [][]byte // entries that came before the copy did
	backlogBytes int64
}

func (ss *session) serves(now int64) bool { return now < ss.until.Load() }

// run drives the sessions until the Store is closed.
func (s *Store) run() {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		changed := s.config.Cluster.Changed.Next()
		if s.session.Load() == nil {
			s.begin()
		}
		runtime.Gosched() // lets writers that are ready join the next beat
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

// begin starts a session, if a quorum of nsqd can be reached.
func (s *Store) begin() {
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
	ss := &session{table: newTable(s.config.MaxBytes), id: s.clock.tick(now), started: started, links: links, lease: now + int64(lease)}
	for _, p := range s.peers {
		*p = peer{expires: p.expires, gone: p.gone}
	}
	if s.ctx.Err() == nil {
		s.session.Store(ss)
	}
	s.mu.Unlock()

	// Whoever is subscribed may hold a lease from a beat that came before our time.
	ctx, cancel := context.WithTimeout(s.ctx, time.Second)
	defer cancel()
	var asking sync.WaitGroup
	for n := range maps.Clone(links) {
		asking.Go(func() {
			tokens, err := n.Owners(ctx, s.config.Topic)
			s.mu.Lock()
			defer s.mu.Unlock()
			if err != nil {
				delete(ss.links, n)
			}
			for token := range tokens {
				if token != s.config.Token {
					p := s.peer(token)
					p.expires = max(p.expires, now+int64(patience))
				}
			}
		})
	}
	asking.Wait()

	cluster = s.config.Cluster.Snapshot()
	s.mu.Lock()
	defer s.unlockAndFlush()
	if !s.hasQuorum(cluster, ss.links, ss.links) {
		s.end()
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

// end closes the session, and sends its writers to the next.
func (s *Store) end() {
	ss := s.session.Swap(nil)
	if ss == nil {
		return
	}
	ss.until.Store(0)
	if ss.flying != nil {
		ss.queue = append(ss.queue, ss.flying)
	}
	for _, b := range append(ss.queue, ss.unacked...) {
		close(b.done)
	}
	if ss.synced && !s.outage && s.ctx.Err() == nil {
		s.outage, s.effects.lostLease = true, true
	}
}

// step does what is due, and returns how long nothing else will be.
func (s *Store) step() time.Duration {
	f := s.readFacts()
	s.mu.Lock()
	defer s.unlockAndFlush()
	s.maxMessage = f.maxMessage
	s.noteDepartures(f.departed)
	ss, now := s.session.Load(), s.clock.local()
	if ss != nil {
		maps.DeleteFunc(ss.links, func(n *broker.Node, l *broker.Link) bool { return f.links[n] != l })
	}
	if ss == nil || len(ss.links) == 0 || now >= ss.lease || ss.backlogBytes > s.config.MaxBytes+maxBacklog {
		s.end()
		s.effects.changed = true // the waiting callers check whether the cause is now final
		return 5 * hurriedStep
	}

	s.land(ss, f.cluster, now)
	if ss.proven && !ss.synced {
		s.join(ss, f.siblings, now)
	}
	s.settle(ss, now)
	s.send(ss, &f, now)

	// Without a quorum, a new replica might not find this one in any channel list.
	linked := s.hasQuorum(f.cluster, f.links, ss.links)
	if !linked || !ss.synced {
		ss.until.Store(0)
		// The session goes on if a lost nsqd turns out to be dead. One that is
		// back may have taken writes meanwhile.
		if !linked && s.hasQuorum(f.cluster, f.links, f.links) {
			s.end()
		}
		return hurriedStep
	}
	s.lastServed.Store(now)
	if was := ss.until.Swap(ss.lease); was <= now {
		s.everSynced.Store(true)
		s.effects.changed = true
		if s.outage {
			s.outage, s.effects.recovered = false, true
		}
	}
	if ss.flying != nil || len(ss.unacked) > 0 {
		return hurriedStep
	}
	return time.Duration(ss.lastSent-now) + beatInterval
}
