package colony

import (
	"context"
	"fmt"
	"time"

	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A Func handles one message. Middleware is a func(Func) Func.
//
// For a request, what it returns is the response. It may first stream responses
// by publishing those of [Service.NewResponse]; its return then ends the stream,
// and counts as one more unless it is nil, nil. For an event, the reply is
// ignored.
type Func func(ctx context.Context, m Message) (reply []byte, err error)

// A Handler reads messages from a channel, until that is closed or it has had
// enough.
type Handler func(<-chan Message) error

// An Option adjusts one subscription.
type Option func(*options)

type options struct {
	broadcast   bool
	concurrency int
	attempts    int
	base        time.Duration
}

// Broadcast gives each message to every live replica, instead of one. Nothing is
// kept for a replica that is down, except that a topic without any subscriber
// keeps its messages for the next. If a replica falls so far behind that nsqd
// drops messages, that is logged and counted.
func Broadcast() Option { return func(o *options) { o.broadcast = true } }

// Concurrency sets how many messages Handle runs at once. The default is 64.
// Consume always has one reader.
func Concurrency(n int) Option { return func(o *options) { o.concurrency = n } }

// Retry sets how often a failing event runs in all before it becomes a dead
// letter, and the delay before its second attempt. The delay doubles each time,
// up to five minutes or base if that is more, and up to a quarter is added at
// random. The default is 10 attempts from 1 s.
func Retry(attempts int, base time.Duration) Option {
	return func(o *options) { o.attempts, o.base = attempts, base }
}

func newOptions(opts []Option) (options, error) {
	o := options{concurrency: 64, attempts: 10, base: time.Second}
	for _, opt := range opts {
		if opt != nil {
			opt(&o)
		}
	}
	switch {
	case o.concurrency < 1:
		return o, fmt.Errorf("option Concurrency needs at least 1, not %d", o.concurrency)
	case o.attempts < 1:
		return o, fmt.Errorf("option Retry needs at least 1 attempt, not %d", o.attempts)
	case o.base < 0:
		return o, fmt.Errorf("option Retry has a negative delay (%v)", o.base)
	}
	return o, nil
}

// Handle runs f for each message of a content type, until Shutdown. It returns
// once the handler is live: every publish, call or gather that starts later,
// anywhere, reaches it.
//
// From the first Handle on, the service gets every message at one of its
// replicas, at least once, even those published while it is down; without
// faults, exactly once. [Broadcast] changes that.
//
// For an event, ctx has no deadline. An error or panic retries that message
// alone, for this service alone. A [Permanent] error or the last attempt makes
// it a dead letter; see [Retry] and [DeadLetters].
//
// For a request, ctx has the caller's deadline; for a cached query, which others
// may be waiting for, at least Config.Timeout. An error or panic goes to the
// caller, and is not retried.
func (s *Service) Handle(contentType string, f Func, opts ...Option) error {
	if f == nil {
		return s.failure("handle", contentType, errNilHandler)
	}
	_, err := s.subscribe(contentType, opts, f, nil)
	return s.failure("handle", contentType, err)
}

// handle runs the Func for one message, and settles its job.
func (sub *subscription) handle(job intake.Job, m *Message, req *request) {
	ctx := sub.ctx
	if req != nil {
		ctx = &req.ctx
	}
	payload, err := []byte(nil), errExited
	defer func() { sub.settle(job, req, payload, err) }()
	payload, err = sub.call(ctx, m)
}

func (sub *subscription) settle(job intake.Job, req *request, payload []byte, err error) {
	if req != nil {
		req.ctx.finish()
	}
	cancelled := sub.ctx.Err() != nil
	if cancelled {
		sub.interrupted.Store(true)
	}
	switch {
	case !job.Claim(): // Shutdown has handed it back
	case err != nil && cancelled:
		sub.handBack(job.Parcel, job.Alone(), 1) // the failure is our doing
	case req != nil && err != nil:
		sub.respond(job, req, failed(err))
	case req != nil:
		sub.respond(job, req, &wire.Envelope{Step: wire.Last, Payload: payload})
	case err != nil:
		sub.retry(job, err)
	default:
		job.Release(1, true)
	}
	if req != nil {
		req.end(nil)
	}
}

func (sub *subscription) call(ctx context.Context, m *Message) (reply []byte, err error) {
	s := sub.s
	if s.observer != nil {
		var end func(error)
		ctx, m.Header, end = s.observer.Begin(ctx, s.activity(Handling, *m))
		defer func() { end(err) }()
	}
	defer s.recovered(&err)
	return sub.f(ctx, *m)
}

// respond ends a request's stream. The claimed job is released when nsqd has
// the response, so a crash before that runs the request again.
func (sub *subscription) respond(job intake.Job, req *request, e *wire.Envelope) {
	now := sub.s.clock.Now()
	e.Time = now.UnixNano()
	if req.expires != 0 && e.Time >= req.expires {
		req.end(e) // the caller has its own error by now
		job.Release(1, true)
		return
	}
	l, notice := sub.s.timeout.Limit(sub.ctx, now), outbox.Notice{Waiter: (*answered)(job.Parcel)}
	batch, err := req.send(l, e, notice)
	if err != nil && e.Step != wire.Done {
		batch, err = sub.sendFailure(l, req, err, notice)
	}
	if batch == nil || err != nil {
		job.Release(1, true)
	}
}

// sendFailure tells the caller why it does not get the response itself.
func (sub *subscription) sendFailure(l wait.Limit, req *request, err error, n outbox.Notice) (*outbox.Batch, error) {
	e := failed(fmt.Errorf("response: %w", err))
	e.Time = time.Now().UnixNano()
	return req.send(l, e, n)
}

func failed(err error) *wire.Envelope {
	e := remote(err)
	return &wire.Envelope{Step: wire.Failed, Code: e.Code, Text: e.Text}
}

// answered releases a request once its response is published, or cannot be.
type answered intake.Parcel

func (p *answered) Published(uint64, error) { (*intake.Parcel)(p).Release(1, true) }
