// Package outbox is the one way out for messages. It numbers envelopes, gathers them
// into bundles, and gets each bundle accepted by some nsqd.
//
// nsqd's cost is per message, so this is where colony's speed comes from. The
// envelopes that are added while a destination's last bundle is on its way leave
// together as the next bundle, and a small bundle also waits for the goroutines that are
// about to run (see [Cork]). Nothing waits on a timer, so a lone envelope leaves at once.
package outbox

import (
	"context"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/window"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// maxQueued is the number of bytes for one destination at which Add waits.
	maxQueued = 4 << 20
	// As queues are added, the empty ones are removed that have been unused for maxUnused, such
	// as those for instances that have gone. Among manyQueues or more, all the empty ones are.
	maxUnused, manyQueues = time.Minute, 1024
	// unlimited is the room for what never waits, not even for a slow receiver.
	unlimited = math.MaxInt
	// replyOverhead is more than the numbers, flags and lengths of a bundle with one reply take.
	replyOverhead = 192
)

// A Window keeps the bundles that single instances are to acknowledge.
type Window interface {
	Keep(s *window.Sequence, r numbers.Range, body []byte) (kept bool, err error)
	Withdraw(s *window.Sequence, r numbers.Range)
	AwaitRoom(l wait.Limit, s *window.Sequence) error
}

// An Outbox publishes for one instance.
//
// Lock order: Outbox.mu, queue.mu, Cork.mu.
type Outbox struct {
	Cork Cork
	_    [64]byte // keeps what each wakeup writes off the cache line that each envelope reads

	self      names.Instance
	transport Transport
	window    Window
	flushers  *wait.Pool
	recent    atomic.Pointer[queue] // envelopes come in runs, so this spares most lookups

	mu      sync.RWMutex
	queues  map[Dest]*queue
	pruneAt int // the number of queues at which the empty ones are removed
	closed  bool
}

// New returns an Outbox whose bundles name self as their sender.
func New(self names.Instance, t Transport, w Window) *Outbox {
	return &Outbox{self: self, transport: t, window: w, queues: map[Dest]*queue{}, flushers: wait.NewPool()}
}

// A Ticket says where an envelope has gone.
type Ticket struct {
	Batch            *Batch
	Sequence, Number uint64
}

// Add encodes an envelope into the next bundle for a destination. It waits while
// too much is queued there, or a receiver is too far behind.
func (o *Outbox) Add(l wait.Limit, d Dest, e *wire.Envelope, c Callback) (Ticket, error) {
	return o.add(l, d, maxQueued, e, c)
}

// Notify is Add for a small envelope to one instance, and never waits. While both
// instances are live, the envelope arrives.
func (o *Outbox) Notify(kind wire.Kind, instance uint64, e *wire.Envelope) {
	_, _ = o.add(wait.Instant(time.Second), Dest{Kind: kind, Instance: instance}, unlimited, e, Callback{}) // fails only after Close
}

func (o *Outbox) add(l wait.Limit, d Dest, room int, e *wire.Envelope, c Callback) (Ticket, error) {
	limit := o.transport.MaxMessage() - wire.Headroom
	if len(e.Payload) > limit {
		return Ticket{}, tooLarge(len(e.Payload), limit)
	}
	q, err := o.lock(l, d, room)
	if err != nil {
		return Ticket{}, err
	}
	defer q.mu.Unlock()
	batch, err := q.add(e, limit)
	if err != nil {
		return Ticket{}, err
	}
	batch.durable = batch.durable || e.Deadline == 0 // a caller sends its request again
	q.enqueued(batch, l, c)
	return Ticket{batch, q.sequence.ID, q.last}, nil
}

// AddWhole queues a body that is to be one NSQ message as it is. The caller must
// not change the body afterwards. Like Add, it waits for room.
func (o *Outbox) AddWhole(l wait.Limit, d Dest, body []byte) (*Batch, error) {
	batch := &Batch{body: body, durable: wire.IsBundle(body)}
	return batch, o.push(l, d, maxQueued, batch, Callback{})
}

// Republish queues a body that takes the place of received messages, and has
// nsqd hold it until due. It never waits, because prefetch has bounded those
// messages already and this may be their only copy. The listener always learns
// the result, at the latest after the timeout.
func (o *Outbox) Republish(timeout time.Duration, d Dest, body []byte, due time.Time, listener Listener) {
	if err := o.push(wait.Instant(timeout), d, unlimited, &Batch{body: body, due: wire.Nanos(due), durable: true}, Callback{Listener: listener}); err != nil {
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

// Resend publishes a request again under its own number, for the replicas that share
// a channel. They run it only if none of them has it. Resend never waits.
func (o *Outbox) Resend(d Dest, sequence, number uint64, e *wire.Envelope) {
	b := wire.Bundle{Header: o.header(d), Records: [][]byte{e.Record()}}
	b.Requeued, b.Doubtful, b.Due = true, true, max(e.NotBefore, 0)
	b.Numbers = numbers.List{Sequence: sequence, Set: numbers.Set{{First: number, End: number + 1}}}
	// If this fails, the first copy may still arrive.
	_ = o.push(wait.Instant(time.Until(wire.Time(e.Deadline))), d, unlimited, &Batch{body: b.Encode(), due: b.Due}, Callback{})
}

func (o *Outbox) header(d Dest) wire.Header {
	return wire.Header{Kind: d.Kind, Scope: d.scope(), Token: o.self.Token, Name: o.self.Name, ID: o.self.ID, ContentType: d.ContentType}
}

// ReplyRoom returns how many bytes of payload and text surely fit in one reply.
func (o *Outbox) ReplyRoom() int {
	return o.transport.MaxMessage() - wire.Headroom - replyOverhead - len(o.self.Name) - len(o.self.ID)
}

// Flush waits until all that is queued has been accepted or has failed.
func (o *Outbox) Flush(l wait.Limit) {
	o.mu.RLock()
	queues := slices.Collect(maps.Values(o.queues))
	o.mu.RUnlock()
	for _, q := range queues {
		_ = q.awaitRoom(l, 1) // the caller has set the limit
	}
}

// Close refuses further envelopes and waits for those that are queued. Close
// the transport first to make them fail at once.
func (o *Outbox) Close() {
	o.Cork.release()
	o.mu.Lock()
	o.closed = true
	o.remove(func(*queue) bool { return true })
	o.mu.Unlock()
	_ = o.flushers.Close(wait.On(context.Background())) // this limit never ends
}

// lock returns a destination's queue, locked, once it holds fewer than room bytes and
// its receivers have room too.
func (o *Outbox) lock(l wait.Limit, d Dest, room int) (*queue, error) {
	for q := o.queue(d); q != nil; q = o.queue(d) {
		if room != unlimited && q.sequence.Blocked() {
			if err := o.window.AwaitRoom(l, &q.sequence); err != nil {
				return nil, err
			}
		}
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

	q = &queue{outbox: o, dest: d, route: routeTo(o.self.Space, d)}
	q.flusher = q.flush
	q.sequence.ID, q.sequence.Kind, q.sequence.Audience = numbers.NewSequence(), d.Kind, &q.route.Audience
	q.header, q.durable = o.header(d), q.route.durable()
	q.header.Numbers.Sequence = q.sequence.ID

	o.mu.Lock()
	defer o.mu.Unlock()
	if existing := o.queues[d]; existing != nil || o.closed {
		return existing
	}
	if len(o.queues) >= o.pruneAt {
		crowded := len(o.queues) >= manyQueues
		o.remove(func(q *queue) bool {
			return q.bytes == 0 && !q.sequence.Blocked() && (crowded || time.Since(q.lastPublish) > maxUnused)
		})
		o.pruneAt = 2*len(o.queues) + 16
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
