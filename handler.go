package colony

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/rpc"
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

type options = delivery.Options

// Broadcast gives each message to every live replica, once, instead of to one of
// them. If a replica falls far behind, senders wait for it. What it cannot finish
// by Shutdown becomes a dead letter. Nothing is kept for a replica that is down,
// except that a topic without any subscriber keeps its messages for the next.
func Broadcast() Option { return func(o *options) { o.Broadcast = true } }

// Concurrency sets how many messages Handle runs at once, or how many batches
// HandleBatch does. The default is 64. Consume always has one reader.
func Concurrency(n int) Option { return func(o *options) { o.Concurrency = n } }

// Retry sets how often a failing event runs in all before it becomes a dead
// letter, and the delay before its second attempt. The delay doubles each time,
// up to five minutes or base if that is more, and up to a quarter is added at
// random. The default is 10 attempts from 1 s.
func Retry(attempts int, base time.Duration) Option {
	return func(o *options) { o.Attempts, o.Backoff = attempts, base }
}

// Timeout limits one run of an event handler, or of a batch. After d its context
// ends, and the run counts as a failed attempt, whatever it returns. A handler
// that has not returned a second or so later is not waited for, not even by
// Shutdown, but keeps its share of [Concurrency] until it does.
//
// The default, for which 0 stands, is just under nsqd's --max-msg-timeout (15
// minutes); d may be longer than that. A request has its caller's deadline instead.
// Consume has no context, and refuses this option.
func Timeout(d time.Duration) Option { return func(o *options) { o.Timeout = d } }

func newOptions(opts []Option) (options, error) {
	o := options{Concurrency: 64, Attempts: 10, Backoff: time.Second}
	for _, opt := range opts {
		if opt != nil {
			opt(&o)
		}
	}
	switch {
	case o.Concurrency < 1:
		return o, fmt.Errorf("option Concurrency needs at least 1, not %d", o.Concurrency)
	case o.Attempts < 1:
		return o, fmt.Errorf("option Retry needs at least 1 attempt, not %d", o.Attempts)
	case o.Backoff < 0:
		return o, fmt.Errorf("option Retry has a negative delay (%v)", o.Backoff)
	case o.Timeout < 0:
		return o, fmt.Errorf("option Timeout is negative (%v)", o.Timeout)
	}
	return o, nil
}

// Handle runs f for each message of a content type, until Shutdown or Unhandle. It
// returns once the handler is live: every publish, call or gather that starts
// later, anywhere, reaches it.
//
// From the first Handle on, the service gets every message at one of its
// replicas, at least once, even those published while it is down. Only a crash,
// of a replica or an nsqd, repeats one that has succeeded. With [Broadcast], each
// live replica gets the message instead.
//
// For an event, ctx ends as [Timeout] says, and has a deadline only with that
// option. An error or panic retries that message alone, for this service alone.
// A [Permanent] error or the last attempt makes it a dead letter; see [Retry],
// [RetryAfter] and [DeadLetters].
//
// For a request, ctx has the caller's deadline, and ends if the caller cancels. For
// a cached query, which others may be waiting for, it lasts at least Config.Timeout.
// Pass it on to nested calls. An error or panic goes to the caller, and is not retried.
func (s *Service) Handle(contentType string, f Func, opts ...Option) error {
	if f == nil {
		return s.failure("handle", contentType, errNilHandler)
	}
	run := func(ctx context.Context, d *delivery.Delivery, asked *rpc.Responder) (reply []byte, err error) {
		var m Message
		s.receive(&m, d, asked)
		if s.observer != nil {
			var end func(error)
			ctx, m.Header, end = s.observer.Begin(ctx, Activity{s.Name, Handling, m})
			defer func() { end(err) }()
		}
		defer s.recoveredFrom(&m, &err)
		return f(ctx, m)
	}
	_, err := s.subscribe(contentType, opts, delivery.Handler{
		Request: s.rpc.Func(run),
		Event: delivery.EventFunc(func(ctx context.Context, d *delivery.Delivery) error {
			_, err := run(ctx, d, nil)
			return err
		}),
	})
	return s.failure("handle", contentType, err)
}

// Unhandle stops the handler of a content type, and drains it as [Service.Shutdown]
// does: running handlers get until ctx ends (or Config.Timeout, if that has no
// deadline), and unicast messages that have not started go to other replicas, or
// wait in NSQ. If no replica handles the type any more, calls get [ErrNoResponders].
// Multicast and direct events that await a retry become dead letters after 10 s.
//
// Once Unhandle has returned, even with ctx's error, Handle may be called again.
// If that handler calls Unhandle with its own context, Unhandle does not wait for
// the running handlers, which get Config.Timeout. The channel of a Consume is
// closed; to stop from within, its handler need only return.
func (s *Service) Unhandle(ctx context.Context, contentType string) error {
	err := s.invalid
	if err == nil {
		err = s.delivery.Unsubscribe(ctx, contentType)
	}
	return s.failure("unhandle", contentType, err)
}

// Consume gives h the messages of a content type on a channel, and returns h's
// error, which it also logs. After that it may be called again. The channel
// closes at Shutdown, so h should range over it. Delivery is as for
// [Service.Handle], and so are the options, except for [Timeout].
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
	channel := delivery.NewChannel[Message]()
	offer := func(d *delivery.Delivery, asked *rpc.Responder) bool {
		var m Message
		s.receive(&m, d, asked)
		end := func(error) {}
		if s.observer != nil {
			_, m.Header, end = s.observer.Begin(d.Job.Context(), Activity{s.Name, Consuming, m})
		}
		if !channel.Offer(d, &m) {
			end(errors.New("the handler did not take the message in time"))
			return false
		}
		end(nil)
		return true
	}
	sub, err := s.subscribe(contentType, opts, delivery.Handler{
		Reader: channel, Request: s.rpc.Offer(offer), Event: func(d *delivery.Delivery) { offer(d, nil) },
	})
	if err != nil {
		return s.failure("consume", contentType, err)
	}

	err = delivery.ErrExited
	defer func() {
		channel.Returned(err)
		sub.Close()
	}()
	if err = s.read(h, channel.C); err != nil {
		s.log.Error("colony: a Consume handler failed", "content_type", contentType, "error", err)
	}
	return err
}

func (s *Service) read(h Handler, messages <-chan Message) (err error) {
	defer s.recovered(&err)
	return h(messages)
}

func (s *Service) subscribe(contentType string, opts []Option, h delivery.Handler) (sub *delivery.Subscription, err error) {
	o, err := newOptions(opts)
	if err = cmp.Or(s.invalid, err); err != nil {
		return nil, err
	}
	if contentType == "" {
		return nil, errNoContentType
	}
	if h.Reader != nil && o.Timeout != 0 {
		return nil, errors.New("option Timeout needs a handler with a context; use Handle")
	}
	l, err := s.ready(s.accepting)
	if err == nil {
		sub, err = s.delivery.Subscribe(l, contentType, o, h)
	}
	if err != nil && s.stopping.Load() {
		return nil, ErrClosed
	}
	return sub, err
}

// The keys that a dead letter has in its Header, beside those of the message.
const (
	// HeaderReason holds the last error, cut to 4 KiB or to what nsqd has room for.
	HeaderReason = "Colony-Reason"
	// HeaderAttempts holds the number of attempts, in decimal.
	HeaderAttempts = "Colony-Attempts"
)

// DeadLetters returns the content type under which the messages of a content
// type wait that a service has given up on. Read it with Handle or Consume, from
// any service; all readers share one queue. Each message has its payload,
// sender, ID, time and header, plus [HeaderReason] and [HeaderAttempts]. Nothing
// removes a dead letter but reading it. To replay one, publish it with the
// original ContentType, and with ToName set to the service.
func DeadLetters(service, contentType string) string { return names.DeadLetters(service, contentType) }
