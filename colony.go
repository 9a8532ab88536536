// Package colony connects Go services over NSQ.
//
// A [Service] is one running instance of a named service. Instances with the
// same name are replicas: they share the work and a [Cache]. Messages are
// routed by content type, which is any text.
//
// The receiver chooses how replicas get a content type: one of them (unicast,
// the default) or all (multicast, with [Broadcast]). The sender chooses what it
// waits for: nothing ([Service.Publish]), the first response ([Service.Call])
// or every response ([Service.Gather]). Setting [Message.ToName] and
// [Message.ToID] narrows a message to one service or one instance.
//
// [Service.Handle] gives each message to a function. [Service.Consume],
// [Service.Emit] and [Service.Request] do the same work with channels and
// without contexts. The two styles mix freely.
//
// Events are delivered at least once, retried when a handler fails, and kept as
// dead letters when it keeps failing. Each method states its own guarantee.
package colony

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/colonymq/colony/internal/standby"
)

// Config describes a service instance and how it reaches NSQ. Only Name is
// required.
type Config struct {
	// Name names the service. Instances with the same name are its replicas.
	Name string
	// ID names this instance, for direct messages. An empty ID is generated.
	ID string

	// Lookupd lists the HTTP addresses of nsqlookupd. If NSQD is empty too, the
	// default is 127.0.0.1:4161. Here and in NSQD, the scheme and the port are
	// optional, and one string may hold several, with commas or spaces between.
	// With https:// the default port is 443. If a name has several addresses in
	// DNS, all of them are used, and Dial is given each.
	Lookupd []string
	// NSQD lists the HTTP addresses of nsqd, for clusters without nsqlookupd.
	// Give every instance the same list, with one address for each nsqd. An
	// instance also uses the nsqd that others have used together with its own, if
	// it can reach them. Open refuses a load balancer, and mapped ports that do not
	// lead to one nsqd.
	NSQD []string
	// Namespace keeps colonies that share a cluster apart.
	Namespace string

	// Timeout limits whatever has no deadline of its own. The default is 30 s.
	Timeout time.Duration
	// Copies is the number of nsqd to which this instance writes each unicast event,
	// retry and dead letter. The default is 2, so that they survive the loss of one,
	// wherever the cluster has two or more. 1 trades that for speed.
	Copies int
	// CacheBytes bounds this replica's copy of the cache. The default is 64 MiB.
	CacheBytes int64

	// TLS, if not nil, protects every TCP connection to nsqd. A node that does
	// not offer TLS is refused before any secret or payload is sent.
	TLS *tls.Config
	// AuthSecret is sent to an nsqd that requires auth.
	AuthSecret string
	// Dial opens every connection, TCP and HTTP. The default is a net.Dialer's.
	Dial func(ctx context.Context, network, addr string) (net.Conn, error)

	// Logger hears of outages, recoveries and failed handlers. The default is
	// slog.Default().
	Logger *slog.Logger
	// Observer, if not nil, watches the service, for traces and metrics. Package
	// colonyotel has one for OpenTelemetry.
	Observer Observer
}

// Open starts a service instance, and returns once it is connected and knows
// the other instances. While NSQ is not up it keeps trying, until ctx ends or,
// if that has no deadline, for Config.Timeout; ctx has no effect after that.
//
// Call [Service.Shutdown] when the instance is to stop.
func Open(ctx context.Context, c Config) (*Service, error) {
	s := start(c, standby.WaitsOf(ctx))
	if s.invalid != nil {
		return nil, fmt.Errorf("colony: open: %w", s.invalid)
	}
	l := s.timeout.Limit(ctx, time.Now())
	if err := s.instance.Roster.Join(l); err != nil {
		over, cancel := context.WithCancel(ctx)
		cancel()
		_ = s.Shutdown(over) // there is nothing to drain
		return nil, fmt.Errorf("colony: open %q: %w", c.Name, err)
	}
	s.store.CatchUp(l)
	return s, nil
}

// NewService starts a service instance that connects in the background, through
// the nsqlookupd at the given HTTP address. Until it is connected, its methods
// wait for up to 30 s and then return the reason. If an argument is invalid,
// they return that.
//
// [Open] offers more settings.
func NewService(name, id, nsqLookupd string) *Service {
	return start(Config{Name: name, ID: id, Lookupd: []string{nsqLookupd}}, standby.WaitsOf(context.Background()))
}
