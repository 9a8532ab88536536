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
		var in In
		if err := unmarshal(m.Payload, &in); err != nil {
			return nil, Permanent(&Error{codeBadRequest, "decoding the JSON payload: " + err.Error()})
		}
		out, err := f(ctx, in)
		if err != nil || m.asked == nil {
			return nil, err
		}
		return json.Marshal(out)
	}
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
