package gateway

import (
	"errors"
	"io"
	"maps"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/colonymq/colony"
)

// headerPrefix marks the HTTP headers that stand for entries of Message.Header.
const headerPrefix = "Colony-Header-"

// An operation is the first segment of a path.
type operation string

const (
	call   operation = "call"
	gather operation = "gather"
	emit   operation = "emit"
)

// A request is what an HTTP request asks of the colony.
type request struct {
	operation operation
	message   colony.Message
	timeout   time.Duration
}

// readPath takes the operation and the content type. It does not clean the path, as
// http.ServeMux would: "a//b" and ".." are content types like any other.
func (req *request) readPath(u *url.URL) *failure {
	first, contentType, _ := strings.Cut(strings.TrimPrefix(u.Path, "/"), "/")
	req.operation, req.message.ContentType = operation(first), contentType
	switch {
	case !slices.Contains([]operation{call, gather, emit}, req.operation),
		u.RawPath != "" && !strings.HasPrefix(u.RawPath, "/"+first+"/"): // a proxy in front would see another path
		return fail(http.StatusNotFound, "not_found", "the path must be /call/TYPE, /gather/TYPE or /emit/TYPE")
	case contentType == "":
		return badRequest("the content type is missing; the path must be /%s/TYPE", first)
	}
	return nil
}

// readQuery takes the parameters. The timeout that the request has so far is the longest
// that a client may ask for.
func (req *request) readQuery(query string) *failure {
	if query == "" {
		return nil
	}
	values, err := url.ParseQuery(query)
	if err != nil {
		return badRequest("the query cannot be read: %v", err)
	}
	m, longest := &req.message, req.timeout
	for _, name := range slices.Sorted(maps.Keys(values)) {
		var f *failure
		switch value := values.Get(name); name {
		case "to":
			m.ToName = value
		case "to_id":
			m.ToID = value
		case "timeout":
			req.timeout, f = duration(name, value)
		case "cache_key":
			m.CacheKey = value
		case "cache_ttl":
			m.CacheTTL, f = duration(name, value)
		default:
			f = badRequest("unknown parameter %.100q; there are to, to_id, timeout, cache_key and cache_ttl", name)
		}
		switch {
		case f != nil:
			return f
		case len(values[name]) > 1:
			return badRequest("%s is given more than once", name)
		case values.Get(name) == "": // an unset variable would otherwise address everyone
			return badRequest("%s is empty", name)
		}
	}
	switch {
	case req.timeout > longest:
		return badRequest("timeout is more than this gateway's limit of %v", longest)
	case m.ToID != "" && m.ToName == "":
		return badRequest("to_id needs to, since IDs are unique only within a service")
	case (m.CacheKey != "" || m.CacheTTL != 0) && req.operation != call:
		return badRequest("cache_key and cache_ttl work only with /call")
	case (m.CacheKey != "") != (m.CacheTTL != 0):
		return badRequest("cache_key and cache_ttl must be given together")
	}
	return nil
}

func duration(name, value string) (time.Duration, *failure) {
	d, err := time.ParseDuration(value)
	if err != nil || d <= 0 {
		return 0, badRequest("%s must be a positive duration with a unit, such as 500ms or 2s, not %.100q", name, value)
	}
	return d, nil
}

// readHeader takes the W3C trace context and the headers with the prefix. Their keys
// become lower case, because HTTP clients and proxies do not keep the case.
func (req *request) readHeader(header http.Header) *failure {
	m := &req.message
	for name, values := range header {
		key, prefixed := strings.CutPrefix(name, headerPrefix)
		if !prefixed && name != "Traceparent" && name != "Tracestate" && name != "Baggage" {
			continue
		}
		key = strings.ToLower(key)
		if _, repeated := m.Header[key]; repeated {
			return badRequest("the header %s is given both with and without %s", key, headerPrefix)
		} else if key == "" {
			return badRequest("a header has no name after %s", headerPrefix)
		}
		if m.Header == nil {
			m.Header = map[string]string{}
		}
		m.Header[key] = strings.Join(values, ",")
	}
	return nil
}

// readBody takes the payload. It reads to the end, since only then does net/http watch
// for the client to hang up.
func (req *request) readBody(w http.ResponseWriter, r *http.Request, limit int64) *failure {
	if coding := r.Header.Get("Content-Encoding"); coding != "" && !strings.EqualFold(coding, "identity") {
		return badRequest("the body is the payload as it is, so it cannot have Content-Encoding %.100q", coding)
	}
	var err error
	switch n := r.ContentLength; {
	case n > limit:
		err = &http.MaxBytesError{Limit: limit}
	case 0 <= n && n <= smallBody:
		req.message.Payload = make([]byte, n)
		_, err = io.ReadFull(r.Body, req.message.Payload)
	default: // A client gets memory only for what it has sent.
		req.message.Payload, err = io.ReadAll(http.MaxBytesReader(w, r.Body, limit))
	}
	switch {
	case err == nil:
		return nil
	case errors.As(err, new(*http.MaxBytesError)):
		return fail(http.StatusRequestEntityTooLarge, "too_large", "the body is over this gateway's limit of %d bytes", limit)
	case errors.Is(err, os.ErrDeadlineExceeded):
		return fail(http.StatusRequestTimeout, "slow_client", "the body did not arrive in time")
	}
	return badRequest("the body cannot be read: %v", err)
}
