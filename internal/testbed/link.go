package testbed

import (
	"context"
	"net"
	"sync"
	"syscall"
	"testing"
)

type linkState int

const (
	linkUp linkState = iota
	linkFrozen
	linkCut
)

// Link is the network as one client sees it. Give [Link.Dial] to the client, and
// break its connections while everyone else's keep working. Addresses are
// compared as text with those that the client dials. It is safe for concurrent use.
type Link struct {
	mu      sync.Mutex
	all     linkState            // of the addresses that are not in states
	states  map[string]linkState // by address
	conns   map[*linkConn]struct{}
	changed chan struct{} // closed and replaced to wake whatever is stalled
}

// NewLink returns a working link, which is cut when the test ends.
func NewLink(t testing.TB) *Link {
	l := &Link{states: map[string]linkState{}, conns: map[*linkConn]struct{}{}, changed: make(chan struct{})}
	t.Cleanup(func() { l.Cut() })
	return l
}

// Cut closes the open connections to addrs and refuses new ones. No addrs means all.
func (l *Link) Cut(addrs ...string) { l.set(linkCut, addrs) }

// Freeze stalls reads, writes and dials to addrs, and loses no data. Deadlines,
// contexts and Close still work, but the other side learns of a Close only once
// the link is healed or cut. No addrs means all.
func (l *Link) Freeze(addrs ...string) { l.set(linkFrozen, addrs) }

// Heal undoes every Cut and Freeze. Connections that were cut stay closed.
func (l *Link) Heal() { l.set(linkUp, nil) }

// Dial connects through the link.
func (l *Link) Dial(ctx context.Context, network, addr string) (net.Conn, error) {
	if err := l.awaitUp(ctx, addr); err != nil {
		return nil, &net.OpError{Op: "dial " + addr, Net: network, Err: err}
	}
	raw, err := new(net.Dialer).DialContext(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	c := &linkConn{Conn: raw, link: l, addr: addr}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.conns[c] = struct{}{}
	l.settle(c) // the link may have been cut during the dial
	return c, nil
}

func (l *Link) awaitUp(ctx context.Context, addr string) error {
	for {
		l.mu.Lock()
		state, changed := l.state(addr), l.changed
		l.mu.Unlock()
		switch state {
		case linkUp:
			return nil
		case linkCut:
			return syscall.ECONNREFUSED
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (l *Link) set(state linkState, addrs []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(addrs) == 0 {
		l.all = state
		clear(l.states)
	}
	for _, addr := range addrs {
		l.states[addr] = state
	}
	for c := range l.conns {
		l.settle(c)
	}
	l.wake()
}

// The methods below need l.mu.

func (l *Link) state(addr string) linkState {
	if state, ok := l.states[addr]; ok {
		return state
	}
	return l.all
}

// settle closes c's socket if the link is cut, or if a Close can now pass.
func (l *Link) settle(c *linkConn) {
	state := l.state(c.addr)
	if state == linkCut && c.err == nil {
		c.err = syscall.ECONNRESET
	}
	if c.err != nil && state != linkFrozen {
		_ = c.Conn.Close()
		delete(l.conns, c)
	}
}

func (l *Link) wake() {
	close(l.changed)
	l.changed = make(chan struct{})
}
