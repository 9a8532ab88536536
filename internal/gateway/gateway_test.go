package gateway_test

import (
	"bufio"
	"context"
	"errors"
	"net"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/gateway"
)

func TestCallAnswersWithTheBytesAndTheResponder(t *testing.T) {
	s := newSite(t, gateway.Config{})
	s.handle("echo", echo)
	const page = "<html><script>\xff\x00"
	r := s.post("/call/echo", page)
	assert.Equal(t, page, r.body)
	assert.Equal(t, "application/octet-stream", r.header.Get("Content-Type"))
	assert.Equal(t, "shop/s%2F1", r.header.Get("Colony-Responder"))
	assert.Equal(t, "200", s.post("/call/echo?to=shop&to_id=s/1", "").outcome())

	assert.Equal(t, "false", s.post("/call/echo?cache_key=k&cache_ttl=1h", "first").header.Get("Colony-Cache-Hit"))
	r = s.post("/call/echo?cache_key=k&cache_ttl=1h", "second")
	assert.Equal(t, "first", r.body)
	assert.Equal(t, "true", r.header.Get("Colony-Cache-Hit"))

	const odd = "a//../é ?+%/"
	s.handle(odd, echo)
	assert.Equal(t, "200", s.post("/call/"+url.PathEscape(odd), "").outcome())
	assert.Equal(t, "200", s.post("/call/a//../%C3%A9%20%3F+%25/", "").outcome())
}

func TestOnlyTraceContextAndPrefixedHeadersPass(t *testing.T) {
	s := newSite(t, gateway.Config{Token: "sesame"})
	got := make(chan colony.Message, 1)
	s.handle("order", func(ctx context.Context, m colony.Message) ([]byte, error) {
		got <- m
		response := s.shop.NewResponse(m, "text/html", nil)
		response.Header = map[string]string{"etag": "7", "Set-Cookie": "a", "split": "x\r\nInjected: y", "nul": "\x00", "bad key": "z"}
		return nil, s.shop.Publish(ctx, response)
	})
	header := []string{
		"Authorization", "Bearer sesame", "Cookie", "secret", "Traceparent", "00-1-2-01", "Tracestate", "a=1", "Tracestate", "b=2",
		"Baggage", "k=v", "colony-header-Tenant", "acme", "Colony-Reason", "forged",
	}
	want := map[string]string{"traceparent": "00-1-2-01", "tracestate": "a=1,b=2", "baggage": "k=v", "tenant": "acme"}

	r := s.post("/call/order", "", header...)
	assert.Equal(t, want, receive(t, got).Header)
	r.header.Del("Date")
	assert.Equal(t, http.Header{
		"Colony-Header-Etag": {"7"}, "Colony-Header-Set-Cookie": {"a"}, "Colony-Responder": {"shop/s%2F1"}, "Colony-Cache-Hit": {"false"},
		"Content-Type": {"application/octet-stream"}, "Content-Length": {"0"}, "X-Content-Type-Options": {"nosniff"},
	}, r.header)

	r = s.post("/emit/order", "seven", header...)
	event := receive(t, got)
	assert.Equal(t, "202", r.outcome())
	assert.JSONEq(t, `{"message_id": "`+event.MessageID+`"}`, r.body)
	assert.Equal(t, want, event.Header)
	assert.Equal(t, "seven", string(event.Payload))
}

func TestGatherSendsEachResponseAsItComes(t *testing.T) {
	s := newSite(t, gateway.Config{})
	next := make(chan struct{})
	s.handle("rows", func(ctx context.Context, m colony.Message) ([]byte, error) {
		assert.NoError(t, s.shop.Publish(ctx, s.shop.NewResponse(m, "row", []byte("one\n"))))
		select {
		case <-next:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		assert.NoError(t, s.shop.Publish(ctx, s.shop.NewResponse(m, "row", []byte("\xff"))))
		return nil, &colony.Error{Code: "gone", Text: "no more"}
	})
	const first = `{"from_name":"shop","from_id":"s/1","content_type":"row","payload":"one\n"}` + "\n"
	assert.Regexp(t, `^\Q`+first+`\E{"error":{"code":"timeout","text":".+"}}\n$`, s.post("/gather/rows?timeout=2s", "").body)

	resp, err := s.client.Do(s.request("/gather/rows", ""))
	require.NoError(t, err)
	defer resp.Body.Close()
	assert.Equal(t, "application/x-ndjson", resp.Header.Get("Content-Type"))
	lines := bufio.NewReader(resp.Body)
	line, err := lines.ReadString('\n')
	require.NoError(t, err)
	assert.Equal(t, first, line)
	close(next)
	assert.Equal(t, `{"from_name":"shop","from_id":"s/1","content_type":"row","payload_base64":"/w=="}
{"from_name":"shop","from_id":"s/1","content_type":"rows","error":{"code":"gone","text":"no more"}}
`, readAll(t, lines))
}

func TestErrorsHaveTheirStatusAndCode(t *testing.T) {
	s := newSite(t, gateway.Config{MaxBody: 2 << 20})
	s.handle("echo", echo)
	s.handle("hang", func(ctx context.Context, _ colony.Message) ([]byte, error) { <-ctx.Done(); return nil, ctx.Err() })
	s.handle("fail", func(context.Context, colony.Message) ([]byte, error) {
		return nil, &colony.Error{Code: "declined", Text: "no funds"}
	})
	s.handle("plain", func(context.Context, colony.Message) ([]byte, error) { return nil, errors.New("oops") })
	for want, paths := range map[string][]string{
		"400 bad_request": {
			"/call/", "/emit", "/call/echo?timeout=5", "/call/echo?timeout=-1s", "/call/echo?timeout=1h", "/call/echo?to=", "/call/echo?to=a&to=b",
			"/call/echo?to_id=1", "/call/echo?too=shop", "/call/echo?to=%zz", "/call/echo?cache_key=k", "/call/echo?cache_ttl=1m",
			"/gather/echo?cache_key=k&cache_ttl=1m", "/emit/echo?cache_key=k&cache_ttl=1m",
		},
		"404 not_found":     {"/", "/ask/echo", "/call%2Fecho"},
		"502 declined":      {"/call/fail"},
		"502 handler_error": {"/call/plain"},
		"503 no_responders": {"/call/nobody", "/gather/nobody", "/call/echo?to=other", "/emit/echo?to=shop&to_id=other"},
		"504 timeout":       {"/call/hang?timeout=50ms", "/gather/hang?timeout=50ms"},
	} {
		for _, path := range paths {
			assert.Equal(t, want, s.post(path, "").outcome(), path)
		}
	}
	assert.JSONEq(t, `{"code": "declined", "text": "no funds"}`, s.post("/call/fail", "").body)
	assert.Equal(t, "413 too_large", s.post("/emit/echo", strings.Repeat("x", 1<<20)).outcome(), "nsqd's limit")
	assert.Equal(t, "400 bad_request", s.post("/call/echo", "", "Content-Encoding", "gzip").outcome())
	assert.Equal(t, "400 bad_request", s.post("/call/echo", "", "Colony-Header-", "x").outcome())
	assert.Equal(t, "400 bad_request", s.post("/call/echo", "", "Baggage", "x", "Colony-Header-Baggage", "y").outcome())

	get := s.request("/call/echo", "")
	get.Method = http.MethodGet
	assert.Equal(t, "405 method_not_allowed", s.do(get).outcome())
}

func TestARequestWithoutATimeoutHasThatOfTheGateway(t *testing.T) {
	s := newSite(t, gateway.Config{Timeout: time.Second})
	s.handle("hang", func(ctx context.Context, _ colony.Message) ([]byte, error) {
		<-t.Context().Done()
		return nil, ctx.Err()
	})
	assert.Equal(t, "504 timeout", s.post("/call/hang", "").outcome())
	assert.Equal(t, "504 timeout", s.post("/gather/hang", "").outcome())
}

func TestEmitIsNotAcceptedWithoutNSQ(t *testing.T) {
	s := newSite(t, gateway.Config{})
	require.NoError(t, s.cluster.Close())
	assert.Equal(t, "504 timeout", s.post("/emit/order?timeout=100ms", "").outcome())
}

func TestOnlyAllowedTypesAreServed(t *testing.T) {
	named := colony.DeadLetters("shop", "named")
	s := newSite(t, gateway.Config{Allow: []string{"greet", "order.*", "a*b", "colony*", colony.DeadLetters("shop", "*"), named}})
	for contentType, allowed := range map[string]bool{
		"greet": true, "greeting": false, "Greet": false, "order.placed": true, "order": false, "x/../greet": false, "a*b": true, "axb": false,
		"colony:other": true, colony.DeadLetters("shop", "order"): false, named: true,
	} {
		want := map[bool]string{true: "503 no_responders", false: "403 not_allowed"}[allowed]
		assert.Equal(t, want, s.post("/call/"+url.PathEscape(contentType), "").outcome(), contentType)
	}
	assert.Equal(t, "403 not_allowed", s.post("/emit/greeting", "").outcome())
	assert.Equal(t, "403 not_allowed", s.post("/gather/greeting", "").outcome())
}

func TestUnsafeSettingsAreRefused(t *testing.T) {
	t.Parallel()
	loopback, everywhere := &net.TCPAddr{IP: net.IPv6loopback}, &net.TCPAddr{}
	assert.ErrorIs(t, gateway.Config{}.Check(loopback), gateway.ErrNothingAllowed)
	c := gateway.Config{Allow: []string{"greet"}}
	assert.NoError(t, c.Check(loopback))
	assert.ErrorIs(t, c.Check(everywhere), gateway.ErrNeedsToken)
	c.Token = "sesame"
	assert.NoError(t, c.Check(everywhere))
}

func TestATokenIsRequiredIfThereIsOne(t *testing.T) {
	s := newSite(t, gateway.Config{Token: "sesame"})
	s.handle("echo", echo)
	for _, wrong := range []string{"", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "sesame"} {
		r := s.post("/call/echo", "x", "Authorization", wrong)
		assert.Equal(t, "401 unauthorized", r.outcome(), wrong)
		assert.Equal(t, "Bearer", r.header.Get("WWW-Authenticate"))
	}
	assert.Equal(t, "200", s.post("/call/echo", "x", "Authorization", "bearer sesame").outcome())
}

func TestAWebPageCannotUseIt(t *testing.T) {
	s := newSite(t, gateway.Config{})
	s.handle("echo", echo)
	for _, header := range [][]string{{"Origin", "https://page.example"}, {"Origin", "null"}, {"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "same-site"}} {
		assert.Equal(t, "403 cross_origin", s.post("/call/echo", "", header...).outcome(), header)
	}
	for host, want := range map[string]string{
		"localhost:1": "200", "LOCALHOST": "200", "[::1]:1": "200",
		"page.example": "403 foreign_host", "localhost.page.example:1": "403 foreign_host", "127.0.0.1.page.example": "403 foreign_host",
	} {
		req := s.request("/call/echo", "", "Sec-Fetch-Site", "same-origin")
		req.Host = host
		assert.Equal(t, want, s.do(req).outcome(), host)
	}
}

func TestAClientThatHangsUpCancelsItsCall(t *testing.T) {
	s := newSite(t, gateway.Config{Timeout: time.Hour})
	started, ended := make(chan struct{}, 1), make(chan error, 1)
	s.handle("hang", func(ctx context.Context, _ colony.Message) ([]byte, error) {
		started <- struct{}{}
		<-ctx.Done()
		ended <- ctx.Err()
		return nil, nil
	})
	for _, path := range []string{"/call/hang", "/gather/hang"} {
		conn := s.dial(head(path, 1) + "x")
		receive(t, started)
		conn.Close()
		assert.ErrorIs(t, receive(t, ended), context.Canceled, path)
	}
}

func TestLargeRequestsAreRefused(t *testing.T) {
	s := newSite(t, gateway.Config{MaxBody: 10})
	s.handle("echo", echo)
	assert.Equal(t, "200", s.post("/call/echo", "0123456789").outcome())
	chunked := s.request("/call/echo", "0123456789x")
	chunked.ContentLength = -1
	assert.Equal(t, "413 too_large", s.do(chunked).outcome())
	assert.Contains(t, readAll(t, s.dial(head("/call/echo", 1<<30))), "HTTP/1.1 413 ", "before the body comes")
}

func TestOnlyTheClientsOwnDelaysCountAgainstIt(t *testing.T) {
	const limit = time.Second
	s := newSite(t, gateway.Config{ClientTimeout: limit, Timeout: time.Hour})
	s.handle("slow", func(context.Context, colony.Message) ([]byte, error) {
		time.Sleep(limit * 3 / 2)
		return []byte("worth the wait"), nil
	})
	ended := make(chan error, 1)
	s.handle("flood", func(ctx context.Context, m colony.Message) (_ []byte, err error) {
		part := []byte(strings.Repeat("x", 256<<10))
		for i := 0; i < 1000 && err == nil; i++ {
			err = s.shop.Publish(ctx, s.shop.NewResponse(m, "part", part))
		}
		ended <- err
		return nil, nil
	})
	noHeader, noBody := s.dial("POST /call/slow HTTP/1.1\r\n"), s.dial(head("/call/slow", 2)+"x")
	call, gather := s.dial(head("/call/slow", 0)), s.dial(head("/gather/slow", 0))
	s.dial(head("/gather/flood", 0)) // and never reads

	assert.NotContains(t, readAll(t, noHeader), "200")
	assert.Contains(t, readAll(t, noBody), "slow_client")
	assert.Contains(t, readAll(t, call), "worth the wait")
	assert.Contains(t, readAll(t, gather), "worth the wait")
	assert.ErrorIs(t, receive(t, ended), context.Canceled)
}

func TestItLimitsAndDrainsTheRequestsInProgress(t *testing.T) {
	s := newSite(t, gateway.Config{MaxRequests: 1})
	started, finish := make(chan struct{}, 1), make(chan struct{})
	s.handle("hold", func(ctx context.Context, _ colony.Message) ([]byte, error) {
		started <- struct{}{}
		select {
		case <-finish:
			return []byte("finished"), nil
		case <-ctx.Done():
			return nil, errors.New("cancelled")
		}
	})
	held := s.dial(head("/call/hold", 0))
	receive(t, started)
	assert.Equal(t, "503 busy", s.post("/call/hold", "").outcome())

	s.stop()
	require.Eventually(t, func() bool {
		conn, err := net.Dial("tcp", s.addr)
		if err == nil {
			conn.Close()
		}
		return err != nil
	}, patience, 5*time.Millisecond)
	close(finish)
	assert.Contains(t, readAll(t, held), "finished")
}
