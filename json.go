package colony

import (
	"context"
	"encoding/json"
	"fmt"
)

// JSON returns a Func that decodes each payload into an In and encodes f's
// result. An empty payload is the zero In. One that does not decode is a
// [Permanent] error with the code "bad_request".
func JSON[In, Out any](f func(context.Context, In) (Out, error)) Func {
	if f == nil {
		return nil
	}
	return func(ctx context.Context, m Message) ([]byte, error) {
		c, err := decodeJSON[In](ctx, &m)
		if err != nil {
			return nil, err
		}
		out, err := f(c, c.in)
		if err != nil || m.asked == nil {
			return nil, err
		}
		return json.Marshal(out)
	}
}

// OnJSON is [JSON] for a function without a result, such as the handler of an
// event. A request gets an empty response.
func OnJSON[In any](f func(context.Context, In) error) Func {
	if f == nil {
		return nil
	}
	return func(ctx context.Context, m Message) ([]byte, error) {
		c, err := decodeJSON[In](ctx, &m)
		if err != nil {
			return nil, err
		}
		return nil, f(c, c.in)
	}
}

// MessageFrom returns the message that a [JSON] or [OnJSON] function is handling,
// given its context or one derived from that. Otherwise it reports false.
func MessageFrom(ctx context.Context) (Message, bool) {
	if m, ok := ctx.Value(messageKey{}).(*Message); ok {
		return *m, true
	}
	return Message{}, false
}

type messageKey struct{}

// A jsonContext carries a message. The decoded payload shares its allocation.
type jsonContext[In any] struct {
	context.Context
	m  Message
	in In
}

func (c *jsonContext[In]) Value(key any) any {
	if key == (messageKey{}) {
		return &c.m
	}
	return c.Context.Value(key)
}

func decodeJSON[In any](ctx context.Context, m *Message) (*jsonContext[In], error) {
	c := &jsonContext[In]{Context: ctx, m: *m}
	if err := unmarshal(m.Payload, &c.in); err != nil {
		return nil, Permanent(&Error{codeBadRequest, "decoding the JSON payload: " + err.Error()})
	}
	return c, nil
}

// PublishJSON is [Service.Publish] for one event, with v encoded as JSON.
func PublishJSON(ctx context.Context, s *Service, contentType string, v any) error {
	payload, err := json.Marshal(v)
	if err != nil {
		return s.failure("publish", contentType, fmt.Errorf("encoding the event: %w", err))
	}
	return s.Publish(ctx, s.NewMessage(contentType, payload))
}

// CallJSON is [Service.Call] with in encoded as JSON and the response decoded
// into an Out. An empty response is the zero Out.
func CallJSON[Out any](ctx context.Context, s *Service, contentType string, in any) (Out, error) {
	var out Out
	payload, err := json.Marshal(in)
	if err != nil {
		return out, s.failure("call", contentType, fmt.Errorf("encoding the request: %w", err))
	}
	response, err := s.Call(ctx, s.NewMessage(contentType, payload))
	if err != nil {
		return out, err
	}
	if err := unmarshal(response.Payload, &out); err != nil {
		return out, s.failure("call", contentType, fmt.Errorf("decoding the response: %w", err))
	}
	return out, nil
}

func unmarshal[T any](payload []byte, into *T) error {
	if len(payload) == 0 {
		return nil
	}
	return json.Unmarshal(payload, into)
}
