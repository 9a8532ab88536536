package colony

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"time"

	"github.com/colonymq/colony/internal/rpc"
	"github.com/colonymq/colony/internal/wait"
)

// Call sends a request and returns the first response. The handler's context
// carries ctx's deadline, or Config.Timeout if there is none, and a request that
// has expired never runs. Cancelling ctx cancels the handler's context too.
//
// If no live instance handles the content type, Call fails with
// [ErrNoResponders] before it publishes, and with [ErrPaused] if all that do are
// paused. A handler's error arrives as an [*Error] and is not retried, but a
// request whose replica crashed may run again on another. With several responders,
// Call returns the first success that is not empty. If there is none, it returns a
// handler's error, else [ErrResponderLost], else an empty response.
//
// The request must fit nsqd's --max-msg-size, and the response may have a payload
// of 64 MiB. Anything larger fails with [ErrTooLarge].
func (s *Service) Call(ctx context.Context, m Message) (response Message, err error) {
	var st *rpc.Stream
	if s.observer != nil {
		var end func(error)
		ctx, end = s.beginSending(ctx, Calling, &m)
		defer func() { end(sendOutcome(err, st != nil)) }()
	}
	if st, err = s.call(ctx, &m, Calling); err != nil {
		return Message{}, s.failure("call", m.ContentType, err)
	}
	defer st.Close()

	var best rpc.Response
	if err = st.First(ctx, &best); errors.Is(err, context.Canceled) {
		st.Cancel()
	}
	if err == nil || best.Err != nil {
		response = s.response(&best, m.ContentType, m.MessageID)
	}
	switch {
	case err == nil:
		err = response.Err
	case response.Err != nil:
		err = fmt.Errorf("%w; and %w", err, response.Err)
	}
	return response, s.failure("call", m.ContentType, err)
}

// Gather sends a request and yields every response as it comes, each
// responder's in order. It ends as soon as all who were live at the start have
// finished: each service with a unicast handler and each replica with a
// multicast one. A responder that uses Consume counts as finished at its first
// response.
//
// A responder's failure is yielded as an [*Error], its death as
// [ErrResponderLost] and its pause as [ErrPaused], with a Message that names it;
// the others go on. Any other error, such as [ErrNoResponders] or that of ctx, is
// the last thing yielded. The request is sent when the loop starts, and leaving it
// early cancels the responders that have not finished.
func (s *Service) Gather(ctx context.Context, m Message) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		ctx, m := ctx, m
		var failed error
		var st *rpc.Stream
		if s.observer != nil {
			var end func(error)
			ctx, end = s.beginSending(ctx, Gathering, &m)
			defer func() { end(sendOutcome(failed, st != nil)) }()
		}
		// The request may have to be sent again while the loop's body runs.
		m.Payload, m.Header = bytes.Clone(m.Payload), maps.Clone(m.Header)
		st, err := s.call(ctx, &m, Gathering)
		if err == nil {
			defer st.Close()
			defer st.Cancel() // of whoever has not finished
		}
		for err == nil {
			var next rpc.Response
			var more bool
			if more, err = st.Next(ctx, &next); !more {
				break
			}
			response := s.response(&next, m.ContentType, m.MessageID)
			if response.Err != nil {
				failed = response.Err
			}
			if !yield(response, s.failure("gather", m.ContentType, response.Err)) {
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
// The channel closes after Config.Timeout of silence, since a responder that uses
// Consume may answer any number of times. If all responders use Handle, it closes
// as soon as they have finished. A responder's failure or loss arrives as a
// Message with Err set.
//
// A response may itself be sent with Request, to carry on a conversation.
func (s *Service) Request(m Message, h Handler) (err error) {
	if h == nil {
		return s.failure("request", m.ContentType, errNilHandler)
	}
	var st *rpc.Stream
	if s.observer != nil {
		_, end := s.beginSending(context.Background(), Requesting, &m)
		defer func() { end(sendOutcome(err, st != nil)) }()
	}
	l, req, err := s.request(context.Background(), &m, Requesting)
	if err != nil {
		return s.failure("request", m.ContentType, err)
	}
	st, batch, err := s.rpc.Request(l, &req)
	if err == nil && batch != nil {
		if err = m.outcome(batch.Wait(l)); err != nil {
			st.Close()
		}
	}
	if err != nil {
		return s.failure("request", m.ContentType, err)
	}
	contentType, id := m.ContentType, m.MessageID
	rpc.Read(st, func(r rpc.Response) Message { return s.response(&r, contentType, id) }, func(responses <-chan Message) {
		if err := s.read(h, responses); err != nil {
			s.log.Error("colony: a response handler failed", "content_type", contentType, "error", err)
		}
	})
	return nil
}

func (s *Service) call(ctx context.Context, m *Message, op Operation) (*rpc.Stream, error) {
	l, req, err := s.request(ctx, m, op)
	if err != nil {
		return nil, err
	}
	return s.rpc.Call(ctx, l, &req)
}

// request checks m and gives it its ID. It returns m as a request, once the
// service can send one.
func (s *Service) request(ctx context.Context, m *Message, op Operation) (l wait.Limit, req rpc.Request, err error) {
	switch {
	case m.CacheKey != "" && op == Gathering:
		err = errors.New("CacheKey does not work with Gather, since the cache holds one response; use Call or Request")
	case m.CacheKey != "" && m.CacheTTL <= 0:
		err = fmt.Errorf("CacheKey needs a positive CacheTTL, not %v", m.CacheTTL)
	default:
		err = m.check()
	}
	if err != nil {
		return l, req, err
	}
	req.Now = time.Now()
	l, err = s.readyAt(ctx, req.Now)
	s.fill(&req.Envelope, m)
	req.To, req.Answers = m.address(), m.answers
	req.CacheKey, req.CacheTTL, m.MessageID = m.CacheKey, int64(m.CacheTTL), req.ID
	return l, req, err
}
