package rpc

import (
	"slices"
	"time"

	"github.com/colonymq/colony/internal/roster"
)

// burst is the longest pause between two calls that are likely to share a bundle.
const burst = 2 * time.Millisecond

// A balancer chooses among the replicas of one service. It has no lock, clock or I/O
// of its own.
type balancer struct {
	load     map[uint64]int // this instance's open calls at each replica
	last     uint64         // the replica that got the last call
	lastTime time.Time
	turn     int // breaks ties
}

// pick returns the replica for a call, and counts it until done. A call goes where
// the fewest are open. But if the handler is quick, a burst of calls stays with one
// replica while that can start them at once, so that they share a bundle.
func (b *balancer) pick(c *roster.Consumer, quick bool, now time.Time) (token uint64) {
	stay := quick && now.Sub(b.lastTime) < burst && b.load[b.last] > 0 && b.load[b.last] < c.Workers
	for i := range c.Members {
		m := c.Members[(b.turn+i)%len(c.Members)]
		if stay && m.Token == b.last {
			token = m.Token
			break
		}
		if token == 0 || b.load[m.Token] < b.load[token] {
			token = m.Token
		}
	}
	if token != b.last || !stay {
		b.turn = 1 + slices.IndexFunc(c.Members, func(m *roster.Member) bool { return m.Token == token })
	}
	if b.load == nil {
		b.load = map[uint64]int{}
	}
	b.last, b.lastTime = token, now
	b.load[token]++
	return token
}

// done says that a call is no longer open.
func (b *balancer) done(token uint64) {
	if b.load[token]--; b.load[token] == 0 {
		delete(b.load, token)
	}
}
