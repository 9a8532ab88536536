package colony_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony"
)

// isCycle checks that an error, if there is one, names a cycle.
func isCycle(t *testing.T, err error, cycle string) bool {
	failure, ok := errors.AsType[*colony.Error](err)
	if !ok {
		assert.NoError(t, err)
		return false
	}
	assert.Equal(t, "cycle", failure.Code)
	assert.Regexp(t, cycle, failure.Text)
	return true
}

// barrier returns a function that waits until it has been called n times.
func barrier(n int) func(context.Context) {
	var arrived atomic.Int64
	all := make(chan struct{})
	return func(ctx context.Context) {
		if arrived.Add(1) == int64(n) {
			close(all)
		}
		select {
		case <-all:
		case <-ctx.Done():
		}
	}
}

func TestServicesThatFillEachOthersWorkersGoOn(t *testing.T) {
	t.Parallel()
	for _, shape := range []struct{ services, replicas, workers, callers int }{
		{2, 1, 64, 64}, {2, 1, 8, 100}, {3, 1, 1, 1}, {2, 2, 3, 16},
	} {
		t.Run(fmt.Sprintf("%+v", shape), func(t *testing.T) {
			c, full := newCluster(t), barrier(shape.services*shape.replicas*shape.workers)
			work := func(service int) string { return fmt.Sprint("work", service%shape.services) }
			for i := range shape.services * shape.replicas {
				s := c.Service(fmt.Sprint("s", i%shape.services))
				var running atomic.Int64
				handle(t, s, work(i), func(ctx context.Context, m colony.Message) ([]byte, error) {
					assert.LessOrEqual(t, running.Add(1), int64(shape.workers))
					defer running.Add(-1)
					if string(m.Payload) == "inner" {
						return nil, nil
					}
					full(ctx)
					_, err := s.Call(ctx, message(work(i+1), "inner"))
					return nil, err
				}, colony.Concurrency(shape.workers))
			}
			boss := c.Service("boss")

			var cycles atomic.Int64
			together(shape.services*shape.callers, func(i int) {
				// With less time, a slow machine would make the services shed calls.
				_, err := boss.Call(within(t, 3*patience), message(work(i), "outer"))
				if isCycle(t, err, `s\d/work\d → s\d/work\d → s\d/work\d`) {
					cycles.Add(1)
				}
			})

			assert.Positive(t, cycles.Load())
			if shape.callers == shape.workers {
				assert.EqualValues(t, 1, cycles.Load(), "one free worker is enough for the rest")
			}
		})
	}
}

func TestADeadlockOfEventHandlersIsBroken(t *testing.T) {
	for name, limit := range map[string][]colony.Option{"no time limit": nil, "a time limit": {colony.Timeout(patience)}} {
		t.Run(name, func(t *testing.T) {
			c, full, results := newCluster(t), barrier(4), make(chan error, 4)
			for own, other := range map[string]string{"a": "b", "b": "a"} {
				s := c.Service(own)
				handle(t, s, own, func(ctx context.Context, m colony.Message) ([]byte, error) {
					if string(m.Payload) != "inner" {
						full(ctx)
						var failed error
						for _, err := range s.Gather(ctx, message(other, "inner")) {
							failed = errors.Join(failed, err)
						}
						results <- failed
					}
					return nil, nil
				}, append(limit, colony.Concurrency(2), colony.Broadcast())...)
			}
			publish(t, c.Service("boss"), append(numbered("a", 2), numbered("b", 2)...)...)

			cycles := 0
			for range 4 {
				if isCycle(t, receive(t, results), "a/a → b/b|b/b → a/a") {
					cycles++
				}
			}
			assert.Equal(t, 1, cycles)
		})
	}
}

func TestADeadlockThroughACachedQueryIsBroken(t *testing.T) {
	const workers = 4
	c, full := newCluster(t), barrier(workers)
	a, b, boss := c.Service("a"), c.Service("b"), c.Service("boss")
	handle(t, a, "work", func(ctx context.Context, m colony.Message) ([]byte, error) {
		if string(m.Payload) == "inner" {
			return []byte("done"), nil
		}
		full(ctx)
		_, err := a.Call(ctx, colony.Message{ContentType: "help", CacheKey: "key", CacheTTL: time.Minute})
		return nil, err
	}, colony.Concurrency(workers))
	handle(t, b, "help", relay(b, "work", func(string) (string, bool) { return "inner", true }))

	var cycles atomic.Int64
	together(workers, func(int) {
		if _, err := boss.Call(within(t, patience), message("work", "outer")); isCycle(t, err, "a/work → b/help → a/work") {
			cycles.Add(1)
		}
	})
	assert.EqualValues(t, 1, cycles.Load())
}

// All workers of a and b wait for calls, and all but one for each other.
func TestACycleWithAWayOutIsNoDeadlock(t *testing.T) {
	const workers = 3
	c, full := newCluster(t), barrier(2*workers)
	handle(t, c.Service("slow"), "slow", sleeping(1500*time.Millisecond))
	for _, name := range []string{"a", "b"} {
		s := c.Service(name)
		handle(t, s, name, func(ctx context.Context, m colony.Message) ([]byte, error) {
			if len(m.Payload) == 0 {
				return nil, nil
			}
			full(ctx)
			_, err := s.Call(ctx, message(string(m.Payload), ""))
			return nil, err
		}, colony.Concurrency(workers))
	}
	boss := c.Service("boss")

	var calls sync.WaitGroup
	for _, route := range [][2]string{{"a", "b"}, {"a", "b"}, {"a", "b"}, {"b", "a"}, {"b", "a"}, {"b", "slow"}} {
		calls.Go(func() {
			_, err := boss.Call(within(t, patience), message(route[0], route[1]))
			assert.NoError(t, err)
		})
	}
	calls.Wait()
}

// A damagingConn damages the first message that it reads with a text in it, and calls lost.
type damagingConn struct {
	net.Conn
	text []byte
	once *sync.Once
	lost func()
}

func (c damagingConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if at := bytes.Index(p[:n], c.text); at >= 0 {
		c.once.Do(func() { p[at]++; c.lost() })
	}
	return n, err
}

// Until the response is sent again, a seems to wait for the worker of b, which waits for a.
func TestALostResponseIsNoDeadlock(t *testing.T) {
	c, once := newCluster(t), new(sync.Once)
	lost, lose := newGate(t)
	a := c.Service("a", func(config *colony.Config) {
		config.Dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := new(net.Dialer).DialContext(ctx, network, addr)
			return damagingConn{conn, []byte("the answer of b"), once, lose}, err
		}
	})
	b, boss := c.Service("b"), c.Service("boss")
	for s, other := range map[*colony.Service]string{a: "b", b: "a"} {
		handle(t, s, s.Name, func(ctx context.Context, m colony.Message) ([]byte, error) {
			if string(m.Payload) == "inner" {
				return []byte("the answer of " + s.Name), nil
			}
			_, err := s.Call(ctx, message(other, "inner"))
			return nil, err
		}, colony.Concurrency(1))
	}

	first := background(func() error {
		_, err := boss.Call(within(t, patience), message("a", "outer"))
		return err
	})
	receive(t, lost)
	call(t, boss, message("b", "outer"))
	assert.NoError(t, receive(t, first))
}

func TestACallInTheBackgroundIsNoDeadlock(t *testing.T) {
	c, result := newCluster(t), make(chan error, 1)
	a, b := c.Service("a"), c.Service("b")
	handle(t, a, "work", func(ctx context.Context, m colony.Message) ([]byte, error) {
		if string(m.Payload) == "inner" {
			return nil, nil
		}
		go func() {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), patience)
			defer cancel()
			_, err := a.Call(ctx, message("help", ""))
			result <- err
		}()
		return sleeping(time.Second)(ctx, m)
	}, colony.Concurrency(1))
	handle(t, b, "help", relay(b, "work", func(string) (string, bool) { return "inner", true }))

	call(t, c.Service("boss"), message("work", "outer"))
	assert.NoError(t, receive(t, result))
}
