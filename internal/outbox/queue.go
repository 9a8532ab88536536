package outbox

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/window"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// maxYields bounds how often a flush lets other goroutines add to its bundle.
	maxYields = 32
	// After quiet bundles in a row with one envelope each, a flush no longer yields.
	quiet = 8
)

// A queue publishes the batches of one destination. It has a goroutine only
// while it has batches.
type queue struct {
	outbox         *Outbox
	dest           Dest
	route, durable Route
	shrunk         wait.Signal // fires when pending.bytes falls
	sequence       window.Sequence
	flusher        func() // flush, which as a method value would be allocated each time

	mu sync.Mutex
	pending
	flushing bool // a goroutine will take the pending batches
	corked   bool // the Cork will start one
	removed  bool // the outbox no longer has this queue
	singles  int  // how many bundles in a row have had one envelope

	lastPublish time.Time // when the latest publish began
	publishing  bool      // the flusher is still at it
	// One timer watches many publishes, because setting one for each would slow a lone message.
	watched   bool
	takeovers int
}

// awaitRoom returns once the queue holds fewer than room bytes, or is removed.
func (q *queue) awaitRoom(l wait.Limit, room int) error {
	err := q.shrunk.Until(l, func() bool {
		q.mu.Lock()
		defer q.mu.Unlock()
		return q.removed || q.bytes < room
	})
	if err != nil {
		return fmt.Errorf("%w: earlier messages are still waiting for nsqd", err)
	}
	return nil
}

// enqueued records who waits for a pending batch, and starts a flush if none is
// running. The caller holds mu.
func (q *queue) enqueued(b *Batch, l wait.Limit, c Callback) {
	if l.Deadline.After(b.deadline) {
		b.deadline = l.Deadline
	}
	if c.Listener != nil {
		b.callbacks = append(b.callbacks, c)
	}
	switch {
	case q.flushing:
	case q.corked && q.isSmall():
	case !q.cork():
		q.startFlusher()
	}
}

// startFlusher gives the queue a goroutine. The caller holds mu.
func (q *queue) startFlusher() {
	q.flushing, q.corked = true, false
	q.outbox.flushers.Go(q.flusher)
}

// flush publishes the pending batches until there are none. If a node is slow
// to answer, a second goroutine takes over the later batches, so that they can
// go to another node.
func (q *queue) flush() {
	for batches := q.take(false); len(batches) > 0; batches = q.take(true) {
		batches = q.seal(batches) // before another goroutine can take later ones
		takeovers := q.beginPublish()
		if q.publish(batches); !q.endPublish(takeovers) {
			return
		}
	}
}

func (q *queue) beginPublish() (takeovers int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.publishing, q.lastPublish = true, time.Now()
	if !q.watched {
		q.watched = true
		time.AfterFunc(broker.Stall, q.watch)
	}
	return q.takeovers
}

// endPublish reports whether the caller is still the queue's flusher.
func (q *queue) endPublish(takeovers int) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.takeovers != takeovers {
		return false
	}
	q.publishing = false
	return true
}

// watch replaces the flusher if its publish has stalled.
func (q *queue) watch() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.watched = false; !q.publishing {
		return
	}
	if left := broker.Stall - time.Since(q.lastPublish); left > 0 {
		q.watched = true
		time.AfterFunc(left, q.watch)
		return
	}
	q.takeovers++
	q.publishing, q.flushing = false, false
	if len(q.batches) > 0 {
		q.startFlusher()
	}
}

// take removes the pending batches. It first yields the processor for as long
// as that makes the bundle grow, because goroutines that are ready to run are
// often about to add to it. It takes nothing if it has left the batch to the Cork.
func (q *queue) take(mayCork bool) []*Batch {
	q.mu.Lock()
	defer q.mu.Unlock()
	for yields, seen := 0, -1; yields < maxYields && q.singles < quiet && q.bytes != seen && len(q.batches) < 2; yields++ {
		seen = q.bytes
		q.mu.Unlock()
		runtime.Gosched()
		q.mu.Lock()
	}
	if mayCork && q.cork() {
		q.flushing = false
		return nil
	}
	batches := q.batches
	q.batches, q.flushing = nil, len(batches) > 0
	if len(batches) == 1 && batches[0].len() == 1 {
		q.singles++
	} else if len(batches) > 0 {
		q.singles = 0
	}
	return batches
}

// seal finishes the bundles, and gives the window those that are to be acknowledged.
// It returns those that still have a receiver.
func (q *queue) seal(batches []*Batch) []*Batch {
	return slices.DeleteFunc(batches, func(b *Batch) bool {
		var err error
		if b.buffer != nil {
			b.body = wire.Seal(b.body)
		}
		if b.buffer != nil && q.dest.Kind != wire.Calls { // their callers send them again
			b.kept, err = q.outbox.window.Keep(&q.sequence, b.numbers, b.body)
		}
		if err != nil {
			q.finish([]*Batch{b}, err)
		}
		return err != nil
	})
}

// publish tries until the batches are accepted, or none of their senders waits
// any more.
func (q *queue) publish(batches []*Batch) {
	for failures := 0; len(batches) > 0; failures++ {
		l := wait.On(context.Background())
		for _, b := range batches {
			if b.deadline.After(l.Deadline) {
				l.Deadline = b.deadline
			}
		}
		accepted, err := q.try(l, batches)
		q.finish(batches[:accepted], nil)
		batches = batches[accepted:]
		switch {
		case err == nil:
			return
		case broker.IsFinal(err) || errors.Is(err, roster.ErrGone):
			q.finish(batches, err)
			return
		case l.Err() != nil:
			q.finish(batches, fmt.Errorf("%w: %w", l.Err(), err))
			return
		}
		if errors.As(err, new(Unconfirmed)) {
			for _, b := range batches {
				b.body = wire.MarkDoubtful(b.body)
			}
		}
		time.Sleep(wait.Backoff(time.Millisecond, 50*time.Millisecond, failures))
	}
}

func (q *queue) try(l wait.Limit, batches []*Batch) (accepted int, err error) {
	messages, route := make([]broker.Message, len(batches)), &q.route
	for i, b := range batches {
		if b.durable {
			route = &q.durable
		}
		messages[i].Body, messages[i].Envelopes = b.body, b.len()
		// Nothing is to wait on an ephemeral queue, so its receiver keeps it until it is due.
		if b.due != 0 && !b.kept && q.route.Instance == 0 {
			messages[i].Delay = time.Until(wire.Time(b.due))
		}
	}
	return q.outbox.transport.Publish(l, route, messages)
}

func (q *queue) finish(batches []*Batch, err error) {
	if len(batches) == 0 {
		return
	}
	q.mu.Lock()
	for _, b := range batches {
		q.bytes -= b.size
	}
	q.mu.Unlock()
	q.shrunk.Broadcast()
	for _, b := range batches {
		// Nobody sends a failed response again, so the window is left to repair the gap.
		if err != nil && b.kept && q.dest.Kind == wire.Messages {
			q.outbox.window.Withdraw(&q.sequence, b.numbers)
		}
		b.finish(err)
	}
}
