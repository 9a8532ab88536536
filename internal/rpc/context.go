package rpc

import (
	"context"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/wire"
)

// A requestContext is the context of a request's handler: that of the
// subscription, with the caller's deadline, cancelled when the handler returns or
// the caller gives up. Most handlers never wait on it, so its channel and timer
// are made on demand.
type requestContext struct {
	deadline int64 // in Unix nanoseconds; 0 for none
	in       *incoming
	// shared says that other callers may be waiting for the response, so that the
	// request's own cannot cancel it.
	shared bool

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
	if plain && c.in.job.Context().Err() == nil && !c.isCancelled() && (c.deadline == 0 || time.Now().UnixNano() < c.deadline) {
		return nil
	}
	return c.realize().Err()
}

func (c *requestContext) isCancelled() bool {
	return !c.shared && c.in.endpoint.cancelled.has(c.in.id())
}

func (c *requestContext) Value(key any) any {
	c.mu.Lock()
	defer c.mu.Unlock()
	if key == (delivery.CallerKey{}) {
		if c.finished {
			return nil // the handler waits for nothing any more
		}
		return c.in.job.Caller(c.in.path)
	}
	if key == (incomingKey{}) {
		return c.in
	}
	if c.real != nil {
		return c.real.Value(key) // lets package context attach children without a goroutine
	}
	return c.in.job.Context().Value(key)
}

func (c *requestContext) realize() context.Context {
	c.mu.Lock()
	made := c.real == nil
	if made && c.deadline == 0 {
		c.real, c.cancel = context.WithCancel(c.in.job.Context())
	} else if made {
		c.real, c.cancel = context.WithDeadline(c.in.job.Context(), wire.Time(c.deadline))
	}
	ctx, finished := c.real, c.finished
	c.mu.Unlock()
	if !made || c.shared && !finished {
		return ctx
	}

	cancelled := &c.in.endpoint.cancelled
	cancelled.watch(c.in.id(), c)
	c.mu.Lock()
	finished = c.finished // or else finish will undo the watch
	c.mu.Unlock()
	if finished || c.isCancelled() {
		c.abort()
	}
	return ctx
}

// abort ends the context, which has been realized.
func (c *requestContext) abort() {
	c.cancel()
	c.in.endpoint.cancelled.watch(c.in.id(), nil)
}

func (c *requestContext) finish() {
	c.mu.Lock()
	c.finished = true
	realized := c.real != nil
	c.mu.Unlock()
	if realized {
		c.abort()
	}
}
