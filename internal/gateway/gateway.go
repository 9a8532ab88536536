// Package gateway lets HTTP clients call, gather and emit in a colony. It uses only
// net/http and colony's public API. docs/cli.md describes the protocol.
package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"github.com/colonymq/colony"
)

// The defaults of a Config.
const (
	defaultTimeout       = 30 * time.Second
	DefaultClientTimeout = 10 * time.Second
	DefaultMaxBody       = 1 << 20 // nsqd's default --max-msg-size
	DefaultMaxRequests   = 1024
)

const (
	maxHeaderBytes = 32 << 10
	smallBody      = 1 << 10
	idleTimeout    = 2 * time.Minute
)

// The errors of [Config.Check].
var (
	ErrNothingAllowed = errors.New("no content type is allowed")
	ErrNeedsToken     = errors.New("an address that is not loopback needs a bearer token")
)

// Config says whom a gateway serves, and within which limits. A limit of zero means
// its default.
type Config struct {
	// Allow lists the content types to serve. An entry that ends in * stands for all
	// that start with the rest of it, except dead letters.
	Allow []string
	// Token, if not empty, is the bearer token that every request must have.
	Token string

	// Timeout must be that of the service's Config, which limits each request's wait for
	// the colony. A client may ask for less.
	Timeout time.Duration
	// ClientTimeout is how long a client has to send its request, and to take each response.
	ClientTimeout time.Duration
	// MaxBody is the size of the largest request body, in bytes.
	MaxBody int64
	// MaxRequests is the number of requests that may be in progress at once.
	MaxRequests int

	// Logger hears of net/http's own errors. The default is slog.Default().
	Logger *slog.Logger
}

// Check returns an error if a gateway must not listen on addr with this Config.
func (c Config) Check(addr net.Addr) error {
	switch {
	case len(c.Allow) == 0:
		return ErrNothingAllowed
	case c.Token == "" && !isLoopback(addr):
		return ErrNeedsToken
	}
	return nil
}

// Serve answers HTTP requests on l through s, and closes l. When ctx ends it takes no
// more requests, and returns once those in progress are answered.
func Serve(ctx context.Context, l net.Listener, s *colony.Service, c Config) error {
	defer l.Close()
	if err := c.Check(l.Addr()); err != nil {
		return err
	}
	c.Timeout, c.ClientTimeout = cmp.Or(c.Timeout, defaultTimeout), cmp.Or(c.ClientTimeout, DefaultClientTimeout)
	c.MaxBody, c.MaxRequests = cmp.Or(c.MaxBody, DefaultMaxBody), cmp.Or(c.MaxRequests, DefaultMaxRequests)
	server := &http.Server{
		Handler:     &handler{Config: c, service: s, guard: newGuard(c, l.Addr())},
		ReadTimeout: c.ClientTimeout, WriteTimeout: c.ClientTimeout, IdleTimeout: idleTimeout, MaxHeaderBytes: maxHeaderBytes,
		ErrorLog: slog.NewLogLogger(cmp.Or(c.Logger, slog.Default()).Handler(), slog.LevelWarn),

		DisableGeneralOptionsHandler: true,
	}
	defer server.Close()
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(l) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
	}

	// The slowest request is still to be read, waited for and answered.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.Timeout+2*c.ClientTimeout)
	defer cancel()
	err := server.Shutdown(ctx)
	if served := <-failed; !errors.Is(served, http.ErrServerClosed) {
		return served
	}
	if err != nil {
		return fmt.Errorf("some requests were still in progress: %w", err)
	}
	return nil
}
