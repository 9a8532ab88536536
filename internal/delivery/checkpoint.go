package delivery

import (
	"time"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

// nsqd delivers a bundle again as a whole. The functions here keep finished jobs from
// staying in an unfinished bundle for more than two sweeps, which bounds what a
// crash repeats.

// sweepInterval is how often a subscription looks at the bundles that it has in flight.
const sweepInterval = 500 * time.Millisecond

// progress is what the sweeps have seen of one bundle.
type progress struct {
	seen         bool // at the last sweep it had concluded jobs, and others
	recorded     int  // how many were concluded when the ledger was last told
	checkpointed int  // and at the last checkpoint

	unopposed, copied numbers.Set // see copyUnopposed
}

// sweep is called with the bundles whose numbers this replica holds.
func (sub *Subscription) sweep(bundles []*bundle) {
	now := time.Now()
	for _, b := range bundles {
		if b.pin() {
			sub.sweepBundle(b, now)
			b.complete(1)
		}
	}
	for _, b := range sub.queue.listParked() {
		if !b.link.Alive(now) {
			sub.withdraw(b) // nsqd delivers it again
		} else {
			sub.copyUnopposed(b)
		}
	}
}

func (sub *Subscription) sweepBundle(b *bundle, now time.Time) {
	p, unfinished := &b.progress, b.jobsIn(open, settled, failed)
	concluded := len(b.jobs) - len(unfinished)
	if concluded > p.recorded {
		p.recorded = concluded
		sub.engine.Ledger.Finish(b.numbersOf(b.jobsIn(finished)))
	}
	switch {
	case concluded == 0 || len(unfinished) == 0 || b.call || !b.link.Alive(now):
	case !p.seen:
		p.seen = true
	case sub.queue.handBackRest(b):
	case concluded > p.checkpointed && sub.queue.alone() && !sub.deadLetters:
		// Other replicas would know from the ledger what is finished.
		p.checkpointed = concluded
		sub.checkpoint(b, unfinished)
	}
}

// checkpoint publishes a copy of the jobs that are still running. When the copy
// arrives here, it stays in flight in the bundle's place.
//
// The bundle is not finished any earlier. The copy may wait in nsqd until after the
// jobs are done and this replica is gone, and must not run then.
func (sub *Subscription) checkpoint(b *bundle, jobs []*Job) {
	next := wire.Bundle{Header: b.nextHeader(), Records: records(jobs)}
	next.Numbers, next.Checkpoint = b.numbersOf(jobs), numbers.NewSequence()
	sub.queue.expectCheckpoint(b, next.Checkpoint)
	sub.publishCopy(next, listenerFunc(func(error) {})) // a failure loses nothing
}

// receiveCheckpoint takes the first delivery of a checkpoint.
func (sub *Subscription) receiveCheckpoint(c *bundle) {
	replaced := sub.queue.adoptCheckpoint(c)
	replaced.message.Finish()
	sub.queue.unpark(replaced)
}

// takeCheckpoint returns the checkpoint of a complete bundle, or nil, and lets no
// later one take its place.
func (b *bundle) takeCheckpoint() *bundle {
	if b.progress.checkpointed == 0 { // a sweep sets this only while it has a pin
		return nil
	}
	q := b.sub.queue
	q.mu.Lock()
	defer q.unlock()
	delete(q.checkpoints, b.expected)
	return b.checkpoint
}
