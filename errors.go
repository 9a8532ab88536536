package colony

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/rpc"
)

// Errors that methods wrap. Test for them with errors.Is.
var (
	// ErrNoResponders means that no live instance would get the message. It was
	// not published, so nothing ran.
	ErrNoResponders = outbox.ErrNoResponders
	// ErrResponderLost means that a responder died, left or stopped handling the
	// content type. It may have done the work.
	ErrResponderLost = rpc.ErrResponderLost
	// ErrPaused means that an operator has paused the responder. If every responder
	// is paused, the request was not published.
	ErrPaused = rpc.ErrPaused
	// ErrTooLarge means that an event or a request exceeds nsqd's --max-msg-size,
	// that a response exceeds 64 MiB, or that a value cannot fit in the cache.
	ErrTooLarge = broker.ErrTooLarge
	// ErrClosed means that the service has been shut down.
	ErrClosed = broker.ErrClosed
)

var (
	errNoContentType = errors.New("the content type is empty")
	errNilHandler    = errors.New("the handler is nil")
)

// The codes that colony itself gives to an Error.
const (
	codePanic      = "panic"
	codeTooLarge   = "too_large"
	codeBadRequest = "bad_request"
)

// An Error is a responder's failure as its caller sees it; errors.As finds it.
// A handler that returns one chooses both fields. If it wraps one in further
// words, the Code stays and Text is the whole text. Any other error arrives as
// its text with an empty Code. colony's own codes are "panic", "too_large",
// "cycle" and, from [JSON] and [Service.HandleBatch], "bad_request".
type Error struct{ Code, Text string }

func (e *Error) Error() string {
	switch {
	case e == nil:
		return "a nil *colony.Error"
	case e.Code == "" || e.Text == "":
		return e.Code + e.Text
	}
	return e.Code + ": " + e.Text
}

// Is makes a response that was too large match [ErrTooLarge] at the caller.
func (e *Error) Is(target error) bool {
	return target == ErrTooLarge && e != nil && e.Code == codeTooLarge
}

// failureOf returns the form in which an error crosses the wire.
func failureOf(err error) *rpc.Failure {
	text := fmt.Sprint(err) // fmt survives an Error method that panics
	if e, ok := errors.AsType[*Error](err); ok && e != nil {
		if text == e.Error() {
			text = e.Text
		}
		return &rpc.Failure{Code: e.Code, Text: text}
	}
	if errors.Is(err, ErrTooLarge) {
		return &rpc.Failure{Code: codeTooLarge, Text: text}
	}
	return &rpc.Failure{Text: text}
}

// Permanent marks a handler's error as one that a retry cannot cure: the event
// becomes a dead letter at once. Permanent(nil) is nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return delivery.Permanent{Err: err}
}

// RetryAfter marks a handler's error so that the event runs again after d, in place
// of the next delay of [Retry]. It uses an attempt like any failure, and the event
// keeps its sender and MessageID. RetryAfter(nil, d) is nil. With a negative d, the
// error says so, and the usual delay applies. For a request, d has no effect.
func RetryAfter(err error, d time.Duration) error {
	switch {
	case err == nil:
		return nil
	case d < 0:
		return fmt.Errorf("colony: RetryAfter has a negative delay (%v): %w", d, err)
	}
	return delivery.RetryAfter{Err: err, Delay: d}
}

// recovered, when deferred, turns a panic in users' code into an error.
func (s *Service) recovered(err *error) {
	if v := recover(); v != nil {
		*err = s.panicked(v)
	}
}

// recoveredFrom is recovered for the handler of a message.
func (s *Service) recoveredFrom(m *Message, err *error) {
	if v := recover(); v != nil {
		*err = s.panicked(v, "content_type", m.ContentType, "message_id", m.MessageID)
	}
}

func (s *Service) panicked(v any, attrs ...any) error {
	s.log.Error("colony: a handler panicked", append(attrs, "panic", fmt.Sprint(v), "stack", string(debug.Stack()))...)
	return &Error{codePanic, fmt.Sprint(v)}
}

// failure gives an error the form in which methods return it. A timeout gains
// the reason why NSQ is out of reach, if it is.
func (s *Service) failure(verb, subject string, err error) error {
	if err == nil {
		return nil
	}
	if err == context.DeadlineExceeded && s.invalid == nil { //nolint:errorlint // a wrapped one has its reason already
		if cause := s.instance.Roster.Err(); cause != nil {
			err = fmt.Errorf("%w: %w", err, cause)
		}
	}
	return fmt.Errorf("colony: %s %.200q: %w", verb, subject, err)
}
