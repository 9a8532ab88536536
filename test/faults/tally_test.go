package faults

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

// A tally counts the successful runs of messages whose payloads start with a
// number. Unlike a journal it keeps no message, so it suits many or large ones.
type tally struct {
	t *testing.T

	mu   sync.Mutex
	runs map[int]int
}

func newTally(t *testing.T) *tally { return &tally{t: t, runs: map[int]int{}} }

// tally returns the tally of a new handler. A nil f succeeds.
func (s *instance) tally(contentType string, f colony.Func, opts ...colony.Option) *tally {
	s.t.Helper()
	c := newTally(s.t)
	require.NoError(s.t, s.Handle(contentType, c.count(f), opts...))
	return c
}

func (c *tally) count(f colony.Func) colony.Func {
	return func(ctx context.Context, m colony.Message) (reply []byte, err error) {
		if f != nil {
			reply, err = f(ctx, m)
		}
		if err == nil {
			c.add(m)
		}
		return reply, err
	}
}

func (c *tally) add(m colony.Message) {
	digits, _, _ := bytes.Cut(m.Payload, []byte(" "))
	number, err := strconv.Atoi(string(digits))
	assert.NoError(c.t, err)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.runs[number]++
}

// below returns how many of the numbers below n have not run, and how many have
// run more than once.
func (c *tally) below(n int) (missing, repeated int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	missing = n
	for number, runs := range c.runs {
		if number < n {
			missing--
			repeated += min(runs-1, 1)
		}
	}
	return missing, repeated
}

// await waits until each number below n has run.
func (c *tally) await(n int) {
	c.t.Helper()
	eventually(c.t, func(t *assert.CollectT) {
		missing, _ := c.below(n)
		assert.Zero(t, missing, "of %d messages have not run", n)
	})
}

// assertOnce checks that each number below n has run exactly once.
func (c *tally) assertOnce(n int) {
	c.t.Helper()
	missing, repeated := c.below(n)
	assert.Zero(c.t, missing, "of %d messages have not run", n)
	assert.Zero(c.t, repeated, "of %d messages ran more than once", n)
}

// awaitOnce is await and then assertOnce. In between it stops the instances, the
// senders first, so that no repeat can still be on its way.
func (c *tally) awaitOnce(n int, instances ...*instance) {
	c.t.Helper()
	c.await(n)
	for _, s := range instances {
		s.stop()
	}
	c.assertOnce(n)
}

// padded returns an event for a tally, with a payload of the given size.
func padded(contentType string, number, size int) colony.Message {
	payload := make([]byte, size)
	copy(payload, fmt.Sprint(number, " "))
	return colony.Message{ContentType: contentType, Payload: payload}
}

// taking returns a handler that succeeds after d, whatever becomes of its context.
func taking(d time.Duration) colony.Func {
	return func(_ context.Context, m colony.Message) ([]byte, error) {
		time.Sleep(d)
		return m.Payload, nil
	}
}

// counters is an observer that adds up the counts.
type counters struct {
	mu     sync.Mutex
	counts map[colony.Counter]int
}

func counted(by *counters) setting { return func(c *colony.Config) { c.Observer = by } }

func (*counters) Begin(ctx context.Context, a colony.Activity) (context.Context, map[string]string, func(error)) {
	return ctx, a.Message.Header, func(error) {}
}

func (c *counters) Count(_ string, counter colony.Counter, _ string, n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.counts == nil {
		c.counts = map[colony.Counter]int{}
	}
	c.counts[counter] += n
}

func (c *counters) of(counter colony.Counter) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.counts[counter]
}
