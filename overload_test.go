package colony_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

// sleeping returns a handler that takes d, unless its context ends first.
func sleeping(d time.Duration) colony.Func {
	return func(ctx context.Context, m colony.Message) ([]byte, error) {
		select {
		case <-time.After(d):
			return m.Payload, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// together runs n calls of f at once, and waits for them.
func together(n int, f func(i int)) {
	var group sync.WaitGroup
	for i := range n {
		group.Go(func() { f(i) })
	}
	group.Wait()
}

// bothRoutes runs a test for calls that go straight to a replica, and for calls that take
// their topic because it has another reader.
func bothRoutes(t *testing.T, test func(t *testing.T, service func(name string) *colony.Service)) {
	t.Parallel()
	for _, route := range []string{"straight", "by topic"} {
		t.Run(route, func(t *testing.T) {
			c := newCluster(t)
			if route == "by topic" {
				gone := c.Service("gone")
				handle(t, gone, "work", echo)
				require.NoError(t, gone.Shutdown(t.Context()))
			}
			test(t, func(name string) *colony.Service { return c.Service(name) })
		})
	}
}

func TestAnOverloadedServiceStillAnswersCallsInTime(t *testing.T) {
	if testing.Short() {
		t.Skip("its handlers must keep their pace, which they cannot beside other tests under the race detector")
	}
	bothRoutes(t, func(t *testing.T, service func(string) *colony.Service) {
		// It can serve 80 calls a second, and gets 200.
		const workers, takes, interval, total = 8, 100 * time.Millisecond, 5 * time.Millisecond, 800
		handle(t, service("worker"), "work", sleeping(takes), colony.Concurrency(workers))
		boss := service("boss")

		var late atomic.Int64 // answered, of those sent when the queue had long been full
		together(total, func(i int) {
			time.Sleep(time.Duration(i) * interval)
			if _, err := boss.Call(within(t, time.Second), message("work", "")); err == nil && i >= total/2 {
				late.Add(1)
			}
		})
		capacity := workers * int64(total/2*interval/takes)
		assert.Greater(t, late.Load(), capacity/2)
	})
}

func TestCancelledCallsDoNotStartAndEndTheirHandlers(t *testing.T) {
	bothRoutes(t, func(t *testing.T, service func(string) *colony.Service) {
		const workers, total = 4, 2000
		var started, ended atomic.Int64
		gate, open := newGate(t)
		handle(t, service("worker"), "work", func(ctx context.Context, m colony.Message) ([]byte, error) {
			if len(m.Payload) > 0 {
				return m.Payload, nil
			}
			started.Add(1)
			<-ctx.Done()
			assert.ErrorIs(t, ctx.Err(), context.Canceled)
			ended.Add(1)
			<-gate // until all the cancellations are surely here
			return nil, ctx.Err()
		}, colony.Concurrency(workers))
		boss, other := service("boss"), service("worker")
		handle(t, other, "ping", echo)

		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			assert.Eventually(t, func() bool { return started.Load() == workers }, patience, time.Millisecond)
			cancel()
		}()
		together(total, func(int) {
			_, err := boss.Call(ctx, message("work", ""))
			assert.ErrorIs(t, err, context.Canceled)
		})
		require.Eventually(t, func() bool { return ended.Load() == workers }, patience, time.Millisecond)
		time.Sleep(time.Second)
		open()

		assert.Equal(t, "next", string(call(t, boss, message("work", "next")).Payload))
		assert.EqualValues(t, workers, started.Load())
	})
}

func TestLeavingAGatherCancelsItsRespondersButACallsFirstResponseDoesNot(t *testing.T) {
	c := newCluster(t)
	outcomes := make(chan error, 2)
	handle(t, c.Service("quick"), "work", echo)
	started := make(chan struct{}, 2)
	handle(t, c.Service("slow"), "work", func(ctx context.Context, m colony.Message) ([]byte, error) {
		started <- struct{}{}
		_, err := sleeping(2*time.Second)(ctx, m)
		outcomes <- err
		return nil, err
	})
	boss := c.Service("boss")

	for _, err := range boss.Gather(t.Context(), message("work", "x")) {
		require.NoError(t, err)
		receive(t, started)
		break
	}
	assert.ErrorIs(t, receive(t, outcomes), context.Canceled)

	ctx, cancel := context.WithCancel(t.Context())
	_, err := boss.Call(ctx, message("work", "x"))
	cancel()
	require.NoError(t, err)
	assert.NoError(t, receive(t, outcomes))
}

func TestCancellingOneCallerOfACachedQueryDoesNotFailTheOthers(t *testing.T) {
	c := newCluster(t)
	gate, open := newGate(t)
	started := make(chan struct{}, 2)
	handle(t, c.Service("worker"), "work", func(ctx context.Context, m colony.Message) ([]byte, error) {
		started <- struct{}{}
		select {
		case <-gate:
			return m.Payload, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	})
	boss, query := c.Service("boss"), message("work", "answer")
	query.CacheKey, query.CacheTTL = "key", time.Minute

	ctx, cancel := context.WithCancel(t.Context())
	together(2, func(i int) {
		if i == 0 {
			_, err := boss.Call(ctx, query)
			assert.ErrorIs(t, err, context.Canceled)
			time.AfterFunc(500*time.Millisecond, open)
			return
		}
		<-started
		time.AfterFunc(100*time.Millisecond, cancel)
		response, err := boss.Call(t.Context(), query)
		assert.NoError(t, err)
		assert.Equal(t, "answer", string(response.Payload))
	})
	assert.Empty(t, started, "runs after the first")
}

// relay returns a handler that calls another content type with the payload that next returns.
func relay(s *colony.Service, contentType string, next func(payload string) (string, bool)) colony.Func {
	return func(ctx context.Context, m colony.Message) ([]byte, error) {
		payload, goOn := next(string(m.Payload))
		if !goOn {
			return []byte("done"), nil
		}
		response, err := s.Call(ctx, message(contentType, payload))
		return response.Payload, err
	}
}

func TestNestedCallsSucceedOrNameTheirCycle(t *testing.T) {
	bothRoutes(t, func(t *testing.T, service func(string) *colony.Service) {
		a, b := service("a"), service("b")
		var arrived sync.WaitGroup
		arrived.Add(64)
		handle(t, a, "work", relay(a, "help", func(payload string) (string, bool) {
			if payload == "together" {
				arrived.Done()
				arrived.Wait()
				time.Sleep(200 * time.Millisecond) // in which prefetch stops asking for more
			}
			return "inner", payload != "inner"
		}))
		handle(t, b, "help", relay(b, "work", func(payload string) (string, bool) { return payload, true }))
		boss := service("boss")
		assert.Equal(t, "done", string(call(t, boss, message("work", "alone")).Payload))

		var cycles atomic.Int64
		together(64, func(int) {
			_, err := boss.Call(within(t, patience), message("work", "together"))
			if failure, ok := errors.AsType[*colony.Error](err); ok && assert.Equal(t, "cycle", failure.Code) {
				assert.Contains(t, failure.Text, "a/work → b/help → a/work")
				cycles.Add(1)
			} else {
				assert.NoError(t, err)
			}
		})
		assert.Positive(t, cycles.Load())
	})
}

func TestANestedCallGoesToAReplicaThatHasAWorker(t *testing.T) {
	c := newCluster(t)
	for range 2 {
		a := c.Service("a")
		handle(t, a, "work", relay(a, "help", func(payload string) (string, bool) { return "inner", payload != "inner" }), colony.Concurrency(1))
	}
	b, boss := c.Service("b"), c.Service("boss")
	handle(t, b, "help", relay(b, "work", func(payload string) (string, bool) { return payload, true }))

	for range 6 {
		assert.Equal(t, "done", string(call(t, boss, message("work", "outer")).Payload))
	}
}

func TestEndlessRecursionStops(t *testing.T) {
	c := newCluster(t)
	s := c.Service("a")
	var depth atomic.Int64
	handle(t, s, "work", relay(s, "work", func(string) (string, bool) { depth.Add(1); return "", true }), colony.Concurrency(100))

	_, err := c.Service("boss").Call(t.Context(), message("work", ""))

	assert.ErrorContains(t, err, "nested more than 64 deep")
	assert.EqualValues(t, 64, depth.Load())
}

func TestBurstsOfSlowCallsAreSpreadOverTheReplicas(t *testing.T) {
	for _, cached := range []bool{false, true} {
		t.Run(fmt.Sprint("cached=", cached), func(t *testing.T) {
			const replicas, bursts, size = 4, 3, 60
			c := newCluster(t)
			counts := make([]atomic.Int64, replicas)
			for i := range replicas {
				handle(t, c.Service("worker"), "work", func(ctx context.Context, m colony.Message) ([]byte, error) {
					counts[i].Add(1)
					return sleeping(100*time.Millisecond)(ctx, m)
				})
			}
			boss := c.Service("boss")

			for burst := range bursts {
				together(size, func(i int) {
					m := message("work", "x")
					if cached {
						m.CacheKey, m.CacheTTL = fmt.Sprint(burst, "/", i), time.Minute
					}
					_, err := boss.Call(t.Context(), m)
					assert.NoError(t, err)
				})
			}
			for i := range counts {
				assert.GreaterOrEqual(t, counts[i].Load(), int64(bursts*size/replicas/2))
			}
		})
	}
}
