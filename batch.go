package colony

import (
	"context"
	"fmt"
	"time"

	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/rpc"
)

// HandleBatch is [Service.Handle] for events that are best handled many at a time,
// as in a bulk insert. f gets up to size of them, which may be 1 to 100,000, no
// later than wait after the first has arrived if a worker is free. It owns the
// slice. The events are finished only when f returns nil, so a crash loses none.
// [Concurrency] counts batches, and Shutdown runs a partial one.
//
// If f fails, the batch is split and its parts run again, so f should apply all
// its events or none. Only an event that fails alone uses an attempt, or becomes
// a dead letter. While no run succeeds, as when a database is down, the runs slow
// down to one per second, or per first delay of [Retry] if that is shorter. A long
// series of bad events looks the same, so report those with a [Permanent] error,
// which does not slow the runs. [RetryAfter] delays both halves, so it suits a
// destination that is busy, and not one bad event.
//
// A batch runs early if it holds 128 MiB, or if NSQ would deliver no more before
// it has run. A request for the content type gets an [Error] with the code
// "bad_request".
func (s *Service) HandleBatch(contentType string, size int, wait time.Duration, f func(context.Context, []Message) error, opts ...Option) (err error) {
	switch {
	case f == nil:
		err = errNilHandler
	case size < 1 || size > delivery.MaxBatch:
		err = fmt.Errorf("the batch size must be from 1 to %d, not %d", delivery.MaxBatch, size)
	case wait < 0:
		err = fmt.Errorf("the wait for a batch is negative (%v)", wait)
	default:
		_, err = s.subscribe(contentType, opts, delivery.Handler{
			Request: s.rpc.Func(refuseRequest),
			Batching: &delivery.Batching{
				Size: size, Wait: wait, New: func(n int) delivery.Batch { return &batch{s: s, f: f, ms: make([]Message, 0, n)} },
			},
		})
	}
	return s.failure("handle", contentType, err)
}

func refuseRequest(_ context.Context, d *delivery.Delivery, _ *rpc.Responder) ([]byte, error) {
	return nil, &Error{codeBadRequest, fmt.Sprintf("%.200q has a batch handler, which takes no requests; send it with Publish", d.ContentType)}
}

// payloadBlock is the most that the small payloads of a batch take from one allocation.
const payloadBlock = 8 << 10

// A batch is the messages for one run of a HandleBatch function.
type batch struct {
	s     *Service
	f     func(context.Context, []Message) error
	ms    []Message
	spare []byte // for the next payloads
}

func (b *batch) Add(d *delivery.Delivery) {
	n := len(d.Payload)
	if b.spare == nil || len(b.spare) < n {
		b.spare = make([]byte, n*max(1, min(cap(b.ms)-len(b.ms), payloadBlock/max(n, 1))))
	}
	b.ms = b.ms[:len(b.ms)+1]
	m := &b.ms[len(b.ms)-1]
	m.Payload, b.spare = b.spare[:n:n], b.spare[n:]
	copy(m.Payload, d.Payload)
	b.s.describe(m, d, nil)
}

func (b *batch) Run(ctx context.Context) (err error) {
	if len(b.ms) == 0 {
		return nil
	}
	if b.s.observer != nil {
		end := b.s.beginBatch(ctx, b.ms)
		defer func() { end(err) }()
	}
	contentType, id := b.ms[0].ContentType, b.ms[0].MessageID // f may change the slice
	defer func() {
		if v := recover(); v != nil {
			err = b.s.panicked(v, "content_type", contentType, "events", len(b.ms), "first_message_id", id)
		}
	}()
	return b.f(ctx, b.ms)
}
