package replica

import (
	"maps"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/roster"
)

// facts are what one step needs from the broker and the roster. The step reads
// them before it takes the Store's lock, so they may be out of date by the time
// it has the lock. That cannot cause a stale read:
//
//   - Only a step sends a heartbeat, and a later step renews the lease with it.
//     So the facts that judge a heartbeat are newer than the heartbeat, and the
//     lease counts from when that was sent, however long the step was delayed.
//   - The snapshot holds times, not ages, and the quorum rule reads the clock
//     under the lock. An old snapshot is thus treated as an old list from
//     nsqlookupd, which the rule allows for.
//   - A link that opens meanwhile is not trusted until a later step. If one breaks
//     meanwhile, what came on it before is still complete, and the break wakes
//     run for another step at once.
//   - A goodbye is final, so missing one only makes a write wait longer. Missing a
//     new sibling can at worst make this replica start with an empty copy.
type facts struct {
	links      map[*broker.Node]*broker.Link // the subscription's live links; never changed
	cluster    broker.Snapshot
	maxMessage int
	siblings   []*roster.Member // read only while the session does not serve reads
	departed   []uint64         // those of Store.unheard that have said goodbye
}

// readFacts must be called on the goroutine of run, without mu.
func (s *Store) readFacts() facts {
	// The links come first, so that the snapshot is at least as new as they are.
	links, now := s.sub.Load().Links(), time.Now()
	maps.DeleteFunc(links, func(_ *broker.Node, l *broker.Link) bool { return !l.Alive(now) })
	f := facts{links: links, cluster: s.config.Cluster.Snapshot(), maxMessage: s.config.Cluster.MaxMessage()}

	// Only a session without a copy needs the siblings, and it never serves reads.
	if ss := s.session.Load(); ss != nil && !ss.serves(s.clock.local()) {
		f.siblings = s.siblings()
	}
	for _, token := range s.unheard {
		if s.config.Roster.SaidGoodbye(token) {
			f.departed = append(f.departed, token)
		}
	}
	return f
}

// noteDepartures marks the peers that have said goodbye to the roster, and lists
// those about which the next step must ask. The caller holds mu.
func (s *Store) noteDepartures(departed []uint64) {
	for _, token := range departed {
		if p := s.peers[token]; p != nil {
			p.departed = true
		}
	}
	s.unheard = s.unheard[:0]
	for token, p := range s.peers {
		if p.next == 0 && !p.departed {
			s.unheard = append(s.unheard, token)
		}
	}
}
