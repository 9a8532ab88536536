package ledger

import (
	"time"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

// askAgainAfter is how long a claim waits for an answer, or for another replica to
// let go, before it asks again.
const askAgainAfter = 500 * time.Millisecond

// A claim is the request of one doubtful delivery to run its envelopes. It asks every
// sibling in a round, and wins if none holds them or has a better claim.
type claim[C comparable] struct {
	by C
	numbers.List
	round    uint64          // 0 between rounds
	answered map[uint64]bool // the siblings that have no objection in this round
	askAt    time.Time
	waiting  bool        // it has met another copy
	opposed  numbers.Set // the numbers held by the replica that last made it wait
}

// An outcome is news for the maker of a claim.
type outcome[C comparable] struct {
	to C
	// If waiting is set, another copy is running or about to, and the claim goes on.
	// Otherwise the claim is over, and won is what this replica now holds.
	waiting bool
	won     numbers.Set
}

// claim starts a claim.
func (b *book[C]) claim(by C, l numbers.List, now time.Time) {
	c := &claim[C]{by: by, List: l}
	b.claims[by] = c
	b.contested.Add(l)
	b.advance(c, now)
}

// withdraw ends a claim, and returns its numbers that are not finished. It reports
// false if the claim was over already.
func (b *book[C]) withdraw(by C) (unfinished numbers.Set, ok bool) {
	c := b.claims[by]
	if c == nil {
		return nil, false
	}
	b.endRound(c)
	delete(b.claims, by)
	return c.Set.Subtract(b.finished.Of(c.Sequence)), true
}

// advanceAll lets every claim see what has changed, and ask again if that is due.
func (b *book[C]) advanceAll(now time.Time) {
	for _, c := range b.claims {
		b.advance(c, now)
	}
}

func (b *book[C]) advance(c *claim[C], now time.Time) {
	c.Set = c.Set.Subtract(b.finished.Of(c.Sequence))
	switch {
	case len(c.Set) == 0:
		b.resolve(c)
		return
	case c.Set.Overlaps(b.held[c.Sequence]):
		c.opposed = c.Set.Intersect(b.held[c.Sequence])
		b.yield(c, now)
		return
	case c.round == 0 && now.Before(c.askAt):
		return
	case c.round == 0:
		b.rounds++
		c.round, c.answered, b.byRound[b.rounds] = b.rounds, map[uint64]bool{}, c
	}

	won, due := true, !now.Before(c.askAt)
	for token := range b.siblings {
		if won = won && c.answered[token]; due && !c.answered[token] {
			b.send(token, wire.Control{Verb: wire.Claim, Round: c.round, Numbers: []numbers.List{c.List}})
		}
	}
	if won {
		add(b.held, c.List)
		b.resolve(c)
	} else if due {
		c.askAt = now.Add(askAgainAfter)
	}
}

func (b *book[C]) resolve(c *claim[C]) {
	b.endRound(c)
	delete(b.claims, c.by)
	b.outcomes = append(b.outcomes, outcome[C]{to: c.by, won: c.Set})
}

// yield ends a claim's round, and has the next begin at a given time.
func (b *book[C]) yield(c *claim[C], until time.Time) {
	b.endRound(c)
	if c.askAt = until; !c.waiting {
		c.waiting = true
		b.outcomes = append(b.outcomes, outcome[C]{to: c.by, waiting: true})
	}
}

func (b *book[C]) endRound(c *claim[C]) {
	delete(b.byRound, c.round)
	c.round = 0
}

// receive takes a control from another replica.
func (b *book[C]) receive(from uint64, c *wire.Control, now time.Time) {
	// Only a known sibling is asked about this replica's later claims, so an answer to
	// any other would not stay true. It will ask again.
	if _, known := b.siblings[from]; !known && (c.Verb == wire.Hello || c.Verb == wire.Claim) {
		return
	}
	switch c.Verb {
	case wire.Hello:
		b.sendContested(from, c.Round)
	case wire.Contested:
		b.synced(from, c.Round, c.Numbers)
	case wire.Claim:
		for _, l := range c.Numbers {
			b.judge(from, c.Round, l, now)
		}
	case wire.Finished:
		for _, l := range c.Numbers {
			b.finished.Add(l)
		}
	case wire.Verdict:
		if len(c.Numbers) == 2 {
			b.judged(from, c.Round, c.Busy, c.Numbers[0], c.Numbers[1].Set, now)
		}
	}
}

// judged takes a sibling's answer to a claim.
func (b *book[C]) judged(by, round uint64, busy bool, finished numbers.List, held numbers.Set, now time.Time) {
	b.finished.Add(finished)
	if own := b.byRound[round]; own != nil {
		if own.answered[by] = !busy; busy {
			own.opposed = held
			b.yield(own, now.Add(askAgainAfter))
		}
		b.advance(own, now)
	}
}

// unopposed returns the numbers of a claim that wait only because a replica holds
// others of the same claim.
func (b *book[C]) unopposed(by C) numbers.Set {
	if c := b.claims[by]; c != nil && c.Set.Overlaps(c.opposed) {
		return c.Set.Subtract(c.opposed)
	}
	return nil
}

// judge records a sibling's claim, and answers it. Of two claims that meet, the one
// with the lower token wins.
func (b *book[C]) judge(from, round uint64, l numbers.List, now time.Time) {
	b.contested.Add(l)
	finished := numbers.List{Sequence: l.Sequence, Set: l.Set.Intersect(b.finished.Of(l.Sequence))}
	held := numbers.List{Sequence: l.Sequence, Set: l.Set.Intersect(b.held[l.Sequence])}
	busy := len(held.Set) > 0
	for _, own := range b.byRound {
		switch {
		case own.Sequence != l.Sequence || !own.Set.Overlaps(l.Set):
		case b.self < from:
			busy = true
		default:
			b.yield(own, now.Add(askAgainAfter))
		}
	}
	b.send(from, wire.Control{Verb: wire.Verdict, Round: round, Busy: busy, Numbers: []numbers.List{finished, held}})
}
