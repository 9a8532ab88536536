package embedded

import (
	"net"
	"reflect"
	"sync"
)

// track makes the listener in one of d's fields close its connections when it
// is closed, and returns it. It must run before d.Main.
//
// NSQ counts on the end of the process to close its sockets. Its Exit waits for
// ever, with the data directory locked, for a client that has not sent the
// protocol magic, and it goes on answering on open HTTP connections. NSQ accepts
// no listener from outside, and a proxy in front would slow every message, which
// leaves the unexported field. If the field is unset, or a later NSQ has renamed
// it, track returns nil and the server runs as it is.
func track(d daemon, field string) net.Listener {
	f := reflect.ValueOf(d).Elem().FieldByName(field)
	if !f.IsValid() || f.Type() != reflect.TypeFor[net.Listener]() || f.IsNil() {
		return nil
	}
	l := (*net.Listener)(f.Addr().UnsafePointer())
	*l = &trackedListener{Listener: *l, conns: map[net.Conn]struct{}{}}
	return *l
}

type trackedListener struct {
	net.Listener

	mu    sync.Mutex
	conns map[net.Conn]struct{} // nil once closed
}

func (l *trackedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conns == nil {
		_ = conn.Close()
		return nil, net.ErrClosed
	}
	l.conns[conn] = struct{}{}
	return &trackedConn{Conn: conn, listener: l}, nil
}

func (l *trackedListener) Close() error {
	err := l.Listener.Close()
	l.mu.Lock()
	conns := l.conns
	l.conns = nil
	l.mu.Unlock()
	for conn := range conns {
		_ = conn.Close()
	}
	return err
}

type trackedConn struct {
	net.Conn
	listener *trackedListener
}

func (c *trackedConn) Close() error {
	c.listener.mu.Lock()
	delete(c.listener.conns, c.Conn)
	c.listener.mu.Unlock()
	return c.Conn.Close()
}
