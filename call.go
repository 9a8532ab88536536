package colony

import (
	"context"
	"errors"
	"fmt"
	"iter"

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
		ctx, end = s.beginSending(ctx, Calling, &m)
		defer func() { end(err) }()
	}
	st, _, _, err := s.ask(ctx, &m, Calling)
	if err != nil {
		return Message{}, s.failure("call", m.ContentType, err)
	}
	defer st.close()

	best := worthless
	for {
		var next Message
		worth, more, err := st.next(ctx, &next)
		switch {
		case err != nil && response.Err != nil:
			return response, s.failure("call", m.ContentType, fmt.Errorf("%w; and %w", err, response.Err))
		case err != nil:
			return Message{}, s.failure("call", m.ContentType, err)
		case !more && best == worthless:
			return Message{}, s.failure("call", m.ContentType, fmt.Errorf("%w: all have left", ErrResponderLost))
		case !more:
			return response, s.failure("call", m.ContentType, response.Err)
		case worth == answer:
			return next, nil
		case worth > best:
			response, best = next, worth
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
			ctx, end = s.beginSending(ctx, Gathering, &m)
			defer func() { end(failed) }()
		}
		st, _, _, err := s.ask(ctx, &m, Gathering)
		if err == nil {
			defer st.close()
		}
		for err == nil {
			var next Message
			var more bool
			if _, more, err = st.next(ctx, &next); !more {
				break
			}
			if next.Err != nil {
				failed = next.Err
			}
			if !yield(next, s.failure("gather", m.ContentType, next.Err)) {
				return
			}
		}
		if err != nil {
			failed = s.failure("gather", m.ContentType, err)
			yield(Message{Err: failed}, failed)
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
	st, err := s.streams.open(m, e.ID, op == Requesting, l.Deadline)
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
