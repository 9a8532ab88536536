package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/colonymq/colony/internal/gateway"
)

const (
	// gatewayName is the service name under which handlers see a gateway.
	gatewayName   = "colony-gateway"
	tokenVariable = "COLONY_GATEWAY_TOKEN"
)

type gatewayCmd struct {
	Allow         []nonEmpty    `sep:"none" placeholder:"TYPE" help:"A content type to serve; repeat for more. A trailing * matches a prefix, but never dead letters."`
	Listen        nonEmpty      `default:"127.0.0.1:8080" help:"The address to listen on. Port 0 means any free port."`
	MaxBody       int64         `default:"${max_body}" help:"The largest request body, in bytes."`
	MaxRequests   int           `default:"${max_requests}" help:"How many requests may be in progress at once."`
	ClientTimeout time.Duration `default:"${client_timeout}" help:"How long a client has to send its request, and to take each response."`
}

// gatewayDefaults are the values of the variables in gatewayCmd's tags.
var gatewayDefaults = kong.Vars{
	"max_body":       strconv.Itoa(gateway.DefaultMaxBody),
	"max_requests":   strconv.Itoa(gateway.DefaultMaxRequests),
	"client_timeout": gateway.DefaultClientTimeout.String(),
}

// A drainError is reported although a signal has come, since that is how a gateway ends.
type drainError struct{ error }

func (*gatewayCmd) Help() string {
	return `It serves POST /call/TYPE, /gather/TYPE and /emit/TYPE, with the payload as the body. The query parameters are to, to_id, timeout, cache_key and cache_ttl. A request may take up to --timeout. On Ctrl-C or SIGTERM it answers the requests in progress, and then exits.

If ` + tokenVariable + ` is set, every request needs it as a bearer token. An address that is not loopback requires that.

Examples:

	colony gateway --allow greet --allow 'order.*'
	curl -d Ada http://127.0.0.1:8080/call/greet`
}

func (g *gatewayCmd) Validate() error {
	if g.MaxBody <= 0 || g.MaxRequests <= 0 || g.ClientTimeout <= 0 {
		return errors.New("--max-body, --max-requests and --client-timeout must be positive")
	}
	return nil
}

// config checks the settings, before anything listens or connects.
func (g *gatewayCmd) config(con *console, conn *connection) (c gateway.Config, addr *net.TCPAddr, err error) {
	token, hasToken := os.LookupEnv(tokenVariable)
	if hasToken && (token == "" || strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' })) {
		return c, nil, errors.New(tokenVariable + " must be printable ASCII without spaces, and not empty")
	}
	c = gateway.Config{
		Token: token, Timeout: conn.Timeout, ClientTimeout: g.ClientTimeout, MaxBody: g.MaxBody, MaxRequests: g.MaxRequests,
		Logger: slog.New(slog.NewTextHandler(con, nil)),
	}
	for _, contentType := range g.Allow {
		c.Allow = append(c.Allow, string(contentType))
	}
	if addr, err = net.ResolveTCPAddr("tcp", string(g.Listen)); err != nil {
		return c, nil, fmt.Errorf("--listen needs HOST:PORT: %w", err)
	}
	switch err = c.Check(addr); {
	case errors.Is(err, gateway.ErrNothingAllowed):
		err = fmt.Errorf("%w; name each that the gateway is to serve with --allow", err)
	case errors.Is(err, gateway.ErrNeedsToken):
		err = fmt.Errorf("--listen %s: %w; set %s", g.Listen, err, tokenVariable)
	}
	return c, addr, err
}

func (g *gatewayCmd) Run(ctx context.Context, con *console, conn *connection) error {
	config, addr, err := g.config(con, conn)
	if err != nil {
		return exitError{err, exitUsage}
	}
	s, leave, err := conn.service(ctx, gatewayName)
	if err != nil {
		return err
	}
	defer leave()
	l, err := net.ListenTCP("tcp", addr)
	if err != nil {
		return fmt.Errorf("%w; --listen chooses another address", err)
	}
	defer l.Close()

	if url := "http://" + l.Addr().String(); con.json {
		con.encode(map[string]string{"url": url})
	} else {
		con.printf("%s\n", url)
	}
	if err := con.flush(); err != nil {
		return err
	}
	con.notef("Serving %s. Ctrl-C stops the gateway.", quoted(config.Allow))
	defer context.AfterFunc(ctx, func() { con.notef("Answering the requests in progress.") })()

	err = gateway.Serve(ctx, l, s, config)
	// Shutdown gets its full time, because it repairs the multicast events that were answered with 202.
	if err = errors.Join(err, s.Shutdown(context.WithoutCancel(ctx))); err != nil {
		return drainError{err}
	}
	con.notef("Stopped.")
	return nil
}
