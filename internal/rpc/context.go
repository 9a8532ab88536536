package rpc

import (
	"context"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/wire"
)

// A requestContext is the context of a request's handler: that of the
// subscription, with the caller's deadline, cancelled when the handler returns.
// Most handlers never wait on it, so its channel and timer are made on demand.
type requestContext struct {
	parent   context.Context
	deadline int64 // in Unix nanoseconds; 0 for none

	mu       sync.Mutex
	real     context.Context
	cancel   context.CancelFunc
	finished bool
}

func (c *requestContext) Deadline() (time.Time, bool) { return wire.Time(c.deadline), c.deadline != 0 }
func (c *requestContext) Done() <-chan struct{}       { return c.realize().Done() }

func (c *requestContext) Err() error {
	c.mu.Lock()
	plain := c.real == nil && !c.finished
	c.mu.Unlock()
	if plain && c.parent.Err() == nil && (c.deadline == 0 || time.Now().UnixNano() < c.deadline) {
		return nil
	}
	return c.realize().Err()
}

func (c *requestContext) Value(key any) any {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.real != nil {
		return c.real.Value(key) // lets package context attach children without a goroutine
	}
	return c.parent.Value(key)
}

func (c *requestContext) realize() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.real != nil {
		return c.real
	}
	if c.deadline == 0 {
		c.real, c.cancel = context.WithCancel(c.parent)
	} else {
		c.real, c.cancel = context.WithDeadline(c.parent, wire.Time(c.deadline))
	}
	if c.finished {
		c.cancel()
	}
	return c.real
}

func (c *requestContext) finish() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.finished = true
	if c.cancel != nil {
		c.cancel()
	}
}
