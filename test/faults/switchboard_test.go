package faults

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/colonymq/colony"
)

// A switchboard breaks single connections of an instance, which it tells apart
// by what the instance writes to them.
type switchboard struct {
	mu       sync.Mutex
	conns    []*switchedConn
	barred   map[subscription]bool
	deafenAt []byte
}

// A subscription is a topic on the nsqd at a TCP address.
type subscription struct{ addr, topic string }

type switchedConn struct {
	net.Conn
	board        *switchboard
	subscription // guarded by board.mu; the topic is empty until the SUB
	deaf         atomic.Bool
}

func switched(b *switchboard) setting { return func(c *colony.Config) { c.Dial = b.dial } }

func (b *switchboard) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	raw, err := new(net.Dialer).DialContext(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	c := &switchedConn{Conn: raw, board: b, subscription: subscription{addr: addr}}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.conns = append(b.conns, c)
	return c, nil
}

// cut closes the connections of a subscription, and reports whether it had any.
func (b *switchboard) cut(s subscription) bool {
	return b.closeIf(func(c *switchedConn) bool { return c.subscription == s })
}

// bar is cut, and also fails every later attempt to subscribe.
func (b *switchboard) bar(s subscription) bool {
	b.mu.Lock()
	if b.barred == nil {
		b.barred = map[subscription]bool{}
	}
	b.barred[s] = true
	b.mu.Unlock()
	return b.cut(s)
}

// deafen makes the next connection that writes a text lose all that nsqd sends
// it from then on.
func (b *switchboard) deafen(text string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.deafenAt = []byte(text)
}

// cutDeaf closes the deafened connections, and reports whether there were any.
func (b *switchboard) cutDeaf() bool {
	return b.closeIf(func(c *switchedConn) bool { return c.deaf.Load() })
}

func (b *switchboard) closeIf(matches func(*switchedConn) bool) (found bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	var kept []*switchedConn
	for _, c := range b.conns {
		if matches(c) {
			_ = c.Close() // its owner may have closed it already
			found = true
		} else {
			kept = append(kept, c)
		}
	}
	b.conns = kept
	return found
}

func (c *switchedConn) Write(p []byte) (int, error) {
	if !c.admit(p) {
		_ = c.Close()
		return 0, syscall.ECONNRESET
	}
	return c.Conn.Write(p)
}

// admit notes what is about to be written, and reports whether it may be.
func (c *switchedConn) admit(p []byte) bool {
	b := c.board
	b.mu.Lock()
	defer b.mu.Unlock()
	if _, rest, ok := bytes.Cut(p, []byte("SUB ")); ok && c.topic == "" {
		topic, _, _ := bytes.Cut(rest, []byte(" "))
		c.topic = string(topic)
	}
	if b.deafenAt != nil && bytes.Contains(p, b.deafenAt) {
		b.deafenAt = nil
		c.deaf.Store(true)
	}
	return !b.barred[c.subscription]
}

func (c *switchedConn) Read(p []byte) (int, error) {
	for {
		n, err := c.Conn.Read(p)
		switch {
		case !c.deaf.Load():
			return n, err
		case err != nil:
			return 0, err
		}
	}
}
