package testbed

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
)

// Authorization is one grant, in nsqd's terms. The patterns are unanchored
// regular expressions. Publishing needs a channel pattern that matches "".
type Authorization struct {
	Topic       string   `json:"topic"`
	Channels    []string `json:"channels"`
	Permissions []string `json:"permissions"` // "publish" and "subscribe"
}

// AllowAll grants publishing and subscribing on every topic and channel.
func AllowAll() []Authorization {
	return []Authorization{{Topic: ".*", Channels: []string{".*"}, Permissions: []string{"publish", "subscribe"}}}
}

// AuthServer answers nsqd's questions about its clients' secrets.
type AuthServer struct {
	// Addr is its host:port.
	Addr string

	// TTL is for how many seconds nsqd may keep an answer. It starts at an hour.
	TTL atomic.Int64
	// Down makes the server fail every question.
	Down atomic.Bool

	mu   sync.Mutex
	seen []string
}

// NewAuthServer serves the grants of each secret until the test ends, and
// refuses other secrets.
func NewAuthServer(t testing.TB, grants map[string][]Authorization) *AuthServer {
	a := &AuthServer{}
	a.TTL.Store(3600)
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		secret := r.FormValue("secret")
		a.mu.Lock()
		a.seen = append(a.seen, secret)
		a.mu.Unlock()
		if a.Down.Load() {
			http.Error(w, "down", http.StatusServiceUnavailable)
			return
		}
		granted, ok := grants[secret]
		if !ok {
			http.Error(w, "unknown secret", http.StatusForbidden)
			return
		}
		_ = json.NewEncoder(w).Encode(map[string]any{"ttl": a.TTL.Load(), "identity": "testbed", "authorizations": granted})
	}))
	// nsqd makes a new HTTP client for each question and never closes it.
	server.Config.SetKeepAlivesEnabled(false)
	server.Start()
	t.Cleanup(server.Close)
	a.Addr = server.Listener.Addr().String()
	return a
}

// Flag returns the flag that makes an nsqd use this server.
func (a *AuthServer) Flag() string { return "--auth-http-address=" + a.Addr }

// Secrets returns the secrets that nsqd has asked about, in order.
func (a *AuthServer) Secrets() []string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return slices.Clone(a.seen)
}
