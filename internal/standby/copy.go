package standby

import (
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

// A copied bundle is one standby copy in flight.
type copied struct {
	collector *Collector
	link      *broker.Link
	message   *nsq.Message
	numbers   numbers.List
	original  wire.Original
	arrived   time.Time

	// busy says that a verdict is being carried out. Whoever has set it owns the rest.
	busy    atomic.Bool
	ready   time.Time // when the original was written and due
	verdict verdict
	met     atomic.Bool // the claim has met a replica that holds the original
}

// advance looks at a copy, and starts to dispose of it if it is time.
func (k *copied) advance(now time.Time) {
	c := k.collector
	if !k.link.Alive(now) { // nsqd delivers it again
		c.Ledger.Withdraw(k)
		c.forget(k)
		return
	}
	if k.busy.Swap(true) {
		return
	}
	if c.Ledger.IsFinished(k.numbers) {
		k.finish()
		return
	}
	gone := c.gone(k.original.Node)
	c.mu.Lock()
	k.verdict = c.rule.judge(k.original, k.ready, gone, now)
	c.mu.Unlock()
	if k.verdict == keep {
		k.busy.Store(false)
		return
	}
	// While a replica holds the original, the copy must neither run nor go.
	c.Ledger.Claim(k, k.numbers)
}

// Waiting implements ledger.Claimant.
func (k *copied) Waiting() { k.met.Store(true) }

// Won implements ledger.Claimant.
func (k *copied) Won(unfinished numbers.Set) {
	c := k.collector
	c.Ledger.Release(numbers.List{Sequence: k.numbers.Sequence, Set: unfinished})
	switch {
	case len(unfinished) == 0:
		k.finish()
	case k.met.Swap(false): // that replica may have died, and left the original in nsqd
		k.ready = time.Now()
		k.busy.Store(false)
	case k.verdict == drop:
		k.finish()
	default:
		b, _, _ := wire.DecodeCopy(k.message.Body) // it has been decoded before
		b.Numbers, b.Doubtful, b.Checkpoint = k.numbers, true, 0
		b.Narrow(unfinished)
		c.queue.Promote(b, k)
	}
}

// Published implements outbox.Listener, for the promoted bundle.
func (k *copied) Published(_ uint64, err error) {
	c := k.collector
	if err != nil {
		k.message.RequeueWithoutBackoff(c.Waits.poll())
		c.forget(k)
		return
	}
	c.promoted.Do(func() {
		c.Logger.Warn("colony: an nsqd may have lost messages, so their standby copies take their place", "topic", c.queue.Topic)
	})
	k.finish()
}

func (k *copied) finish() {
	k.collector.forget(k)
	k.link.Recycle(k.message)
	k.collector.disposed.Add(1)
}
