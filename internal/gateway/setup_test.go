package gateway_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonytest"
	"github.com/colonymq/colony/internal/gateway"
)

const patience = 30 * time.Second

// A site is a gateway, and the service shop behind it.
type site struct {
	t       *testing.T
	cluster *colonytest.Cluster
	shop    *colony.Service
	addr    string
	client  *http.Client
	stop    context.CancelFunc
}

func newSite(t *testing.T, c gateway.Config) *site {
	t.Parallel()
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	s := &site{t: t, cluster: colonytest.NewCluster(t), addr: l.Addr().String()}
	s.shop = s.cluster.Service("shop", func(c *colony.Config) { c.ID = "s/1" })
	s.client = &http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}
	if c.Allow == nil {
		c.Allow = []string{"*"}
	}
	front, ended := s.cluster.Service("gateway", func(config *colony.Config) { config.Timeout = c.Timeout }), make(chan error, 1)
	ctx, stop := context.WithCancel(t.Context())
	s.stop = stop
	go func() { ended <- gateway.Serve(ctx, l, front, c) }()
	t.Cleanup(func() { assert.NoError(t, <-ended) })
	return s
}

func (s *site) handle(contentType string, f colony.Func) {
	require.NoError(s.t, s.shop.Handle(contentType, f))
}

func echo(_ context.Context, m colony.Message) ([]byte, error) { return m.Payload, nil }

// request returns a POST request. The header's keys and values take turns.
func (s *site) request(path, body string, header ...string) *http.Request {
	req, err := http.NewRequestWithContext(s.t.Context(), http.MethodPost, "http://"+s.addr+path, strings.NewReader(body))
	require.NoError(s.t, err)
	for i := 0; i < len(header); i += 2 {
		req.Header.Add(header[i], header[i+1])
	}
	return req
}

// A reply is a whole HTTP response.
type reply struct {
	status int
	header http.Header
	body   string
}

func (s *site) do(req *http.Request) reply {
	resp, err := s.client.Do(req)
	require.NoError(s.t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(s.t, err)
	assert.Equal(s.t, "nosniff", resp.Header.Get("X-Content-Type-Options"))
	return reply{resp.StatusCode, resp.Header, string(body)}
}

func (s *site) post(path, body string, header ...string) reply {
	return s.do(s.request(path, body, header...))
}

// outcome returns the status and, for an error, its code.
func (r reply) outcome() string {
	var failure struct{ Code, Text string }
	if r.status < 300 {
		return fmt.Sprint(r.status)
	}
	if r.header.Get("Content-Type") != "application/json" || json.Unmarshal([]byte(r.body), &failure) != nil || failure.Text == "" {
		return "not an error in JSON: " + r.body
	}
	return fmt.Sprint(r.status, " ", failure.Code)
}

// dial sends the start of a request, exactly as given.
func (s *site) dial(text string) net.Conn {
	conn, err := net.Dial("tcp", s.addr)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { conn.Close() })
	require.NoError(s.t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = io.WriteString(conn, text)
	require.NoError(s.t, err)
	return conn
}

func head(path string, length int) string {
	return fmt.Sprintf("POST %s HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: %d\r\n\r\n", path, length)
}

func readAll(t *testing.T, r io.Reader) string {
	text, err := io.ReadAll(r)
	require.NoError(t, err)
	return string(text)
}

func receive[T any](t *testing.T, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(patience):
		t.Fatal("nothing came")
	}
	return v
}
