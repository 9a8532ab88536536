package outbox

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	// A bundle of either size is worth a message of its own, and waits for nobody.
	uncorkedEnvelopes, uncorkedBytes = 32, 32 << 10
	// maxCorked ends the wait when goroutines are woken faster than they run.
	maxCorked = time.Millisecond
)

// A Cork holds small bundles back while goroutines that the instance has woken have yet
// to run, since those are likely to add to them. The workers for one bundle of calls thus
// answer in one bundle, and the callers that this wakes call again in one.
//
// A bundle waits only for the processor, never for a handler, a peer or a timer.
type Cork struct {
	woken atomic.Int32
	since atomic.Pointer[time.Time] // when the first of the queues was held; nil if none is

	mu     sync.Mutex
	queues []*queue
}

// Woke counts a goroutine that is about to be woken. That must call [Cork.Ran]
// before it blocks or runs the user's code. Woke takes no lock.
func (c *Cork) Woke() { c.woken.Add(1) }

// Ran says that one of those goroutines is running, or was not woken after all.
func (c *Cork) Ran() {
	left := c.woken.Add(-1)
	if since := c.since.Load(); since != nil && (left == 0 || time.Since(*since) > maxCorked) {
		c.release()
	}
}

// hold reports whether a queue is to wait for release. The caller holds the queue's lock.
func (c *Cork) hold(q *queue) bool {
	if c.woken.Load() == 0 {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.since.Load() == nil {
		c.since.Store(new(time.Now()))
	}
	if c.woken.Load() == 0 { // the last Ran may have missed since
		return false
	}
	c.queues = append(c.queues, q)
	return true
}

func (c *Cork) release() {
	c.mu.Lock()
	queues := append(make([]*queue, 0, 8), c.queues...)
	clear(c.queues)
	c.queues = c.queues[:0]
	c.since.Store(nil)
	c.mu.Unlock()
	for _, q := range queues {
		q.uncork()
	}
}

// isSmall reports whether the pending envelopes would gain from waiting for more.
func (p *pending) isSmall() bool {
	return len(p.batches) == 1 && p.batches[0].len() < uncorkedEnvelopes && p.batches[0].size < uncorkedBytes && p.batches[0].buffer != nil
}

// cork leaves the pending batch without a flusher, if the Cork says so. The caller holds mu.
func (q *queue) cork() bool {
	q.corked = q.isSmall() && q.outbox.Cork.hold(q)
	return q.corked
}

func (q *queue) uncork() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.corked {
		q.startFlusher()
	}
}
