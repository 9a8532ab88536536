package faults

import (
	"context"
	"crypto/tls"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

const secret = "open-sesame-4711"

func withTLS(config *tls.Config) setting { return func(c *colony.Config) { c.TLS = config } }
func withSecret(s string) setting        { return func(c *colony.Config) { c.AuthSecret = s } }

// tapped copies to a logbook all that the instance writes to its sockets.
func tapped(to *logbook) setting {
	return func(c *colony.Config) {
		c.Dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return tap{conn, to}, nil
		}
	}
}

type tap struct {
	net.Conn
	to *logbook
}

func (t tap) Write(p []byte) (int, error) {
	_, _ = t.to.Write(p) // never fails
	return t.Conn.Write(p)
}

func allowSecret(t *testing.T) *testbed.AuthServer {
	return testbed.NewAuthServer(t, map[string][]testbed.Authorization{secret: testbed.AllowAll()})
}

func TestEveryPatternWorksOverTLSWithAuth(t *testing.T) {
	each(t, map[string][]string{
		"offered":             nil,
		"required but HTTP":   {"--tls-required=tcp-https"},
		"client certificates": {"--tls-required=true", "--tls-client-auth-policy=require-verify"},
	}, func(t *testing.T, flags []string) {
		certs, wire := testbed.NewCerts(t), new(logbook)
		w := newWorld(t, 1, append(certs.Flags(flags...), allowSecret(t).Flag())...)
		p := w.patterns(withTLS(certs.ClientTLS()), withSecret(secret), tapped(wire))
		p.check()
		w.Node(0).Restart()
		p.check()

		assert.NotEmpty(t, wire.lines("IDENTIFY"), "the tap works")
		assert.Empty(t, wire.lines(secret))
		assert.Empty(t, wire.lines("round 1"))
		assert.Empty(t, p.client.log.lines(secret))
	})
}

func TestOpenSaysWhyItWasRefused(t *testing.T) {
	certs, strangers := testbed.NewCerts(t), testbed.NewCerts(t)
	anonymous, impostor := certs.ClientTLS(), certs.ClientTLS()
	anonymous.Certificates, impostor.Certificates = nil, strangers.ClientTLS().Certificates
	mutual := certs.Flags("--tls-required=tcp-https", "--tls-client-auth-policy=require-verify")

	type refusal struct {
		flags  []string
		tls    *tls.Config
		secret string
		want   string
	}
	each(t, map[string]refusal{
		"no TLS on the node":          {nil, certs.ClientTLS(), secret, "does not offer TLS"},
		"no TLS in the client":        {certs.Flags("--tls-required=true"), nil, secret, "Config.TLS"},
		"no TLS in the client on TCP": {certs.Flags("--tls-required=tcp-https"), nil, "", "TLS"},
		"an unknown authority":        {certs.Flags(), strangers.ClientTLS(), secret, "certificate"},
		"no client certificate":       {mutual, anonymous, secret, "certificate"},
		"a foreign certificate":       {mutual, impostor, secret, "certificate"},
		"no secret":                   {certs.Flags(), certs.ClientTLS(), "", "Config.AuthSecret"},
		"a wrong secret":              {certs.Flags(), certs.ClientTLS(), secret + "x", "E_AUTH_FAILED"},
	}, func(t *testing.T, c refusal) {
		flags, wire := c.flags, new(logbook)
		if c.secret != "" || c.tls != nil {
			flags = append([]string{allowSecret(t).Flag()}, flags...)
		}
		w := newWorld(t, 1, flags...)
		s, err := w.tryOpen(within(t, 2*slack), "app", withTLS(c.tls), withSecret(c.secret), tapped(wire))
		require.ErrorContains(t, err, c.want)
		assert.ErrorContains(t, err, w.Node(0).HTTP)
		assert.NotContains(t, err.Error(), secret)
		assert.Empty(t, s.log.lines(secret))
		assert.Empty(t, wire.lines(secret))
	})
}

func TestANodeWithoutTLSGetsNothing(t *testing.T) {
	t.Parallel()
	certs, wire := testbed.NewCerts(t), new(logbook)
	w := newWorld(t, 1, allowSecret(t).Flag())
	w.AddNode(certs.Flags()...)
	p := w.patterns(withTLS(certs.ClientTLS()), withSecret(secret), tapped(wire))
	p.checkEvents("classified")
	p.checkRequests(within(t, time.Minute), "classified")

	assert.Empty(t, wire.lines(secret))
	assert.Empty(t, wire.lines("classified"))
	for _, topic := range testbed.Stats(t, w.Node(0).HTTP) {
		assert.Zero(t, topic.Messages, topic.Name)
	}
	assert.Len(t, p.client.log.lines("does not offer TLS"), 1)
}
