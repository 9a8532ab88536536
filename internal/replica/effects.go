package replica

import "github.com/colonymq/colony/internal/broker"

// effects are what the Store has decided under its lock, and does after
// unlocking.
//
// Two goroutines may therefore send in another order than they decided in. That
// is safe. Only run sends heartbeats and logs, so those keep their order, and
// Close sends its Bye after run has returned. Other goroutines send only
// acknowledgements, which already overtake each other on different nsqd: each
// carries the time at which it was decided, and the receiver keeps the latest. A
// heartbeat that leaves late only shortens its lease, which counts from the
// decision to send it.
type effects struct {
	posts     []post
	changed   bool // wake the callers that wait for a lease
	lostLease bool // log the start of an outage
	recovered bool // log its end
	outvoted  bool // log that the replicas disagree about the nsqd
}

// A post is a message to publish without waiting for nsqd's answer.
type post struct {
	node  *broker.Node
	topic string
	body  []byte
}

// post queues a message for unlockAndFlush. The caller holds mu.
func (s *Store) post(node *broker.Node, topic string, body []byte) {
	s.effects.posts = append(s.effects.posts, post{node, topic, body})
}

// unlockAndFlush releases mu and then carries out the queued effects. Code that
// may have queued one must unlock in this way.
func (s *Store) unlockAndFlush() {
	e := s.effects
	s.effects = effects{}
	s.mu.Unlock()

	for _, p := range e.posts {
		p.node.Post(p.topic, p.body)
	}
	if e.changed {
		s.changed.Broadcast()
	}
	if e.lostLease {
		s.config.Logger.Warn("colony: the cache has lost its lease, and misses until it has synced again")
	}
	if e.outvoted {
		s.config.Logger.Error("colony: " + errOutvoted.Error())
	}
	if e.recovered {
		s.config.Logger.Info("colony: the cache has recovered")
	}
}
