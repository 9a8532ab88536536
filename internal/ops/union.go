package ops

import (
	"cmp"
	"context"
	"errors"
	"math/bits"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

// A numberSet holds envelope numbers as bits. A queue spreads the numbers of a
// sequence over its nodes, so a [numbers.Set] would have a range for each letter,
// and would take quadratic time to fill.
type numberSet map[[2]uint64]uint64 // by sequence and number/64

func (s numberSet) add(l numbers.List) {
	for _, r := range l.Set {
		for n := r.First; n < r.End; n++ {
			s[[2]uint64{l.Sequence, n / 64}] |= 1 << (n % 64)
		}
	}
}

// lacks returns the numbers of a list that are not in the set.
func (s numberSet) lacks(l numbers.List) (absent numbers.Set) {
	for _, r := range l.Set {
		for n := r.First; n < r.End; n++ {
			if s[[2]uint64{l.Sequence, n / 64}]&(1<<(n%64)) == 0 {
				absent.Add(numbers.Range{First: n, End: n + 1})
			}
		}
	}
	return absent
}

// covers reports whether a list has numbers, and all of them are in the set.
func (s numberSet) covers(l numbers.List) bool { return len(l.Set) > 0 && len(s.lacks(l)) == 0 }

// countNotIn returns how many of the set's numbers another set lacks.
func (s numberSet) countNotIn(other numberSet) (n int) {
	for key, word := range s {
		n += bits.OnesCount64(word &^ other[key])
	}
	return n
}

// An origin is what is known of a connected nsqd after the scan of its originals.
type origin struct {
	broker.Record
	busy  bool // another consumer had some of its letters
	known bool // it holds no letter that the scan has not seen
}

// A union presents the dead letters of a queue and their standby copies as one
// queue, with each letter once. It gets the originals first. It does no I/O, except
// that it finishes the messages that are of no more use.
type union struct {
	// visit gets each letter once, and removes it by finishing it. Nil means that the
	// union only removes the copies of what has been removed already.
	visit func([]deadLetter) error
	// selection keeps from the visitor the NSQ messages of which it picks no letter.
	selection Selection
	// purge removes every copy from before the cutoff, whatever became of its original.
	purge bool

	origins map[uint64]origin // by broker.Run.Node
	// These hold the numbers that have been visited, those that the visitor has
	// removed, and those of which a copy has been found.
	seen, removed, copied numberSet
	absent                int // letters visited as copies, whose own nsqd is out of reach
}

func newUnion(sel Selection, visit func([]deadLetter) error) *union {
	return &union{visit: visit, selection: sel, origins: map[uint64]origin{}, seen: numberSet{}, removed: numberSet{}, copied: numberSet{}}
}

// A candidate is an original, or a copy whose original may be lost.
type candidate struct {
	deadLetter
	bundle wire.Bundle // empty if it cannot be decoded
	absent bool        // it is a copy, and the original's nsqd is out of reach
}

func (u *union) takeOriginals(letters []deadLetter) error {
	candidates := make([]candidate, len(letters))
	for i, l := range letters {
		b, _ := wire.Decode(l.Body) // a letter without numbers is visited as it is
		candidates[i] = candidate{deadLetter: l, bundle: b}
	}
	return u.offer(candidates)
}

// takeCopies visits the copies that stand for a lost original, and removes those
// whose letter has been removed. That includes copies from after the cutoff, since
// the two halves of a pair can arrive on either side of it.
func (u *union) takeCopies(copies []deadLetter, cutoff int64) error {
	var candidates []candidate
	for _, l := range copies {
		b, original, err := wire.DecodeCopy(l.Body)
		u.copied.add(b.Numbers)
		from, connected := u.origins[original.Node]
		mayBeLost := !connected || !from.Kept(original.Started, original.Marker)
		readable := err == nil || errors.Is(err, wire.ErrLater)
		switch {
		case u.removed.covers(b.Numbers):
			l.Finish()
		case u.visit == nil || l.Timestamp >= cutoff:
		case mayBeLost && readable && !from.busy && b.Checkpoint == 0:
			if err == nil {
				l.Body = b.Encode()
			}
			candidates = append(candidates, candidate{l, b, !connected})
		case u.purge, !mayBeLost && from.known && err == nil && !u.seen.overlaps(b.Numbers):
			// The letter has been read or removed. Its copy would stand for it again after
			// the next restart of that nsqd.
			l.Finish()
		}
	}
	return u.offer(candidates)
}

// overlaps reports whether any number of a list is in the set. A list without numbers
// may stand for anything.
func (s numberSet) overlaps(l numbers.List) bool {
	return len(l.Set) == 0 || s.lacks(l).Len() < l.Set.Len()
}

// offer visits the records that have not been visited before. A repeat is removed if
// the letter that it repeats has been.
func (u *union) offer(candidates []candidate) (err error) {
	var letters []deadLetter
	for i := range candidates {
		c := &candidates[i]
		if all := c.bundle.Numbers; len(all.Set) > 0 {
			unseen := u.seen.lacks(all)
			if len(unseen) == 0 {
				continue
			}
			if u.seen.add(all); unseen.Len() < all.Set.Len() {
				c.bundle.Narrow(unseen)
				c.Body = c.bundle.Encode()
			}
		}
		if !u.selection.picksFrom(c.deadLetter) {
			continue
		}
		if letters = append(letters, c.deadLetter); c.absent {
			u.absent++
		}
	}
	if len(letters) > 0 {
		err = u.visit(letters)
	}
	for _, c := range candidates {
		if c.HasResponded() {
			u.removed.add(c.bundle.Numbers)
		}
	}
	for _, c := range candidates {
		if u.removed.covers(c.bundle.Numbers) {
			c.Finish()
		}
	}
	return err
}

// walk gives a union the letters that were in a queue at the cutoff, and then their
// copies. It fills in all of the outcome but what the visitor has done.
func (c *Client) walk(ctx context.Context, q *Queue, u *union, o *Outcome) error {
	if err := c.SetCutoff(ctx, []*Queue{q}); err != nil {
		return err
	}
	err := c.walkOriginals(ctx, q, u, o)
	if q.copies == nil {
		return err
	}
	if err == nil {
		err = c.walkCopies(ctx, q.copies, u, o)
	}
	if err != nil && len(u.removed) > 0 {
		// An interruption must not leave copies that would bring removed letters back.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.timeout)
		defer cancel()
		u.visit = nil
		_ = c.walkCopies(ctx, q.copies, u, o) // CopyNotFound counts what is left
	}
	o.OriginalOutOfReach, o.CopyNotFound = u.absent, u.removed.countNotIn(u.copied)
	return err
}

func (c *Client) walkOriginals(ctx context.Context, q *Queue, u *union, o *Outcome) error {
	for _, n := range c.cluster.Nodes() {
		left := 0
		missed, err := c.scanNode(ctx, q, n, func(letters []deadLetter) error {
			err := u.takeOriginals(letters)
			for _, l := range letters {
				if !l.HasResponded() {
					left++
				}
			}
			return err
		})
		if o.Missed += missed; err != nil {
			return err
		}
		if q.copies == nil || !q.answered[n] {
			continue
		}
		run := n.Run()
		total, started, err := depth(ctx, n, q)
		if err != nil {
			return err
		}
		record, err := n.Record(ctx)
		if err != nil {
			return err
		}
		u.origins[run.Node] = origin{Record: record, busy: missed > 0, known: total == left && started == record.Started}
	}
	return nil
}

// walkCopies counts the copies afresh, so that it finds those that were still on their
// way during the survey. After an interruption it goes on past a node that fails.
func (c *Client) walkCopies(ctx context.Context, twin *Queue, u *union, o *Outcome) (failure error) {
	missed := 0
	for n := range twin.nodes {
		cutoff, err := c.began(ctx, n)
		s := c.newScan(twin, n)
		if err == nil {
			s.count, _, err = depth(ctx, n, twin)
		}
		if err == nil && s.count > 0 {
			s.cutoff, err = c.now(ctx, n)
		}
		if err == nil {
			err = s.run(ctx, func(copies []deadLetter) error { return u.takeCopies(copies, cutoff) })
		}
		if err != nil && u.visit != nil {
			return err
		}
		failure, missed = cmp.Or(failure, err), missed+s.missed()
	}
	if u.visit != nil {
		o.Missed = max(o.Missed, missed) // a reader of dead letters holds both halves of a pair
	}
	return failure
}

// depth returns how many messages a node has in a queue, and when the node started.
func depth(ctx context.Context, n *broker.Node, q *Queue) (total int, started int64, err error) {
	topic, started, err := n.Queue(ctx, q.Topic, q.Channel)
	for _, channel := range topic.Channels {
		total += topic.Depth + channel.Depth + channel.InFlight + channel.Deferred
	}
	return total, started, err
}
