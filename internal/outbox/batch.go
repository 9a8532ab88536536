package outbox

import (
	"fmt"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A bundle is closed at either size. Larger ones are no faster, and more would
// run again after a crash.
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
	buffer    *buffer // nil if the caller has supplied a finished body
	count     int     // envelopes in body
	size      int     // its share of pending.bytes
	due       time.Time
	deadline  time.Time // the latest among its senders
	callbacks []Callback

	done chan struct{}
	err  error // set before done is closed
}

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
	header  wire.Header
	batches []*Batch // not yet being published; the last may still grow
	bytes   int      // in these batches and in those that are being published
}

// add appends an envelope to the last batch if it fits there and is due at the
// same time, and otherwise to a new one. No batch exceeds limit bytes.
func (p *pending) add(e *wire.Envelope, limit int) (*Batch, error) {
	due := wire.Time(max(e.NotBefore, 0))
	if n := len(p.batches); n > 0 {
		last, room := p.batches[n-1], min(limit, maxBytes)
		if last.buffer != nil && last.due.Equal(due) && last.count < maxEnvelopes && last.size+len(e.Payload) < room {
			if body := e.Append(last.body); len(body) <= room {
				p.bytes += len(body) - last.size
				last.body, last.size = body, len(body)
				last.count++
				return last, nil
			}
		}
	}

	buf, header := buffers.Get().(*buffer), p.header
	header.Due = wire.Nanos(due)
	body := e.Append(header.Begin(buf.body))
	if len(body) > limit {
		return nil, tooLarge(len(body), limit)
	}
	batch := &Batch{body: body, callbacks: buf.callbacks, buffer: buf, count: 1, due: due}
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
