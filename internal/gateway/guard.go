package gateway

import (
	"crypto/sha256"
	"crypto/subtle"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"github.com/colonymq/colony"
)

// deadLetters starts the content type of all dead letters. The service's name follows
// it in quotes.
var deadLetters, _, _ = strings.Cut(colony.DeadLetters("", ""), `"`)

// A guard decides who may use the gateway, and for which content types.
type guard struct {
	allow    []string
	token    []byte // its hash, so that a comparison does not reveal its length; nil for none
	loopback bool
	origins  http.CrossOriginProtection
}

func newGuard(c Config, listening net.Addr) *guard {
	g := &guard{allow: c.Allow, loopback: isLoopback(listening)}
	if c.Token != "" {
		hash := sha256.Sum256([]byte(c.Token))
		g.token = hash[:]
	}
	return g
}

func isLoopback(addr net.Addr) bool {
	tcp, ok := addr.(*net.TCPAddr)
	return ok && tcp.IP.IsLoopback()
}

// admit refuses web pages, and clients without the token.
func (g *guard) admit(r *http.Request) *failure {
	switch {
	// A page can point its own host name at loopback, and is then of the same origin.
	case g.loopback && !namesLoopback(r.Host):
		return fail(http.StatusForbidden, "foreign_host", "the Host header must be localhost or a loopback address, not %.100q", r.Host)
	case g.origins.Check(r) != nil:
		return fail(http.StatusForbidden, "cross_origin", "a web page may not use this gateway")
	case g.token != nil && !g.hasToken(r):
		return fail(http.StatusUnauthorized, "unauthorized", "the header Authorization: Bearer TOKEN is missing or wrong")
	}
	return nil
}

func namesLoopback(hostPort string) bool {
	host := (&url.URL{Host: hostPort}).Hostname()
	ip, err := netip.ParseAddr(host)
	return err == nil && ip.IsLoopback() || strings.EqualFold(host, "localhost")
}

func (g *guard) hasToken(r *http.Request) bool {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	hash := sha256.Sum256([]byte(strings.TrimLeft(token, " ")))
	return strings.EqualFold(scheme, "Bearer") && subtle.ConstantTimeCompare(hash[:], g.token) == 1
}

func (g *guard) allows(contentType string) bool {
	return slices.ContainsFunc(g.allow, func(entry string) bool {
		if prefix, ok := strings.CutSuffix(entry, "*"); ok {
			return strings.HasPrefix(contentType, prefix) && !strings.HasPrefix(contentType, deadLetters)
		}
		return entry == contentType
	})
}
