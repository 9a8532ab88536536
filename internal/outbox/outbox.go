// Package outbox is the one way out for messages. It gathers envelopes into
// bundles, and gets each bundle accepted by some nsqd.
//
// nsqd's cost is per message, so this is where colony's speed comes from. The
// envelopes that are added while a destination's last bundle is on its way leave
// together as the next bundle. Nothing waits on a timer, so a lone envelope
// leaves at once.
package outbox

import (
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// maxQueued is the number of bytes for one destination at which Add waits.
const maxQueued = 4 << 20

// An Outbox publishes for one instance.
//
// Lock order: Outbox.mu before queue.mu.
type Outbox struct {
	self      names.Instance
	transport Transport
	running   sync.WaitGroup
	recent    atomic.Pointer[queue] // envelopes come in runs, so this spares most lookups

	mu      sync.RWMutex
	queues  map[Dest]*queue
	pruneAt int // the number of queues at which the empty ones are removed
	closed  bool
}

// New returns an Outbox whose bundles name self as their sender.
func New(self names.Instance, t Transport) *Outbox {
	return &Outbox{self: self, transport: t, queues: map[Dest]*queue{}}
}

// Add encodes an envelope into the next bundle for a destination, and returns
// that bundle. It waits while too much is queued there.
func (o *Outbox) Add(l wait.Limit, d Dest, e *wire.Envelope, c Callback) (*Batch, error) {
	limit := o.transport.MaxMessage() - wire.Headroom
	if len(e.Payload) > limit {
		return nil, tooLarge(len(e.Payload), limit)
	}
	q, err := o.lock(l, d, maxQueued)
	if err != nil {
		return nil, err
	}
	defer q.mu.Unlock()
	batch, err := q.add(e, limit)
	if err == nil {
		q.enqueued(batch, l, c)
	}
	return batch, err
}

// Notify sends a step of flow control to an instance without waiting. It may be
// lost, so it is for news whose cause will come up again.
func (o *Outbox) Notify(instance uint64, e *wire.Envelope) {
	_, _ = o.Add(wait.Instant(time.Second), Dest{Kind: wire.Replies, Instance: instance}, e, Callback{})
}

// AddWhole queues a body that is to be one NSQ message as it is. The caller must
// not change the body afterwards. Like Add, it waits for room.
func (o *Outbox) AddWhole(l wait.Limit, d Dest, body []byte) (*Batch, error) {
	batch := &Batch{body: body}
	return batch, o.push(l, d, maxQueued, batch, Callback{})
}

// Republish queues a body that takes the place of received messages, and has
// nsqd hold it until due. It never waits, because prefetch has bounded those
// messages already and this may be their only copy. The listener always learns
// the result, at the latest after the timeout.
func (o *Outbox) Republish(timeout time.Duration, d Dest, body []byte, due time.Time, listener Listener) {
	if err := o.push(wait.Instant(timeout), d, math.MaxInt, &Batch{body: body, due: wire.Nanos(due)}, Callback{Listener: listener}); err != nil {
		listener.Published(0, err)
	}
}

func (o *Outbox) push(l wait.Limit, d Dest, room int, batch *Batch, c Callback) error {
	if limit := o.transport.MaxMessage(); len(batch.body) > limit {
		return tooLarge(len(batch.body), limit)
	}
	q, err := o.lock(l, d, room)
	if err != nil {
		return err
	}
	defer q.mu.Unlock()
	q.push(batch)
	q.enqueued(batch, l, c)
	return nil
}

// Hold sends nothing to a destination for a while. Its senders wait.
func (o *Outbox) Hold(d Dest, duration time.Duration) {
	if q := o.queue(d); q != nil {
		q.heldUntil.Store(new(time.Now().Add(duration)))
	}
}

// Flush waits until all that is queued has been accepted or has failed.
func (o *Outbox) Flush(l wait.Limit) {
	o.mu.RLock()
	dests := slices.Collect(maps.Keys(o.queues))
	o.mu.RUnlock()
	for _, d := range dests {
		if q, err := o.lock(l, d, 1); err == nil {
			q.mu.Unlock()
		}
	}
}

// Close refuses further envelopes and waits for those that are queued. Close
// the transport first to make them fail at once.
func (o *Outbox) Close() {
	o.mu.Lock()
	o.closed = true
	o.remove(func(*queue) bool { return true })
	o.mu.Unlock()
	o.running.Wait()
}

// lock returns a destination's queue, locked, once it holds fewer than room bytes.
func (o *Outbox) lock(l wait.Limit, d Dest, room int) (*queue, error) {
	for q := o.queue(d); q != nil; q = o.queue(d) {
		q.mu.Lock()
		if !q.removed && q.bytes < room {
			return q, nil
		}
		q.mu.Unlock()
		o.recent.CompareAndSwap(q, nil) // it may have been removed
		if err := q.awaitRoom(l, room); err != nil {
			return nil, err
		}
	}
	return nil, broker.ErrClosed
}

// queue returns a destination's queue, or nil if the outbox is closed.
func (o *Outbox) queue(d Dest) *queue {
	if q := o.recent.Load(); q != nil && q.dest == d {
		return q
	}
	o.mu.RLock()
	q := o.queues[d]
	o.mu.RUnlock()
	if q != nil {
		o.recent.Store(q)
		return q
	}

	q = &queue{outbox: o, dest: d}
	q.header = wire.Header{Kind: d.Kind, Token: o.self.Token, Name: o.self.Name, ID: o.self.ID, ContentType: d.ContentType}
	q.route, q.header.Scope = routeTo(o.self.Space, d)

	o.mu.Lock()
	defer o.mu.Unlock()
	if existing := o.queues[d]; existing != nil || o.closed {
		return existing
	}
	if len(o.queues) >= o.pruneAt {
		o.remove(func(q *queue) bool { return q.bytes == 0 })
		o.pruneAt = 2*len(o.queues) + 1024
	}
	o.queues[d] = q
	return q
}

// remove drops the queues that match. The caller holds mu.
func (o *Outbox) remove(match func(*queue) bool) {
	maps.DeleteFunc(o.queues, func(_ Dest, q *queue) bool {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.removed = match(q)
		return q.removed
	})
}
