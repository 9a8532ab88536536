package main

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/colonymq/colony/internal/gateway"
)

func init() {
	headline = append(headline, row{name: "gateway/256", title: "Call through the gateway, 256 connections", work: work{callers: 256},
		colony: gatewayCall, peer: httpEcho, against: "a bare net/http echo server", target: 0.5})
}

// gatewayCall has the clients, the gateway, nsqd and the responder each in a process of its own.
func gatewayCall(t *trial) result {
	t.needNSQ()
	t.spawn("colony responder")
	return t.posts(t.spawn("gateway").HTTP)
}

func httpEcho(t *trial) result { return t.posts(t.spawn("echo server").HTTP) }

func (t *trial) serveGateway() addresses {
	s := t.open(client)
	l, err := net.Listen("tcp", anyPort)
	t.check(err)
	ctx, stop := context.WithCancel(t.ctx)
	ended := make(chan error, 1)
	go func() { ended <- gateway.Serve(ctx, l, s, gateway.Config{Allow: []string{subject}}) }()
	t.cleanup(func() { stop(); t.note(<-ended) })
	return addresses{HTTP: l.Addr().String()}
}

func (t *trial) serveEcho() addresses {
	l, err := net.Listen("tcp", anyPort)
	t.check(err)
	go func() {
		t.note(http.Serve(l, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, err := io.ReadAll(r.Body)
			if err == nil {
				_, err = w.Write(body)
			}
			t.note(err)
		})))
	}()
	return addresses{HTTP: l.Addr().String()}
}

// posts gives each caller one connection. It does without http.Client, whose own cost would
// hide much of the difference between the servers.
func (t *trial) posts(addr string) result {
	head := fmt.Sprintf("POST /call/%s HTTP/1.1\r\nHost: %s\r\nContent-Length: %d\r\n\r\n", subject, addr, t.size)
	return t.calls(func(int) roundTrip {
		conn, err := net.Dial("tcp", addr)
		t.check(err)
		t.cleanup(func() { conn.Close() })
		t.check(conn.SetDeadline(time.Now().Add(2**duration + waitLimit)))
		request, responses := []byte(head), bufio.NewReader(conn)
		var body bytes.Buffer
		return func(_ int, p []byte) error {
			request = append(request[:len(head)], p...)
			if _, err := conn.Write(request); err != nil {
				return err
			}
			resp, err := http.ReadResponse(responses, nil)
			if err != nil {
				return err
			}
			defer resp.Body.Close()
			body.Reset()
			if _, err = body.ReadFrom(resp.Body); resp.StatusCode != http.StatusOK {
				return fmt.Errorf("%s: %s", resp.Status, &body)
			}
			return answered(body.Bytes(), p, err)
		}
	})
}
