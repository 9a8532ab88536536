package roster

import "time"

// subscribeTimeout is how long a publisher waits for a consumer that it reaches
// only through other nodes, counted from when the consumer's profile changed or
// the publisher attached to the node. Like absenceTimeout, it must outlast the
// longest pause between attempts to reconnect.
const subscribeTimeout = absenceTimeout

// A candidate is a node on which this instance could publish.
type candidate[N comparable] struct {
	node     N
	attached time.Time     // when this instance attached to the node
	lag      time.Duration // how long the node has owed an answer, if it is stalled
	rank     uint64        // breaks ties
}

// A score compares candidates. Lower is better, and an earlier field outweighs
// all later ones.
type score struct {
	pending int // receivers that are expected to subscribe on the node shortly
	missing int // receivers that are subscribed only on other nodes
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

// choose returns the candidate with the best score. It reports false if every
// candidate has a pending receiver, in which case the publisher must wait.
// If a.Instance is set, that instance must be in the table. Otherwise consumers
// must be those of a.ContentType in the table's present view.
func (t *table[N]) choose(candidates []candidate[N], a *Audience, consumers []Consumer, self uint64, now time.Time) (node N, ok bool) {
	var best score
	for i := range candidates {
		c := &candidates[i]
		s := score{lag: c.lag, rank: c.rank}
		switch {
		case a.Instance == 0:
			s.pending, s.missing = t.countUnreached(c, consumers, a.Service, self, now)
		case a.Instance != self:
			// An instance that is not ready may still have its inbox on the node.
			if p, on := t.members[a.Instance].on[c.node]; !on {
				s.pending = 1
			} else if !p.ready {
				s.missing = 1
			}
		}
		if i == 0 || s.better(best) {
			node, best = c.node, s
		}
	}
	return node, len(candidates) > 0 && best.pending == 0
}

// countUnreached counts the consumers that have no member ready on a candidate.
// If service is not empty, it counts only that service's.
func (t *table[N]) countUnreached(c *candidate[N], consumers []Consumer, service string, self uint64, now time.Time) (pending, missing int) {
	for _, consumer := range consumers {
		if service != "" && consumer.Members[0].Name != service {
			continue
		}
		var here, elsewhere, changing bool
		for _, member := range consumer.Members {
			m := t.members[member.Token]
			here = m.readyOn(c.node) || m.Token == self
			if here {
				break
			}
			elsewhere = elsewhere || len(m.on) > 0
			changing = changing || len(m.on) > 0 && now.Sub(m.changed) < subscribeTimeout
		}
		switch {
		case here:
		case changing || now.Sub(c.attached) < subscribeTimeout:
			pending++
		case elsewhere:
			missing++
		}
	}
	return pending, missing
}
