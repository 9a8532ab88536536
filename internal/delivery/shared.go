package delivery

import (
	"encoding/binary"
	"time"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wire"
)

// The functions here take the bundles of a channel that the service's replicas
// share. The ledger decides which of their envelopes this replica may run.

// maxDeferHere is how long a bundle waits in flight before nsqd is asked again.
const maxDeferHere = 30 * time.Second

// receiveShared takes a bundle that has at least one record.
func (sub *Subscription) receiveShared(b *bundle) {
	m := b.message
	if b.Numbers.Sequence == 0 {
		// nsqd's IDs can repeat between nodes, so the time is part of the name.
		b.Numbers = numbers.Derive(binary.LittleEndian.AppendUint64(m.ID[:len(m.ID):len(m.ID)], uint64(m.Timestamp)), len(b.Records))
	}
	redelivered := m.Attempts > 1
	b.Doubtful = b.Doubtful || redelivered
	switch {
	case b.Checkpoint != 0 && !redelivered:
		sub.receiveCheckpoint(b)
	case b.Due > b.arrived.UnixNano() && b.Hops > 0 && !redelivered && b.alarm == nil:
		sub.deferHere(b)
	case b.Due > b.arrived.UnixNano():
		sub.admit(b)
	case !b.Doubtful && sub.engine.Ledger.Take(b.Numbers):
		b.tracked = true
		sub.admit(b)
	default:
		b.Doubtful = true
		b.claimed = &wire.Bundle{Header: b.nextHeader(), Records: b.Records}
		sub.queue.park(b)
		sub.engine.Ledger.Claim((*claimant)(b), b.Numbers)
	}
}

// deferHere keeps a bundle in flight for a while, because it has come too early for the
// second time. Some versions and settings of nsqd ignore a delay, and the bundle
// would go round at full speed.
func (sub *Subscription) deferHere(b *bundle) {
	sub.queue.park(b)
	longest := maxDeferHere
	if !sub.queue.stepAside(b) {
		longest = tick // it holds up its link
	}
	started := make(chan struct{})
	defer close(started)
	b.alarm = time.AfterFunc(min(time.Until(wire.Time(b.Due)), longest), func() {
		<-started
		sub.queue.unpark(b)
		b.arrived = time.Now()
		sub.receiveShared(b)
	})
}

// A claimant is a doubtful bundle. It stays in flight while it has a claim, so that
// it still runs if the replica with the other copy dies.
type claimant bundle

// Waiting implements ledger.Claimant.
func (c *claimant) Waiting() { c.sub.queue.stepAside((*bundle)(c)) }

// Won implements ledger.Claimant.
func (c *claimant) Won(won numbers.Set) {
	b := (*bundle)(c)
	b.Narrow(won)
	b.tracked = true
	// No live replica accounts for the delivery before this one. That means a crash,
	// except for a dead letter, which is requeued whenever it is listed.
	if crashed := len(won) > 0 && b.message.Attempts > 1 && b.Reason == "" && !b.oversize; !crashed {
		c.run()
		return
	}
	if e := b.sub.engine; e.Roster.View().Outdated(&roster.Audience{ContentType: b.sub.contentType, Service: e.Self.Name}) {
		b.Crashes += int(b.message.Attempts) - 1 // a copy in version 1 could not carry the count
		c.run()
		return
	}
	b.Crashes++
	if h, sub := b.history(), b.sub; sub.isPoison(h) || sub.mustIsolate(h) || sub.engine.leaving() {
		c.run() // it will be published again in any case
		return
	}
	// nsqd's own count also rises with requeues and restarts, so the bundle must carry
	// the crash before it runs, in case it causes another. A replica may have died with
	// thousands in flight, so the next ones do not wait for that, unless they must run alone.
	if !b.Isolated {
		b.sub.queue.stepAside(b)
	}
	b.sub.publishCopy(wire.Bundle{Header: b.nextHeader(), Records: b.Records}, c)
}

// Published implements outbox.Listener, for the copy that counts a crash.
func (c *claimant) Published(_ uint64, err error) {
	if err != nil {
		c.run()
		return
	}
	c.sub.engine.Ledger.Release(c.Numbers)
	c.sub.queue.unpark((*bundle)(c)) // first, or the FIN would make room for one too many
	c.message.Finish()
}

func (c *claimant) run() {
	b := (*bundle)(c)
	b.sub.queue.unpark(b)
	b.sub.admit(b)
}

// copyUnopposed publishes the envelopes of a bundle that wait only because a replica
// holds others, which may last as long as a handler runs. The bundle keeps its claim,
// which shrinks as the copy is finished.
func (sub *Subscription) copyUnopposed(b *bundle) {
	p, unopposed := &b.progress, sub.engine.Ledger.Unopposed((*claimant)(b))
	// Those that were not unopposed at the last sweep may be about to run elsewhere.
	free := unopposed.Intersect(p.unopposed).Subtract(p.copied)
	if p.unopposed = unopposed; len(free) == 0 {
		return
	}
	p.copied.Add(free...)
	next := *b.claimed
	next.Narrow(free)
	sub.publishCopy(next, listenerFunc(func(error) {})) // after a failure they wait with the rest
}

// withdraw ends the claim of a parked bundle, and reports whether it had one. If so,
// the bundle is left with the envelopes that no replica has finished.
func (sub *Subscription) withdraw(b *bundle) bool {
	unfinished, ok := sub.engine.Ledger.Withdraw((*claimant)(b))
	if ok {
		b.Narrow(unfinished)
		sub.queue.unpark(b)
	}
	return ok
}

// handBackParked returns to the service what still waits for its time, or for another
// replica.
func (sub *Subscription) handBackParked() {
	for _, b := range sub.queue.listParked() {
		if sub.withdraw(b) || b.alarm != nil && b.alarm.Stop() {
			sub.queue.unpark(b)
			sub.admit(b) // the queue has stopped, and so hands it back
		}
	}
}
