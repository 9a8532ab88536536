package testbed

import (
	"bytes"
	"errors"
	"net"
	"os"
	"sync"
	"time"
)

// linkConn is a connection whose reads and writes wait while its link is frozen.
type linkConn struct {
	net.Conn
	link *Link
	addr string

	// Guarded by link.mu.
	err                         error // why it ended: closed or cut
	readDeadline, writeDeadline time.Time

	reading sync.Mutex
	held    []byte // arrived during a freeze, for a Read that gave up
}

func (c *linkConn) Read(p []byte) (int, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	if err := c.pass("read", &c.readDeadline); err != nil {
		return 0, err
	}
	if len(c.held) > 0 {
		n := copy(p, c.held)
		c.held = c.held[n:]
		return n, nil
	}
	n, err := c.Conn.Read(p)
	// The link may have frozen while that read was blocked. An EOF need not be
	// held, since the socket repeats it.
	if err := c.pass("read", &c.readDeadline); err != nil {
		c.held = bytes.Clone(p[:n])
		return 0, err
	}
	return n, err
}

func (c *linkConn) Write(p []byte) (int, error) {
	if err := c.pass("write", &c.writeDeadline); err != nil {
		return 0, err
	}
	n, err := c.Conn.Write(p)
	if err != nil {
		c.link.mu.Lock()
		defer c.link.mu.Unlock()
		if c.err != nil {
			err = c.opError("write", c.err)
		}
	}
	return n, err
}

// pass waits until the link is not frozen, the connection ends or the deadline comes.
func (c *linkConn) pass(op string, deadline *time.Time) error {
	for {
		c.link.mu.Lock()
		err, state, changed, until := c.err, c.link.state(c.addr), c.link.changed, *deadline
		c.link.mu.Unlock()
		if err != nil {
			return c.opError(op, err)
		}
		if state != linkFrozen {
			return nil
		}
		var expired <-chan time.Time
		if !until.IsZero() {
			expired = time.After(time.Until(until))
		}
		select {
		case <-changed:
		case <-expired:
			return c.opError(op, os.ErrDeadlineExceeded)
		}
	}
}

func (c *linkConn) Close() error {
	c.link.mu.Lock()
	defer c.link.mu.Unlock()
	if errors.Is(c.err, net.ErrClosed) {
		return c.opError("close", c.err)
	}
	c.err = net.ErrClosed
	// A frozen link keeps the socket open, so a deadline has to release the
	// calls that are blocked in it.
	_ = c.Conn.SetDeadline(time.Unix(1, 0))
	c.link.settle(c)
	c.link.wake()
	return nil
}

func (c *linkConn) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

func (c *linkConn) SetReadDeadline(t time.Time) error {
	return c.setDeadline(&c.readDeadline, c.Conn.SetReadDeadline, t)
}

func (c *linkConn) SetWriteDeadline(t time.Time) error {
	return c.setDeadline(&c.writeDeadline, c.Conn.SetWriteDeadline, t)
}

func (c *linkConn) setDeadline(deadline *time.Time, onSocket func(time.Time) error, t time.Time) error {
	c.link.mu.Lock()
	defer c.link.mu.Unlock()
	if c.err != nil {
		return c.opError("set", c.err)
	}
	*deadline = t
	if c.link.state(c.addr) == linkFrozen {
		c.link.wake()
	}
	return onSocket(t)
}

func (c *linkConn) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: c.RemoteAddr().Network(), Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}
