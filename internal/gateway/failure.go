package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/colonymq/colony"
)

// A failure is an error as the client gets it.
type failure struct {
	status int
	Code   string `json:"code"`
	Text   string `json:"text"`
}

func fail(status int, code, format string, args ...any) *failure {
	return &failure{status, code, fmt.Sprintf(format, args...)}
}

func badRequest(format string, args ...any) *failure {
	return fail(http.StatusBadRequest, "bad_request", format, args...)
}

// failureOf translates the error of a call, gather or publish.
func failureOf(err error) *failure {
	text := strings.TrimPrefix(err.Error(), "colony: ")
	refusal, refused := errors.AsType[*colony.Error](err)
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return &failure{http.StatusGatewayTimeout, "timeout", strings.ReplaceAll(text, context.DeadlineExceeded.Error(), "timed out")}
	case refused:
		return &failure{http.StatusBadGateway, cmp.Or(refusal.Code, "handler_error"), refusal.Text}
	case errors.Is(err, colony.ErrResponderLost):
		return &failure{http.StatusBadGateway, "responder_lost", text}
	case errors.Is(err, colony.ErrPaused):
		return &failure{http.StatusServiceUnavailable, "paused", text}
	case errors.Is(err, colony.ErrNoResponders):
		return &failure{http.StatusServiceUnavailable, "no_responders", text}
	case errors.Is(err, colony.ErrTooLarge):
		return &failure{http.StatusRequestEntityTooLarge, "too_large", text}
	}
	return &failure{http.StatusServiceUnavailable, "unavailable", text}
}
