package cache

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

// A responder makes f answer a content type, and returns once it is live.
type responder func(t *testing.T, s *colony.Service, contentType string, f colony.Func)

func handle(t *testing.T, s *colony.Service, contentType string, f colony.Func) {
	require.NoError(t, s.Handle(contentType, f))
}

func consume(t *testing.T, s *colony.Service, contentType string, f colony.Func) {
	live := make(chan struct{})
	go func() {
		_ = s.Consume(contentType, func(messages <-chan colony.Message) error { // logs its own error
			close(live)
			for m := range messages {
				payload, err := f(t.Context(), m)
				if err == nil {
					err = s.Emit(s.NewResponse(m, "answer", payload))
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
	}()
	receive(t, live)
}

// An asker returns the first response to a request.
type asker func(ctx context.Context, s *colony.Service, m colony.Message) (colony.Message, error)

func call(ctx context.Context, s *colony.Service, m colony.Message) (colony.Message, error) {
	return s.Call(ctx, m)
}

func request(ctx context.Context, s *colony.Service, m colony.Message) (colony.Message, error) {
	first := make(chan colony.Message, 1)
	if err := s.Request(m, func(responses <-chan colony.Message) error { first <- <-responses; return nil }); err != nil {
		return colony.Message{}, err
	}
	select {
	case response := <-first:
		return response, response.Err
	case <-ctx.Done():
		return colony.Message{}, ctx.Err()
	}
}

type answer struct {
	payload string
	hit     bool
	err     error
}

func (ask asker) start(ctx context.Context, s *colony.Service, m colony.Message) <-chan answer {
	done := make(chan answer, 1)
	go func() {
		response, err := ask(ctx, s, m)
		done <- answer{string(response.Payload), response.CacheHit, err}
	}()
	return done
}

// A shop is three replicas that answer "price", and a client.
type shop struct {
	world
	replicas []*colony.Service
	client   *colony.Service
}

func newShop(t *testing.T, respond responder, f colony.Func, options ...option) shop {
	w := newWorld(t)
	s := shop{w, w.replicas(options...), w.service("client")}
	for _, replica := range s.replicas {
		respond(t, replica, "price", f)
	}
	return s
}

func query(key string) colony.Message {
	return colony.Message{ContentType: "price", CacheKey: key, CacheTTL: time.Hour}
}

// at addresses a query to one of the replicas.
func (s shop) at(i int, m colony.Message) colony.Message {
	m.ToName, m.ToID = "shop", s.replicas[i%3].ID
	return m
}

func (s shop) start(ctx context.Context, m colony.Message) <-chan answer {
	return asker(call).start(ctx, s.client, m)
}

func (s shop) ask(m colony.Message) answer { return <-s.start(s.t.Context(), m) }

// counter answers with the number of its run.
func counter(runs *atomic.Int32) colony.Func {
	return func(context.Context, colony.Message) ([]byte, error) { return fmt.Append(nil, runs.Add(1)), nil }
}

func (g gate) handler(ctx context.Context, _ colony.Message) ([]byte, error) { return g.load(ctx) }

var responders = map[string]responder{"Handle": handle, "Consume": consume}

func TestQueryMissesOnceAndThenHitsEverywhere(t *testing.T) {
	t.Parallel()
	for name, respond := range responders {
		t.Run(name, func(t *testing.T) {
			var runs atomic.Int32
			s := newShop(t, respond, counter(&runs))
			other := s.service("other client")
			for i, ask := range []asker{call, request} {
				m, want := query(strconv.Itoa(i)), strconv.Itoa(i+1)
				require.Equal(t, answer{payload: want}, receive(t, ask.start(t.Context(), s.client, m)))
				m.Payload = []byte("the payload does not count")
				for _, m := range []colony.Message{m, s.at(0, m), s.at(1, m), s.at(2, m)} {
					require.Equal(t, answer{payload: want, hit: true}, receive(t, ask.start(t.Context(), other, m)))
				}
			}
			assert.EqualValues(t, 2, runs.Load())
		})
	}
}

func TestConcurrentQueriesRunTheHandlerOnce(t *testing.T) {
	t.Parallel()
	for name, respond := range responders {
		t.Run(name, func(t *testing.T) {
			var runs, misses atomic.Int32
			s := newShop(t, respond, counter(&runs))
			for round := 1; round <= 20; round++ {
				key := strconv.Itoa(round)
				together(30, func(i int) {
					m := query(key)
					if i%2 == 0 {
						m = s.at(i, m)
					}
					got := s.ask(m)
					assert.NoError(t, got.err)
					assert.Equal(t, key, got.payload)
					if !got.hit {
						misses.Add(1)
					}
				})
				require.EqualValues(t, round, runs.Load())
				require.EqualValues(t, round, misses.Load())
			}
		})
	}
}

func TestQueryIsScopedByContentTypeAndKey(t *testing.T) {
	var runs atomic.Int32
	s := newShop(t, handle, counter(&runs))
	handle(t, s.replicas[0], "stock", counter(&runs))
	stock := query("k")
	stock.ContentType = "stock"
	set(t, s.replicas[0], "k", "own")
	for _, hit := range []bool{false, true} {
		assert.Equal(t, answer{payload: "1", hit: hit}, s.ask(query("k")))
		assert.Equal(t, answer{payload: "2", hit: hit}, s.ask(stock))
		assert.Equal(t, answer{payload: "3", hit: hit}, s.ask(query("other")))
	}
	assert.Equal(t, answer{payload: "4"}, s.ask(colony.Message{ContentType: "price"}))
	everywhere(t, s.replicas, "other", miss)

	require.NoError(t, s.replicas[1].Invalidate(t.Context(), "price", "k"))
	everywhere(t, s.replicas, "k", "own")
	require.NoError(t, s.replicas[1].Cache().Delete(t.Context(), "k"))
	assert.Equal(t, answer{payload: "2", hit: true}, s.ask(stock))
	for i := range s.replicas {
		assert.Equal(t, answer{payload: "5", hit: i > 0}, s.ask(s.at(i, query("k"))))
	}
}

func TestQueryRunsAgainAfterItsTTL(t *testing.T) {
	var runs atomic.Int32
	s := newShop(t, handle, counter(&runs))
	m := query("k")
	m.CacheTTL = time.Second
	began := time.Now()
	require.Equal(t, answer{payload: "1"}, s.ask(m))
	var got answer
	until(t, func() bool { got = s.ask(m); return !got.hit })
	assert.Equal(t, answer{payload: "2"}, got)
	assert.Greater(t, time.Since(began), m.CacheTTL*9/10)
}

func TestHitIsTheFirstResponseOfAStream(t *testing.T) {
	w := newWorld(t)
	for _, s := range w.replicas() {
		handle(t, s, "price", func(_ context.Context, m colony.Message) ([]byte, error) {
			first := s.NewResponse(m, "euros", []byte("first"))
			first.Header = map[string]string{"source": "list"}
			return []byte("second"), s.Emit(first)
		})
	}
	client := w.service("client")
	for _, hit := range []bool{false, true} {
		m := query("k")
		m.MessageID = strconv.FormatBool(hit)
		got, err := client.Call(t.Context(), m)
		require.NoError(t, err)
		assert.Equal(t, hit, got.CacheHit)
		assert.Equal(t, "first", string(got.Payload))
		assert.Equal(t, "euros", got.ContentType)
		assert.Equal(t, "list", got.Header["source"])
		assert.Equal(t, m.MessageID, got.MessageID)
	}
}

func TestMisusedCacheKeyIsAnError(t *testing.T) {
	var runs atomic.Int32
	s := newShop(t, handle, counter(&runs))
	for _, ttl := range []time.Duration{0, -time.Second} {
		m := query("k")
		m.CacheTTL = ttl
		for _, ask := range []asker{call, request} {
			_, err := ask(t.Context(), s.client, m)
			assert.ErrorContains(t, err, "positive CacheTTL")
		}
	}
	var errs []error
	for _, err := range s.client.Gather(t.Context(), query("k")) {
		errs = append(errs, err)
	}
	require.Len(t, errs, 1)
	assert.ErrorContains(t, errs[0], "does not work with Gather")
	assert.Zero(t, runs.Load())
}

func TestQueryErrorsAreNotStored(t *testing.T) {
	var runs atomic.Int32
	s := newShop(t, handle, func(context.Context, colony.Message) ([]byte, error) {
		switch runs.Add(1) {
		case 1:
			return nil, &colony.Error{Code: "busy"}
		case 2:
			panic("oops")
		case 3:
			return make([]byte, 64<<20+1), nil
		}
		return []byte("v"), nil
	})
	assert.ErrorContains(t, s.ask(s.at(0, query("k"))).err, "busy")
	assert.ErrorContains(t, s.ask(s.at(0, query("k"))).err, "oops")
	assert.ErrorIs(t, s.ask(s.at(0, query("k"))).err, colony.ErrTooLarge)
	assert.Equal(t, answer{payload: "v"}, s.ask(s.at(0, query("k"))))
	assert.Equal(t, answer{payload: "v", hit: true}, s.ask(s.at(1, query("k"))))
}

func TestAnswerTooLargeForTheCacheStillReachesEveryCaller(t *testing.T) {
	large := string(make([]byte, 5<<10))
	s := newShop(t, handle, func(context.Context, colony.Message) ([]byte, error) { return []byte(large), nil }, cacheBytes(4<<10))
	together(9, func(i int) { assert.Equal(t, large, s.ask(s.at(i, query("k"))).payload) })
	assert.Equal(t, answer{payload: large}, s.ask(s.at(0, query("k"))))
}

func TestAnswerTooLargeForNSQReachesEveryCallerAndIsNotStored(t *testing.T) {
	large := strings.Repeat("ant", 1<<20)
	s := newShop(t, handle, func(context.Context, colony.Message) ([]byte, error) { return []byte(large), nil })
	together(6, func(i int) {
		got := s.ask(s.at(i, query("k")))
		assert.NoError(t, got.err)
		assert.True(t, got.payload == large, "the payload differs")
	})
	assert.False(t, s.ask(s.at(0, query("k"))).hit)
}

func TestFirstCallersDeadlineDoesNotFailTheOthers(t *testing.T) {
	g := newGate()
	s := newShop(t, handle, g.handler)
	set(t, s.replicas[0], "started", "")
	first := s.start(within(t, slack), s.at(0, query("k")))
	receive(t, g.entered)
	here, there := s.start(t.Context(), s.at(0, query("k"))), s.start(t.Context(), s.at(1, query("k")))
	require.ErrorIs(t, receive(t, first).err, context.DeadlineExceeded)
	g.result <- "v"
	assert.Equal(t, answer{payload: "v", hit: true}, receive(t, here))
	assert.Equal(t, answer{payload: "v", hit: true}, receive(t, there))
	assert.Empty(t, g.entered)
}

func TestWaitingQueriesHoldNoWorker(t *testing.T) {
	g := newGate()
	narrow := func(t *testing.T, s *colony.Service, contentType string, f colony.Func) {
		require.NoError(t, s.Handle(contentType, f, colony.Concurrency(2)))
	}
	s := newShop(t, narrow, func(ctx context.Context, m colony.Message) ([]byte, error) {
		if m.CacheKey == "slow" {
			return g.load(ctx)
		}
		return []byte("quick"), nil
	})
	var waiting []<-chan answer
	for range 60 {
		waiting = append(waiting, s.start(t.Context(), query("slow")))
		require.Equal(t, "quick", s.ask(colony.Message{ContentType: "price"}).payload)
	}
	g.result <- "v"
	for _, done := range waiting {
		assert.Equal(t, "v", receive(t, done).payload)
	}
	assert.Len(t, g.entered, 1)
}

func TestInvalidateBeatsARunningComputation(t *testing.T) {
	t.Parallel()
	for name, respond := range responders {
		t.Run(name, func(t *testing.T) {
			g := newGate()
			s := newShop(t, respond, g.handler)
			for i, invalidator := range s.replicas {
				m := query(strconv.Itoa(i))
				old := s.start(t.Context(), s.at(0, m))
				receive(t, g.entered)
				require.NoError(t, invalidator.Invalidate(t.Context(), "price", m.CacheKey))
				g.result <- "old"
				require.Equal(t, answer{payload: "old"}, receive(t, old))
				g.result <- "new"
				for j := range s.replicas {
					require.Equal(t, answer{payload: "new", hit: j > 0}, s.ask(s.at(j, m)))
				}
				receive(t, g.entered)
			}
		})
	}
}
