package roster

import (
	"cmp"
	"errors"
	"hash/fnv"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
)

// ErrGone means that the instance to which a message was addressed is no more.
var ErrGone = errors.New("the instance is gone")

var errPending = errors.New("waiting for the receivers to connect to nsqd")

// An Audience says who must get what is published.
type Audience struct {
	Instance    uint64 // if not 0, this instance alone; otherwise
	ContentType string // the consumers of this content type,
	Service     string // in this service alone, if not empty

	Via *broker.Node // to be preferred, if not nil
	// Anchored makes every instance prefer the same node. Otherwise they spread
	// over the cluster.
	Anchored bool
}

// A score says how unfit a node is. The fields are in order of weight.
type score struct {
	pending int // consumers that should be there in a moment
	missing int // consumers that only other nodes reach
	lag     time.Duration
	rank    uint64
}

func (s score) better(other score) bool {
	switch {
	case s.pending != other.pending:
		return s.pending < other.pending
	case s.missing != other.missing:
		return s.missing < other.missing
	case s.lag != other.lag:
		return s.lag < other.lag
	}
	return s.rank < other.rank
}

// Pick chooses the node on which to publish to a topic: one on which the whole
// audience listens. If there is none yet, the caller should soon try again. It
// also returns a number that changes when a new service starts to share the
// content type.
func (r *Roster) Pick(topic string, a Audience) (n *broker.Node, generation int, err error) {
	now := time.Now()
	if !r.hasLease(now) {
		return nil, 0, cmp.Or(r.Err(), errPending)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if a.Instance != 0 && r.gone(a.Instance, a.Via) {
		return nil, 0, ErrGone
	}
	if a.Instance != 0 && r.table.members[a.Instance] == nil {
		return nil, 0, errPending
	}
	var best *attachment
	var bestScore score
	attachments := *r.synced.Load()
	for _, p := range attachments {
		if !p.alive(now) {
			continue
		}
		s := r.score(p, a, now)
		if len(attachments) > 1 {
			s.lag, s.rank = p.node.Lag(now), r.rank(p.node, topic, a)
		}
		if best == nil || s.better(bestScore) {
			best, bestScore = p, s
		}
	}
	if best == nil || bestScore.pending > 0 {
		r.Hurry()
		return nil, 0, errPending
	}
	return best.node, len(r.table.services[a.ContentType]), nil
}

// Gone reports whether an instance that was heard through a node is no more.
func (r *Roster) Gone(token uint64, via *broker.Node) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.gone(token, via)
}

func (r *Roster) gone(token uint64, via *broker.Node) bool {
	if _, left := r.table.tombstones[token]; left {
		return true
	}
	// A request can arrive before the introductions on its node are over.
	synced := *r.synced.Load()
	syncing := len(synced) < len(r.attachments) ||
		via != nil && via.Connected() && !slices.ContainsFunc(synced, func(p *attachment) bool { return p.node == via })
	return r.table.members[token] == nil && !syncing
}

func (r *Roster) score(p *attachment, a Audience, now time.Time) (s score) {
	if a.Instance != 0 {
		// An inbox is there whatever else its owner is subscribing to.
		if _, on := r.table.members[a.Instance].on[p.node]; !on && a.Instance != r.config.Token {
			s.pending++
		}
		return s
	}
	for _, c := range r.lockedView().Consumers(a.ContentType) {
		if a.Service != "" && c.Members[0].Name != a.Service {
			continue
		}
		var here, elsewhere, changing bool
		for _, member := range c.Members {
			m := r.table.members[member.Token]
			here = m.readyOn(p.node) || m.Token == r.config.Token
			if here {
				break
			}
			elsewhere = elsewhere || len(m.on) > 0
			changing = changing || len(m.on) > 0 && now.Sub(m.changed) < absenceTimeout
		}
		switch {
		case here:
		case changing || now.Sub(p.opened) < absenceTimeout:
			s.pending++
		case elsewhere:
			s.missing++
		}
	}
	return s
}

// rank orders equally fit nodes. It is stable, so that one publisher's
// messages to one topic stay on one node, and mostly in order.
func (r *Roster) rank(n *broker.Node, topic string, a Audience) uint64 {
	if n == a.Via {
		return 0
	}
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(n.String() + topic)) // never fails
	rank := hash.Sum64()
	if !a.Anchored {
		rank ^= r.config.Token
	}
	return rank | 1
}
