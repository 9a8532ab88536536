package cache

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

// A gate is a computation that the test holds up.
type gate struct {
	entered chan struct{}
	result  chan string
}

func newGate() gate { return gate{make(chan struct{}, 100), make(chan string, 100)} }

func (g gate) load(ctx context.Context) ([]byte, error) {
	g.entered <- struct{}{}
	select {
	case result := <-g.result:
		return []byte(result), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func constant(value string) func(context.Context) ([]byte, error) {
	return func(context.Context) ([]byte, error) { return []byte(value), nil }
}

type fetched struct {
	value string
	err   error
}

func startFetch(ctx context.Context, s *colony.Service, key string, load func(context.Context) ([]byte, error)) <-chan fetched {
	done := make(chan fetched, 1)
	go func() {
		value, err := s.Cache().Fetch(ctx, key, 0, load)
		done <- fetched{string(value), err}
	}()
	return done
}

func TestFetchLoadsOnceAcrossReplicas(t *testing.T) {
	replicas := newWorld(t).replicas()
	for round := range 100 { // the first also races with the start of the cache
		key := strconv.Itoa(round)
		var loads atomic.Int32
		together(12, func(i int) {
			value, err := replicas[i%3].Cache().Fetch(t.Context(), key, 0, func(context.Context) ([]byte, error) {
				loads.Add(1)
				time.Sleep(time.Duration(round%3) * time.Millisecond)
				return []byte(key), nil
			})
			assert.NoError(t, err)
			assert.Equal(t, key, string(value))
		})
		require.EqualValues(t, 1, loads.Load(), "round %d", round)
		everywhere(t, replicas, key, key)
	}
}

func TestFetchDoesNotStoreOverAWriteMadeDuringItsLoad(t *testing.T) {
	replicas := newWorld(t).replicas()
	for i, writer := range replicas {
		for _, want := range []string{"new", miss} {
			key, g := want+strconv.Itoa(i), newGate()
			done := startFetch(t.Context(), replicas[0], key, g.load)
			receive(t, g.entered)
			if want == miss {
				require.NoError(t, writer.Cache().Delete(t.Context(), key))
			} else {
				set(t, writer, key, want)
			}
			g.result <- "old"
			require.NoError(t, receive(t, done).err)
			everywhere(t, replicas, key, want)
		}
	}
}

func TestFetchAfterADeleteDoesNotShareAnEarlierLoad(t *testing.T) {
	replicas := newWorld(t).replicas()
	g := newGate()
	early := startFetch(t.Context(), replicas[0], "k", g.load)
	receive(t, g.entered)
	require.NoError(t, replicas[1].Cache().Delete(t.Context(), "k"))
	assert.Equal(t, fetched{value: "new"}, receive(t, startFetch(t.Context(), replicas[0], "k", constant("new"))))
	g.result <- "old"
	assert.Equal(t, fetched{value: "old"}, receive(t, early))
	everywhere(t, replicas, "k", "new")
}

func TestFetchStoresNoFailure(t *testing.T) {
	replicas := newWorld(t).replicas()
	fetch := func(load func(context.Context) ([]byte, error)) error {
		defer everywhere(t, replicas, "k", miss)
		return receive(t, startFetch(t.Context(), replicas[0], "k", load)).err
	}
	broken := errors.New("the database is down")
	assert.ErrorIs(t, fetch(func(context.Context) ([]byte, error) { return []byte("half"), broken }), broken)
	assert.ErrorContains(t, fetch(func(context.Context) ([]byte, error) { panic("oops") }), "oops")
	assert.Equal(t, fetched{value: "v"}, receive(t, startFetch(t.Context(), replicas[1], "k", constant("v"))))
}

func TestFetchReturnsAValueThatIsTooLargeToStore(t *testing.T) {
	replicas := newWorld(t).replicas(cacheBytes(4 << 10))
	for _, size := range []int{5 << 10, 2 << 20} { // for the cache, and for nsqd too
		large := strings.Repeat("x", size)
		together(6, func(i int) {
			got := <-startFetch(t.Context(), replicas[i%3], "k", constant(large))
			assert.NoError(t, got.err)
			assert.True(t, got.value == large, "the value differs")
		})
		everywhere(t, replicas, "k", miss)
	}
}

func TestFetchLoadsAgainAfterItsTTL(t *testing.T) {
	replicas := newWorld(t).replicas()
	_, err := replicas[0].Cache().Fetch(t.Context(), "k", 200*time.Millisecond, constant("old"))
	require.NoError(t, err)
	until(t, func() bool { return get(t, replicas[1], "k") == miss })
	assert.Equal(t, fetched{value: "new"}, receive(t, startFetch(t.Context(), replicas[1], "k", constant("new"))))
}

func TestLoadOutlivesTheCallerWhoStartedIt(t *testing.T) {
	replicas := newWorld(t).replicas()
	g := newGate()
	ctx, cancel := context.WithCancel(t.Context())
	first := startFetch(ctx, replicas[0], "k", g.load)
	receive(t, g.entered)
	here, there := startFetch(t.Context(), replicas[0], "k", g.load), startFetch(t.Context(), replicas[1], "k", g.load)
	cancel()
	require.ErrorIs(t, receive(t, first).err, context.Canceled)
	g.result <- "v"
	assert.Equal(t, fetched{value: "v"}, receive(t, here))
	assert.Equal(t, fetched{value: "v"}, receive(t, there))
	assert.Empty(t, g.entered)
}

func TestAnotherReplicaTakesOverALoad(t *testing.T) {
	w := newWorld(t)
	link := testbed.NewLink(t)
	stays, leaves, cutOff := w.replica(), w.replica(), w.replica(via(link))
	g := newGate()

	abandoned := startFetch(t.Context(), leaves, "left", g.load)
	receive(t, g.entered)
	waiter := startFetch(t.Context(), stays, "left", constant("new"))
	stop(t, leaves)
	require.ErrorIs(t, receive(t, abandoned).err, context.Canceled)
	assert.Equal(t, fetched{value: "new"}, receive(t, waiter))

	abandoned = startFetch(t.Context(), cutOff, "cut", g.load)
	receive(t, g.entered)
	link.Cut()
	assert.Equal(t, fetched{value: "new"}, receive(t, startFetch(t.Context(), stays, "cut", constant("new"))))
	link.Heal()
	catchesUp(t, []*colony.Service{cutOff}, "cut", "new")
	g.result <- "old"
	require.NoError(t, receive(t, abandoned).err)
	everywhere(t, []*colony.Service{stays, cutOff}, "cut", "new")
}

func TestFetchJustLoadsInALongOutage(t *testing.T) {
	w := newWorld(t)
	link := testbed.NewLink(t)
	s := w.replica(via(link))
	set(t, s, "k", "cached")
	link.Cut()
	defer link.Heal()
	until(t, func() bool { return get(t, s, "k") == miss })
	assert.Equal(t, fetched{value: "a"}, receive(t, startFetch(t.Context(), s, "k", constant("a"))))
	assert.Equal(t, fetched{value: "b"}, receive(t, startFetch(within(t, lease/2), s, "k", constant("b"))), "only the first waits")
}
