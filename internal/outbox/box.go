package outbox

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// A bundle is closed at either size. Larger ones are no faster, and more
	// would run again after a crash.
	maxEnvelopes = 1024
	maxBytes     = 256 << 10
	// maxQueued is the number of bytes for one destination at which Add waits.
	maxQueued = 4 << 20
	// maxSpare is the number of idle flushers that are kept.
	maxSpare  = 16
	maxYields = 8
)

var errHeld = errors.New("the receiver is behind with its direct messages")

// A Batch is one NSQ message on its way out.
type Batch struct {
	body     []byte
	buffer   *buffer // nil if body is sealed and not ours
	count    int
	size     int // what it adds to the box's bytes
	due      time.Time
	deadline time.Time // the latest of those who wait
	notices  []Notice

	done chan struct{}
	err  error
}

// A buffer is the memory of a Batch, which the next one reuses.
type buffer struct {
	body    []byte
	notices []Notice
}

// Wait returns nil once an nsqd has accepted the batch.
func (b *Batch) Wait(l wait.Limit) error {
	if err := l.For(b.done); err != nil {
		return err
	}
	return b.err
}

// A box queues the batches of one destination.
type box struct {
	outbox    *Outbox
	dest      Dest
	topic     string
	header    wire.Header
	audience  roster.Audience
	channels  []string    // durable channels that the topic must have
	shrunk    wait.Signal // fires when bytes falls
	heldUntil atomic.Pointer[time.Time]

	mu       sync.Mutex
	queue    []*Batch // not yet taken by a flusher; the last may still grow
	bytes    int      // in batches that are not done
	flushing bool
	retired  bool // no longer in the outbox
}

// add appends an envelope to the last batch, or to a new one.
func (b *box) add(e *wire.Envelope) (*Batch, error) {
	limit := b.outbox.limit()
	var due time.Time
	if e.NotBefore > 0 {
		due = wire.Time(e.NotBefore)
	}
	if n := len(b.queue); n > 0 {
		batch, room := b.queue[n-1], min(limit, maxBytes)
		size := len(batch.body)
		if batch.buffer != nil && batch.due.Equal(due) && batch.count < maxEnvelopes && size+len(e.Payload) < room {
			if body := e.Append(batch.body); len(body) <= room {
				batch.body, batch.size, b.bytes = body, len(body), b.bytes+len(body)-size
				batch.count++
				return batch, nil
			}
		}
	}

	buf, _ := b.outbox.buffers.Get().(*buffer)
	if buf == nil {
		buf = new(buffer)
	}
	header := b.header
	header.Due = max(e.NotBefore, 0)
	body := e.Append(header.Begin(buf.body))
	if len(body) > limit {
		return nil, tooLarge(len(body), limit)
	}
	batch := &Batch{body: body, notices: buf.notices, buffer: buf, count: 1, due: due}
	b.push(batch)
	return batch, nil
}

func (b *box) push(batch *Batch) {
	batch.size, batch.done = len(batch.body), make(chan struct{})
	b.queue = append(b.queue, batch)
	b.bytes += batch.size
}

// await records who waits for a queued batch, and sees that it gets flushed.
func (b *box) await(batch *Batch, l wait.Limit, n Notice) {
	if l.Deadline.After(batch.deadline) {
		batch.deadline = l.Deadline
	}
	if n.Waiter != nil {
		batch.notices = append(batch.notices, n)
	}
	if !b.flushing {
		b.flushing = true
		b.outbox.dispatch(b)
	}
}

// flush sends what is queued until nothing is.
func (b *box) flush() {
	var relief *time.Timer
	for {
		batches := b.take()
		if len(batches) == 0 {
			return
		}

		// If the node is slow, a new flusher takes later batches to another.
		if relief == nil {
			relief = time.AfterFunc(broker.Stall, b.relieve)
		} else {
			relief.Reset(broker.Stall)
		}
		b.send(batches)
		if !relief.Stop() {
			return
		}
	}
}

// take empties the queue. It first yields for as long as that makes the next
// bundle grow: goroutines that are ready to run are about to add to it.
func (b *box) take() []*Batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	for yields, seen := 0, -1; yields < maxYields && b.bytes != seen && len(b.queue) < 2; yields++ {
		seen = b.bytes
		b.mu.Unlock()
		runtime.Gosched()
		b.mu.Lock()
	}
	batches := b.queue
	b.queue, b.flushing = nil, len(batches) > 0
	return batches
}

func (b *box) relieve() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.flushing = len(b.queue) > 0
	if b.flushing && b.retired {
		go b.flush() // only fails them, since the outbox is closing
	} else if b.flushing {
		b.outbox.dispatch(b)
	}
}

// send publishes batches, on one node after another, until they are accepted
// or nobody waits any more.
func (b *box) send(batches []*Batch) {
	for _, batch := range batches {
		if batch.buffer != nil {
			batch.body = wire.Seal(batch.body)
		}
	}
	for failures := 0; ; failures++ {
		l := wait.On(context.Background())
		for _, batch := range batches {
			if batch.deadline.After(l.Deadline) {
				l.Deadline = batch.deadline
			}
		}
		accepted, err := b.try(l, batches)
		b.finish(batches[:accepted], nil)
		batches = batches[accepted:]
		if err == nil {
			return
		}
		if broker.IsFinal(err) || errors.Is(err, roster.ErrGone) {
			b.finish(batches, err)
			return
		}
		if l.Err() != nil {
			b.finish(batches, fmt.Errorf("%w: %w", l.Err(), err))
			return
		}
		time.Sleep(wait.Backoff(time.Millisecond, 50*time.Millisecond, failures))
	}
}

func (b *box) try(l wait.Limit, batches []*Batch) (accepted int, err error) {
	node, generation, err := b.outbox.roster.Pick(b.topic, b.audience)
	if until := b.heldUntil.Load(); err == nil && until != nil && time.Now().Before(*until) {
		err = errHeld
	}
	if err == nil && b.audience.Instance == 0 {
		err = node.Prepare(l, b.topic, generation, b.channels...)
	}
	if err != nil {
		return 0, err
	}
	messages := make([]broker.Message, len(batches))
	for i, batch := range batches {
		// An instance keeps its early direct messages itself, more safely than its inbox.
		messages[i].Body = batch.body
		if !batch.due.IsZero() && (b.audience.Instance == 0 || batch.buffer == nil) {
			messages[i].Delay = time.Until(batch.due)
		}
	}
	return node.Publish(l, b.topic, messages...)
}

func (b *box) finish(batches []*Batch, err error) {
	if len(batches) == 0 {
		return
	}
	b.mu.Lock()
	for _, batch := range batches {
		b.bytes -= batch.size
	}
	b.mu.Unlock()
	b.shrunk.Broadcast()

	for _, batch := range batches {
		for _, n := range batch.notices {
			n.Waiter.Published(n.Tag, err)
		}
		clear(batch.notices)
		if batch.buffer != nil {
			*batch.buffer = buffer{batch.body, batch.notices[:0]}
			b.outbox.buffers.Put(batch.buffer)
		}
		batch.body, batch.notices, batch.err = nil, nil, err
		close(batch.done)
	}
}
