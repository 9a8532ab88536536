// Package outbox is the one way out for messages. It gathers envelopes into
// bundles, and gets each bundle accepted by some nsqd.
//
// nsqd's cost is per message, so this is where colony's speed comes from. What
// is added while a destination's last bundle is on its way leaves together as
// the next. Nothing waits on a timer: a lone envelope leaves at once.
package outbox

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A Dest is where envelopes go. Those for one Dest may share a bundle.
type Dest struct {
	Kind        wire.Kind
	ContentType string       // empty for replies
	Service     string       // if not empty, only this service is to get it
	Instance    uint64       // if not 0, only this instance
	Via         *broker.Node // the node to prefer, or nil
	Anchored    bool         // see roster.Audience
}

// A Waiter learns, on the outbox's goroutine, how the publishing of an envelope
// ended. It must not block. The tag lets one Waiter serve many envelopes.
type Waiter interface {
	Published(tag uint64, err error)
}

// A Notice names the Waiter of an envelope. The zero value names none.
type Notice struct {
	Waiter Waiter
	Tag    uint64
}

// An Outbox publishes for one instance.
type Outbox struct {
	cluster *broker.Cluster
	roster  *roster.Roster
	space   names.Space
	sender  wire.Header
	buffers sync.Pool // of *buffer
	running sync.WaitGroup
	recent  atomic.Pointer[box] // envelopes come in runs, so this spares most lookups
	parked  chan *box           // flushers with nothing to do receive here
	done    chan struct{}
	spare   atomic.Int32 // how many do

	mu      sync.RWMutex
	boxes   map[Dest]*box
	pruneAt int
	closed  bool
}

// New returns an Outbox whose bundles name the sender's token, name and ID.
func New(c *broker.Cluster, r *roster.Roster, space names.Space, sender wire.Header) *Outbox {
	return &Outbox{cluster: c, roster: r, space: space, sender: sender, parked: make(chan *box), done: make(chan struct{}), boxes: map[Dest]*box{}}
}

// Add encodes an envelope into the next bundle for a destination, and returns
// that bundle. It waits while too much is queued there.
func (o *Outbox) Add(l wait.Limit, d Dest, e *wire.Envelope, n Notice) (*Batch, error) {
	if limit := o.limit(); len(e.Payload) > limit {
		return nil, tooLarge(len(e.Payload), limit)
	}
	b, err := o.lock(l, maxQueued, d)
	if err != nil {
		return nil, err
	}
	defer b.mu.Unlock()
	batch, err := b.add(e)
	if err == nil {
		b.await(batch, l, n)
	}
	return batch, err
}

// AddWhole queues a body that is to be one NSQ message as it is, and must not
// change any more. Like Add, it waits for room.
func (o *Outbox) AddWhole(l wait.Limit, d Dest, body []byte) (*Batch, error) {
	return o.addWhole(l, maxQueued, d, &Batch{body: body}, Notice{})
}

// Return queues a body that takes the place of received messages, for nsqd to
// hold until due. It never waits: the intake has bounded those messages already,
// and this may be their only copy. The Waiter hears of any failure.
func (o *Outbox) Return(timeout time.Duration, d Dest, body []byte, due time.Time, n Notice) {
	if _, err := o.addWhole(wait.Instant(timeout), math.MaxInt, d, &Batch{body: body, due: due}, n); err != nil {
		n.Waiter.Published(n.Tag, err)
	}
}

func (o *Outbox) addWhole(l wait.Limit, room int, d Dest, batch *Batch, n Notice) (*Batch, error) {
	if limit := o.cluster.MaxMessage(); len(batch.body) > limit {
		return nil, tooLarge(len(batch.body), limit)
	}
	b, err := o.lock(l, room, d)
	if err != nil {
		return nil, err
	}
	defer b.mu.Unlock()
	b.push(batch)
	b.await(batch, l, n)
	return batch, nil
}

// Hold sends nothing to a destination for a while. Its senders wait.
func (o *Outbox) Hold(d Dest, duration time.Duration) {
	if b := o.find(d); b != nil {
		b.heldUntil.Store(new(time.Now().Add(duration)))
	}
}

// Close refuses further envelopes and waits for those that are queued. Close
// the roster and the cluster first to make them fail at once.
func (o *Outbox) Close() {
	o.mu.Lock()
	o.closed = true
	for d, b := range o.boxes {
		b.mu.Lock()
		b.retired = true
		b.mu.Unlock()
		delete(o.boxes, d)
	}
	o.mu.Unlock()
	close(o.done)
	o.running.Wait()
}

// Flush waits until all that is queued has been accepted or has failed.
func (o *Outbox) Flush(l wait.Limit) {
	o.mu.RLock()
	dests := slices.Collect(maps.Keys(o.boxes))
	o.mu.RUnlock()
	for _, d := range dests {
		if b, err := o.lock(l, 1, d); err == nil {
			b.mu.Unlock()
		}
	}
}

// dispatch has a box flushed. A few flushers are kept, since a new goroutine
// would have to grow its stack again for each lone message.
func (o *Outbox) dispatch(b *box) {
	select {
	case o.parked <- b:
		return
	default:
	}
	o.running.Go(func() {
		layoff := time.NewTicker(5 * time.Second)
		defer layoff.Stop()
		for b := b; b != nil; b = o.park(layoff.C) {
			b.flush()
		}
	})
}

// park returns the next box for an idle flusher, or nil if it is to end.
func (o *Outbox) park(layoff <-chan time.Time) *box {
	defer o.spare.Add(-1)
	if o.spare.Add(1) > maxSpare {
		return nil
	}
	select {
	case b := <-o.parked:
		return b
	case <-layoff:
	case <-o.done:
	}
	return nil
}

// limit is the size of the largest bundle that may be started here.
func (o *Outbox) limit() int { return o.cluster.MaxMessage() - wire.Headroom }

func tooLarge(size, limit int) error {
	return fmt.Errorf("%w: %d bytes, and nsqd's --max-msg-size leaves room for %d", broker.ErrTooLarge, size, max(limit, 0))
}

// lock returns a destination's box, locked, once it holds fewer than room bytes.
func (o *Outbox) lock(l wait.Limit, room int, d Dest) (*box, error) {
	for {
		b := o.recent.Load()
		if b == nil || b.dest != d {
			if b = o.find(d); b == nil {
				return nil, broker.ErrClosed
			}
		}
		b.mu.Lock()
		if !b.retired && b.bytes < room {
			return b, nil
		}
		retired, shrunk := b.retired, b.shrunk.Next()
		b.mu.Unlock()
		if retired {
			o.recent.CompareAndSwap(b, nil)
		} else if err := l.For(shrunk); err != nil {
			return nil, fmt.Errorf("%w: earlier messages are still waiting for nsqd", err)
		}
	}
}

// find returns a destination's box, or nil if the outbox is closed.
func (o *Outbox) find(d Dest) *box {
	o.mu.RLock()
	b := o.boxes[d]
	o.mu.RUnlock()
	if b != nil {
		o.recent.Store(b)
		return b
	}

	o.mu.Lock()
	defer o.mu.Unlock()
	if b := o.boxes[d]; b != nil || o.closed {
		return b
	}
	if len(o.boxes) >= o.pruneAt {
		for d, b := range o.boxes {
			b.mu.Lock()
			b.retired = b.bytes == 0
			if b.retired {
				delete(o.boxes, d)
			}
			b.mu.Unlock()
		}
		o.pruneAt = 2*len(o.boxes) + 1024
	}

	b = &box{outbox: o, dest: d, header: o.sender, audience: roster.Audience{
		Instance: d.Instance, ContentType: d.ContentType, Service: d.Service, Via: d.Via, Anchored: d.Anchored,
	}}
	b.header.Kind, b.header.ContentType = d.Kind, d.ContentType
	switch {
	case d.Instance != 0:
		b.topic, b.header.Scope = names.Inbox(d.Instance), wire.ToInstance
	case d.Service != "":
		b.topic, b.header.Scope = o.space.Private(d.Service, d.ContentType), wire.ToService
	default:
		b.topic = o.space.Topic(d.ContentType)
	}
	if names.IsDeadLetters(d.ContentType) {
		b.channels = []string{names.DeadChannel}
	}
	o.boxes[d] = b
	return b
}
