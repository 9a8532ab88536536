package outbox

import (
	"fmt"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A bundle is closed at either size. Larger ones are no faster.
const (
	maxEnvelopes = 1024
	maxBytes     = 256 << 10
)

// A Listener learns how the publishing of an envelope ended. It is called on
// the outbox's goroutine, and must not block.
type Listener interface {
	Published(tag uint64, err error)
}

// A Callback names the Listener of an envelope. The tag lets one Listener serve
// many envelopes. The zero value names none.
type Callback struct {
	Listener Listener
	Tag      uint64
}

// A Batch is one NSQ message on its way out.
type Batch struct {
	body      []byte
	buffer    *buffer       // nil if the caller has supplied a finished body
	numbers   numbers.Range // of the envelopes in body; empty if the caller has supplied it
	kept      bool          // the window has a copy
	durable   bool          // it needs a standby copy
	size      int           // its share of pending.bytes
	due       int64         // as in wire.Header
	deadline  time.Time     // the latest among its senders
	callbacks []Callback

	done chan struct{}
	err  error // set before done is closed
}

// len returns the number of envelopes, or 0 if the caller has supplied the body.
func (b *Batch) len() int { return int(b.numbers.End - b.numbers.First) }

// Wait returns nil once an nsqd has accepted the batch.
func (b *Batch) Wait(l wait.Limit) error {
	if err := l.For(b.done); err != nil {
		return err
	}
	return b.err
}

// finish reports the result to everyone who waits, and frees the memory.
func (b *Batch) finish(err error) {
	for _, c := range b.callbacks {
		c.Listener.Published(c.Tag, err)
	}
	clear(b.callbacks)
	if b.buffer != nil {
		*b.buffer = buffer{b.body, b.callbacks[:0]}
		buffers.Put(b.buffer)
	}
	b.body, b.callbacks, b.err = nil, nil, err
	close(b.done)
}

// A buffer is the memory of a Batch, which a later one uses again.
type buffer struct {
	body      []byte
	callbacks []Callback
}

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// pending packs the envelopes for one destination into batches.
type pending struct {
	header  wire.Header // with the sequence
	last    uint64      // the number of the last envelope
	batches []*Batch    // not yet being published; the last may still grow
	bytes   int         // in these batches and in those that are being published
}

// extend appends an envelope to the last batch, if it fits there and is due at
// the same time.
func (p *pending) extend(e *wire.Envelope, limit int) bool {
	if len(p.batches) == 0 {
		return false
	}
	last, room := p.batches[len(p.batches)-1], min(limit, maxBytes)
	if last.buffer == nil || last.due != max(e.NotBefore, 0) || last.len() == maxEnvelopes || last.size+len(e.Payload) >= room {
		return false
	}
	body := e.Append(last.body)
	if len(body) > room {
		return false
	}
	p.bytes += len(body) - last.size
	last.body, last.size = body, len(body)
	p.last++
	last.numbers.End++
	return true
}

// add appends an envelope to the last batch, or else to a new one. No batch
// exceeds limit bytes.
func (p *pending) add(e *wire.Envelope, limit int) (*Batch, error) {
	if p.extend(e, limit) {
		return p.batches[len(p.batches)-1], nil
	}
	due := max(e.NotBefore, 0)
	buf, header := buffers.Get().(*buffer), p.header
	first := numbers.Range{First: p.last + 1, End: p.last + 2}
	header.Due, header.Numbers.Set = due, numbers.Set{first}
	body := e.Append(header.Begin(buf.body))
	if len(body) > limit {
		return nil, tooLarge(len(body), limit)
	}
	batch := &Batch{body: body, callbacks: buf.callbacks, buffer: buf, numbers: first, due: due}
	p.last++
	p.push(batch)
	return batch, nil
}

func (p *pending) push(b *Batch) {
	b.size, b.done = len(b.body), make(chan struct{})
	p.batches = append(p.batches, b)
	p.bytes += b.size
}

func tooLarge(size, limit int) error {
	return fmt.Errorf("%w: %d bytes, and nsqd's --max-msg-size leaves room for %d", broker.ErrTooLarge, size, max(limit, 0))
}
