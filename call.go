package colony

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"time"

	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// Call sends a request and returns the first response. The handler's context
// carries ctx's deadline, or Config.Timeout if there is none, and a request that
// has expired never runs.
//
// If no live instance handles the content type, Call fails with
// [ErrNoResponders] before it publishes. A handler's error arrives as an
// [*Error] and is not retried, but a request whose replica crashed may run
// again on another. Where several respond, an error or an empty return is taken
// only if none has anything better.
func (s *Service) Call(ctx context.Context, m Message) (response Message, err error) {
	if s.observer != nil {
		var end func(error)
		ctx, m.Header, end = s.observer.Begin(ctx, s.activity(Calling, m))
		defer func() { end(err) }()
	}
	st, l, _, err := s.ask(ctx, &m, Calling)
	if err != nil {
		return Message{}, s.failure("call", m.ContentType, err)
	}
	defer st.close()

	best := worthless
	for {
		var next item
		more, err := st.next(l, &next)
		switch {
		case err != nil && response.Err != nil:
			return response, s.failure("call", m.ContentType, fmt.Errorf("%w; and %w", err, response.Err))
		case err != nil:
			return Message{}, s.failure("call", m.ContentType, err)
		case !more && best == worthless:
			return Message{}, s.failure("call", m.ContentType, fmt.Errorf("%w: all have left", ErrResponderLost))
		case !more:
			return response, s.failure("call", m.ContentType, response.Err)
		case next.worth == answer:
			return next.Message, nil
		case next.worth > best:
			response, best = next.Message, next.worth
		}
	}
}

// Gather sends a request and yields every response as it comes, each
// responder's in order. It ends as soon as all who were live at the start have
// finished: each service with a unicast handler and each replica with a
// multicast one. A responder that uses Consume counts as finished at its first
// response.
//
// A responder's failure is yielded as an [*Error], and its death as
// [ErrResponderLost], with a Message that names it; the others go on. Any other
// error, such as [ErrNoResponders] or that of ctx, is the last thing yielded.
// The request is sent when the loop starts.
func (s *Service) Gather(ctx context.Context, m Message) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		ctx, m := ctx, m
		var failed error
		if s.observer != nil {
			var end func(error)
			ctx, m.Header, end = s.observer.Begin(ctx, s.activity(Gathering, m))
			defer func() { end(failed) }()
		}
		st, l, _, err := s.ask(ctx, &m, Gathering)
		if err == nil {
			defer st.close()
		}
		for more := true; err == nil; {
			var next item
			if more, err = st.next(l, &next); !more {
				break
			}
			if next.Err != nil {
				failed = next.Err
			}
			if !yield(next.Message, s.failure("gather", m.ContentType, next.Err)) {
				return
			}
		}
		if err != nil {
			failed = s.failure("gather", m.ContentType, err)
			yield(Message{Err: failed}, failed)
		}
	}
}

// Request sends a request and returns once an nsqd has accepted it. h reads the
// responses on a goroutine of its own; its error is logged. The request is
// published whether or not anyone listens yet, and does not expire.
//
// If all responders use Handle, the channel closes when they have finished. One
// that uses Consume may answer any number of times, so then it closes after
// Config.Timeout of silence. A responder's failure or loss arrives as a Message
// with Err set.
//
// A response may itself be sent with Request, to carry on a conversation.
func (s *Service) Request(m Message, h Handler) (err error) {
	if h == nil {
		return s.failure("request", m.ContentType, errNilHandler)
	}
	if s.observer != nil {
		var end func(error)
		_, m.Header, end = s.observer.Begin(context.Background(), s.activity(Requesting, m))
		defer func() { end(err) }()
	}
	st, l, batch, err := s.ask(context.Background(), &m, Requesting)
	if err == nil && batch != nil {
		if err = m.outcome(batch.Wait(l)); err != nil {
			st.close()
		}
	}
	if err != nil {
		return s.failure("request", m.ContentType, err)
	}

	responses := make(chan Message)
	ctx, stop := context.WithCancel(context.Background())
	contentType, notBefore := m.ContentType, m.NotBefore
	s.readers.Go(func() { s.relay(ctx, st, notBefore, responses) })
	s.readers.Go(func() {
		defer stop()
		if err := s.read(h, responses); err != nil {
			s.log.Error("colony: a response handler failed", "content_type", contentType, "error", err)
		}
	})
	return nil
}

func (s *Service) read(h Handler, messages <-chan Message) (err error) {
	defer s.recovered(&err)
	return h(messages)
}

// relay feeds the channel of a Request until the stream or ctx ends.
func (s *Service) relay(ctx context.Context, st *stream, notBefore time.Time, responses chan<- Message) {
	defer close(responses)
	defer st.close()
	for {
		var next item
		now := time.Now()
		more, err := st.next(s.timeout.Limit(ctx, now), &next)
		switch {
		case errors.Is(err, context.DeadlineExceeded) && now.Before(notBefore):
			continue // silence counts from when the request is due
		case errors.Is(err, context.DeadlineExceeded):
			st.giveUp(s.timeout.Duration)
			continue
		case !more:
			return
		}
		select {
		case responses <- next.Message:
		case <-ctx.Done():
			return
		case <-s.working.Done():
			return
		}
	}
}

// ask opens a stream for the responses to m, and queues m as a request.
func (s *Service) ask(ctx context.Context, m *Message, op Operation) (*stream, wait.Limit, *outbox.Batch, error) {
	if err := m.checkRequest(op); err != nil {
		return nil, wait.Limit{}, nil, err
	}
	l, err := s.ready(ctx)
	if err != nil {
		return nil, l, nil, err
	}
	e := s.envelope(m)
	st, err := s.streams.open(m, e.ID, op == Requesting)
	if err != nil {
		return nil, l, nil, err
	}
	e.Ask, e.CacheKey, e.CacheTTL = st.id, m.CacheKey, int64(m.CacheTTL)
	var notice outbox.Notice
	if op != Requesting {
		e.Deadline, notice = wire.Nanos(l.Deadline), outbox.Notice{Waiter: &s.streams, Tag: st.id}
	}
	batch, err := s.send(l, m, &e, notice)
	if err != nil {
		st.close()
	}
	return st, l, batch, err
}

func (m *Message) checkRequest(op Operation) error {
	switch {
	case m.CacheKey != "" && op == Gathering:
		return errors.New("CacheKey does not work with Gather, since the cache holds one response; use Call or Request")
	case m.CacheKey != "" && m.CacheTTL <= 0:
		return fmt.Errorf("CacheKey needs a positive CacheTTL, not %v", m.CacheTTL)
	}
	return m.check()
}
