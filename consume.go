package colony

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// Consume gives h the messages of a content type on a channel, and returns h's
// error, which it also logs. After that it may be called again. The channel
// closes at Shutdown, so h should range over it. Delivery is as for
// [Service.Handle], and so are the options.
//
// A message is finished when h comes back for the next one, or returns nil. If
// h returns an error or panics, or the process dies first, the message that it
// had is retried. This holds for one sequential reader; parallel work belongs
// in Handle. When no next message comes, the last is finished shortly before
// nsqd's --max-msg-timeout (15 minutes).
//
// To answer a request, h publishes any number of [Service.NewResponse] messages,
// at any time.
func (s *Service) Consume(contentType string, h Handler, opts ...Option) error {
	if h == nil {
		return s.failure("consume", contentType, errNilHandler)
	}
	r := &reader{messages: make(chan Message), returned: make(chan struct{})}
	sub, err := s.subscribe(contentType, opts, nil, r)
	if err != nil {
		return s.failure("consume", contentType, err)
	}

	r.err = errExited
	defer func() {
		close(r.returned)
		sub.unsubscribe()
	}()
	if r.err = s.read(h, r.messages); r.err != nil {
		s.log.Error("colony: a Consume handler failed", "content_type", contentType, "error", r.err)
	}
	return r.err
}

var errNotTaken = errors.New("the handler did not take the message in time")

// A reader is the channel of one Consume. Nothing shows that the handler has
// done with a message, except that it takes the next.
type reader struct {
	messages chan Message
	returned chan struct{} // closed when the handler has returned, or will never run
	err      error         // what it returned

	mu     sync.Mutex // held while a message is on offer
	held   intake.Job // what the handler took last
	expiry *time.Timer
	ticker *time.Ticker
	closed bool
}

// offer waits for the handler to take a message. A job that it leaves
// unclaimed is handed back when the queue stops.
func (r *reader) offer(sub *subscription, job intake.Job, m *Message, req *request) {
	end := func(error) {}
	if s := sub.s; s.observer != nil {
		_, m.Header, end = s.observer.Begin(sub.ctx, s.activity(Consuming, *m))
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.closed && r.send(sub, job, m, req) {
		r.hold(job)
		end(nil)
		return
	}
	end(errNotTaken)
	if req != nil {
		req.end(nil)
	}
}

func (r *reader) send(sub *subscription, job intake.Job, m *Message, req *request) bool {
	select {
	case r.messages <- *m:
		return true
	default:
	}
	if r.ticker == nil {
		r.ticker = time.NewTicker(intake.Tick) // costs nothing while nobody waits on it
	}
	var expired <-chan time.Time
	if req != nil && req.expires != 0 {
		expired = time.After(time.Until(wire.Time(req.expires)))
	}
	for {
		select {
		case r.messages <- *m:
			return true
		case <-expired:
			job.Finish()
			return false
		case <-r.returned:
			return false
		case <-r.ticker.C:
			if sub.ctx.Err() != nil {
				return false
			}
			if sub.queue.Overdue(job) && job.Claim() {
				sub.handBack(job.Parcel, job.Alone(), 1)
				return false
			}
		}
	}
}

// hold finishes the handler's last message, now that it has taken the next.
func (r *reader) hold(job intake.Job) {
	last := r.held
	r.held = job
	if last.Parcel != nil {
		last.Finish()
	}
	if job.Parcel == last.Parcel || job.Link == nil {
		return
	}
	if r.expiry == nil {
		r.expiry = time.AfterFunc(time.Hour, r.expire)
	}
	r.expiry.Reset(time.Until(holdUntil(job)))
}

// expire finishes a message that nsqd is about to deliver again.
func (r *reader) expire() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.closed && r.held.Link != nil && !time.Now().Before(holdUntil(r.held)) {
		r.held.Finish()
	}
}

func holdUntil(job intake.Job) time.Time {
	limit := job.Link.MaxHold()
	return job.Arrived.Add(limit - min(limit/4, 10*time.Second))
}

// finish gives the handler what only this instance can handle, closes the
// channel, and settles the last message by what the handler returns.
func (r *reader) finish(ctx context.Context, sub *subscription) error {
	l := wait.On(ctx)
	if sub.queue.AwaitIdle(l) != nil {
		sub.cancel() // ends the offer
	}
	r.mu.Lock()
	r.closed = true
	close(r.messages)
	if r.expiry != nil {
		r.expiry.Stop()
	}
	r.mu.Unlock()

	if err := l.For(r.returned); err != nil {
		select {
		case <-r.returned:
		default:
			return err
		}
	}
	switch {
	case r.held.Parcel == nil:
	case r.err == nil:
		r.held.Finish()
	case r.held.Claim():
		sub.retry(r.held, r.err)
	}
	return nil
}
