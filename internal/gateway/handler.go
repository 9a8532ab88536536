package gateway

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
	"unicode"

	"github.com/colonymq/colony"
)

// These header values are shared by all responses, which saves an allocation for each.
var (
	noSniff     = []string{"nosniff"}
	octetStream = []string{"application/octet-stream"}
	cacheHit    = map[bool][]string{true: {"true"}, false: {"false"}}
)

type handler struct {
	Config
	service *colony.Service
	guard   *guard

	inProgress atomic.Int64
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header()["X-Content-Type-Options"] = noSniff
	req := request{timeout: h.Timeout}
	if f := h.accept(r, &req); f != nil {
		h.turnAway(w, r, f)
		return
	}
	if h.inProgress.Add(1) > int64(h.MaxRequests) {
		h.inProgress.Add(-1)
		w.Header().Set("Retry-After", "1")
		h.turnAway(w, r, fail(http.StatusServiceUnavailable, "busy", "the gateway is at its limit of %d requests in progress", h.MaxRequests))
		return
	}
	defer h.inProgress.Add(-1)
	if f := req.readBody(w, r, h.MaxBody); f != nil {
		h.turnAway(w, r, f)
		return
	}

	ctx := r.Context()
	if req.timeout < h.Timeout { // The service's own limit costs no timer.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, req.timeout)
		defer cancel()
	}
	switch req.operation {
	case call:
		h.call(ctx, w, req.message)
	case gather:
		h.gather(ctx, w, req.message)
	case emit:
		h.emit(ctx, w, req.message)
	}
}

// accept checks and reads all of a request but its body.
func (h *handler) accept(r *http.Request, req *request) *failure {
	if f := cmp.Or(h.guard.admit(r), req.readPath(r.URL)); f != nil {
		return f
	}
	switch contentType := req.message.ContentType; {
	case r.Method != http.MethodPost:
		return fail(http.StatusMethodNotAllowed, "method_not_allowed", "the method must be POST")
	case !h.guard.allows(contentType):
		return fail(http.StatusForbidden, "not_allowed", "this gateway does not serve the content type %.200q", contentType)
	}
	return cmp.Or(req.readQuery(r.URL.RawQuery), req.readHeader(r.Header))
}

// turnAway answers a request whose body has not been read to its end.
func (h *handler) turnAway(w http.ResponseWriter, r *http.Request, f *failure) {
	if r.ContentLength != 0 {
		w.Header().Set("Connection", "close") // or net/http would wait for the body before it answers
	}
	switch f.status {
	case http.StatusUnauthorized:
		w.Header().Set("WWW-Authenticate", "Bearer")
	case http.StatusMethodNotAllowed:
		w.Header().Set("Allow", http.MethodPost)
	}
	h.writeJSON(w, f.status, f)
}

func (h *handler) call(ctx context.Context, w http.ResponseWriter, m colony.Message) {
	response, err := h.service.Call(ctx, m)
	header := w.Header()
	if response.FromName != "" {
		header["Colony-Responder"] = []string{url.PathEscape(response.FromName) + "/" + url.PathEscape(response.FromID)}
	}
	if err != nil {
		h.writeError(w, err)
		return
	}
	for key, value := range response.Header {
		// net/http leaves out an invalid name, but not an invalid value.
		if !strings.ContainsFunc(value, func(r rune) bool { return unicode.IsControl(r) && r != '\t' }) {
			header.Add(headerPrefix+key, value)
		}
	}
	header["Colony-Cache-Hit"], header["Content-Type"] = cacheHit[response.CacheHit], octetStream
	if len(response.Payload) > smallBody { // net/http counts a small one itself, and faster
		header.Set("Content-Length", strconv.Itoa(len(response.Payload)))
	}
	h.extendWriteDeadline(w)
	_, _ = w.Write(response.Payload) // if the client has gone, there is nobody to tell
}

// A line is one response or failure of a gather.
type line struct {
	FromName    string            `json:"from_name,omitempty"`
	FromID      string            `json:"from_id,omitempty"`
	ContentType string            `json:"content_type,omitempty"`
	Header      map[string]string `json:"header,omitempty"`
	Payload
	Error *failure `json:"error,omitempty"`
}

func (h *handler) gather(ctx context.Context, w http.ResponseWriter, m colony.Message) {
	w.Header().Set("Content-Type", "application/x-ndjson")
	defer h.extendWriteDeadline(w) // for the end of the stream
	lines, started := json.NewEncoder(w), false
	for response, err := range h.service.Gather(ctx, m) {
		l := line{FromName: response.FromName, FromID: response.FromID, ContentType: response.ContentType, Header: response.Header}
		switch {
		case err != nil && l.FromName == "" && !started:
			h.writeError(w, err)
			return
		case err != nil:
			l.Error = failureOf(err)
		default:
			l.Payload = PayloadOf(response.Payload)
		}
		started = true
		h.extendWriteDeadline(w)
		if lines.Encode(l) != nil || http.NewResponseController(w).Flush() != nil {
			return // The client is gone or too slow. Leaving the loop cancels the responders.
		}
	}
}

func (h *handler) emit(ctx context.Context, w http.ResponseWriter, m colony.Message) {
	m.MessageID = h.service.NewMessage(m.ContentType, nil).MessageID
	if err := h.service.Publish(ctx, m); err != nil {
		h.writeError(w, err)
		return
	}
	h.writeJSON(w, http.StatusAccepted, map[string]string{"message_id": m.MessageID})
}

func (h *handler) writeError(w http.ResponseWriter, err error) {
	f := failureOf(err)
	h.writeJSON(w, f.status, f)
}

func (h *handler) writeJSON(w http.ResponseWriter, status int, v any) {
	w.Header().Set("Content-Type", "application/json")
	h.extendWriteDeadline(w)
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(v) // if the client has gone, there is nobody to tell
}

// extendWriteDeadline gives the client its whole time for the next write, however long
// the colony has taken.
func (h *handler) extendWriteDeadline(w http.ResponseWriter) {
	_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(h.ClientTimeout)) // the write fails too
}
