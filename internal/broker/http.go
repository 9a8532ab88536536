package broker

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

const (
	httpTimeout = 2 * time.Second
	maxHTTPBody = 64 << 20
)

var (
	errNotFound   = errors.New("not found")
	errBadRequest = errors.New("status 400")
)

// An api is the HTTP side of an nsqd or nsqlookupd.
type api struct {
	listed bool // nsqlookupd has given the address
	address
	client *http.Client
	hasTLS bool
	// moved is where an nsqd that requires TLS has sent us.
	moved atomic.Pointer[address]
}

// newHTTPClient returns a client that connects to the host in each URL or, if pinned
// is not empty, to that address in its place.
func (c *Cluster) newHTTPClient(pinned string) *http.Client {
	return &http.Client{
		Timeout:       httpTimeout,
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			TLSClientConfig:     c.config.TLS.Clone(),
			TLSHandshakeTimeout: httpTimeout,
			IdleConnTimeout:     15 * time.Second,
			DialContext: func(_ context.Context, network, addr string) (net.Conn, error) {
				// net/http lets a dial outlive its request; this one ends with the Cluster.
				ctx, cancel := context.WithTimeout(c.ctx, httpTimeout)
				defer cancel()
				return c.config.Dial(ctx, network, cmp.Or(pinned, addr))
			},
		},
	}
}

func (c *Cluster) newAPI(a address) *api {
	return &api{address: a, client: c.http, hasTLS: c.config.TLS != nil}
}

// get fetches a JSON document.
func get[T any](ctx context.Context, a *api, path string, query url.Values) (T, error) {
	v, _, err := getDated[T](ctx, a, path, query)
	return v, err
}

// getDated also returns the time on the server's clock.
func getDated[T any](ctx context.Context, a *api, path string, query url.Values) (v T, date time.Time, err error) {
	body, date, err := a.do(ctx, http.MethodGet, path, query, nil)
	if err != nil {
		return v, date, err
	}
	if err := json.Unmarshal(body, &v); err != nil {
		return v, date, finalError{fmt.Errorf("%s is not NSQ's: %w", path, err)}
	}
	return v, date, nil
}

// change creates or deletes a topic or, if one is named, its channel.
func (a *api) change(ctx context.Context, verb, topic, channel string) error {
	path, query := "/topic/"+verb, url.Values{"topic": {topic}}
	if channel != "" {
		path = "/channel/" + verb
		query.Set("channel", channel)
	}
	_, _, err := a.do(ctx, http.MethodPost, path, query, nil)
	if verb == "delete" && errors.Is(err, errNotFound) {
		return nil
	}
	return err
}

func (a *api) do(ctx context.Context, method, path string, query url.Values, payload []byte) (body []byte, date time.Time, err error) {
	target := a.address
	if moved := a.moved.Load(); moved != nil {
		target = *moved
	}
	u := url.URL{Scheme: "http", Host: target.String(), Path: path, RawQuery: query.Encode()}
	if target.secure {
		u.Scheme = "https"
	}
	req, err := http.NewRequestWithContext(ctx, method, u.String(), bytes.NewReader(payload))
	if err != nil {
		return nil, date, err
	}
	req.Header["Idempotency-Key"] = nil // lets net/http repeat a POST that met a stale connection
	// A load balancer shows itself only to new connections.
	req.Close = path == "/info" && !a.listed
	resp, err := a.client.Do(req)
	if err != nil {
		a.moved.Store(nil) // a restarted nsqd may have another HTTPS port
		return nil, date, explain(errors.Unwrap(err))
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(io.LimitReader(resp.Body, maxHTTPBody))
	if err != nil {
		return nil, date, err
	}

	var refusal struct {
		Port int `json:"https_port"`
	}
	switch {
	case resp.StatusCode == http.StatusOK:
		date, _ = http.ParseTime(resp.Header.Get("Date")) // net/http always sends it
		return body, date, nil
	case resp.StatusCode == http.StatusNotFound:
		return nil, date, finalError{fmt.Errorf("%s: %w", path, errNotFound)}
	case resp.StatusCode == http.StatusBadRequest:
		return nil, date, fmt.Errorf("%s: %w", path, errBadRequest)
	case target.secure || json.Unmarshal(body, &refusal) != nil || refusal.Port == 0:
		return nil, date, fmt.Errorf("%s: status %d", path, resp.StatusCode)
	case !a.hasTLS:
		return nil, date, finalError{errors.New("it requires TLS; set Config.TLS")}
	}
	a.moved.Store(&address{a.host, strconv.Itoa(refusal.Port), true})
	return a.do(ctx, method, path, query, payload)
}

// explain marks the transport errors that come from a wrong setting.
func explain(err error) error {
	switch {
	case strings.Contains(err.Error(), "E_BAD_PROTOCOL"):
		return finalError{fmt.Errorf("HTTP %w: it speaks NSQ's TCP protocol", errNotFound)}
	case errors.As(err, new(*tls.CertificateVerificationError)), strings.Contains(err.Error(), "remote error: tls"):
		return finalError{err}
	}
	return err
}

// wrongPort adds to an error what the address should have been, unless nothing
// answered there at all.
func wrongPort(err error, server, port string) error {
	var op *net.OpError
	if errors.Is(err, errNotFound) || errors.Is(err, io.EOF) || errors.As(err, &op) && op.Op == "read" && !op.Timeout() {
		return fmt.Errorf("%w; is this the HTTP port of %s (usually %s)? nsqd uses 4150 for TCP and 4151 for HTTP, nsqlookupd 4160 and 4161", err, server, port)
	}
	return err
}
