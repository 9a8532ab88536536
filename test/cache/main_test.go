package cache

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

const (
	// patience bounds every wait. It is long because it only ends failing tests.
	patience = 30 * time.Second
	tick     = 10 * time.Millisecond
	// lease is the longest that a dead replica may delay a write.
	lease = 3 * time.Second
	// slack is allowed on top of a promised time, for a busy machine.
	slack = 1500 * time.Millisecond
)

func TestMain(m *testing.M) {
	// Most of these tests wait for leases, and can do so together.
	_ = flag.Set("test.parallel", "8") // the command line is parsed later, and wins
	testbed.Main(m, map[string]func([]string){"replica": runReplica})
	// nsqd runs in child processes, so whatever is left is colony's.
	if err := goleak.Find(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// A world is two nsqd and the services on them.
type world struct {
	*testbed.Cluster
	t *testing.T
}

func newWorld(t *testing.T, nsqdFlags ...string) world {
	t.Parallel()
	return world{testbed.NewCluster(t, 2, nsqdFlags...), t}
}

// byAddress returns the two nsqd. The first breaks a tie between them.
func (w world) byAddress() (first, second *testbed.Server) {
	if first, second = w.Node(0), w.Node(1); second.HTTP < first.HTTP {
		return second, first
	}
	return first, second
}

type option = func(*colony.Config)

func via(link *testbed.Link) option { return func(c *colony.Config) { c.Dial = link.Dial } }
func cacheBytes(n int64) option     { return func(c *colony.Config) { c.CacheBytes = n } }

func (w world) config(name string, options ...option) colony.Config {
	config := colony.Config{Name: name, Lookupd: []string{w.Lookupd()}, Logger: slog.New(slog.NewTextHandler(w.t.Output(), nil))}
	for _, o := range options {
		o(&config)
	}
	return config
}

func (w world) service(name string, options ...option) *colony.Service {
	w.t.Helper()
	s, err := colony.Open(w.t.Context(), w.config(name, options...))
	require.NoError(w.t, err)
	w.t.Cleanup(func() { stop(w.t, s) })
	return s
}

func (w world) replica(options ...option) *colony.Service { return w.service("shop", options...) }

func (w world) replicas(options ...option) []*colony.Service {
	return []*colony.Service{w.replica(options...), w.replica(options...), w.replica(options...)}
}

func stop(t *testing.T, s *colony.Service) {
	assert.NoError(t, s.Shutdown(context.Background()))
}

// miss is what get returns for one.
const miss = "(miss)"

func get(t require.TestingT, s *colony.Service, key string) string {
	value, ok, err := s.Cache().Get(context.Background(), key)
	assert.NoError(t, err)
	if !ok {
		return miss
	}
	return string(value)
}

func set(t *testing.T, s *colony.Service, key, value string) {
	t.Helper()
	require.NoError(t, s.Cache().Set(t.Context(), key, []byte(value), 0))
}

// everywhere requires that each replica has the value now.
func everywhere(t *testing.T, replicas []*colony.Service, key, want string) {
	t.Helper()
	for i, s := range replicas {
		require.Equal(t, want, get(t, s, key), "key %q at replica %d", key, i)
	}
}

// catchesUp requires that each replica comes to have the value, and only misses
// until then.
func catchesUp(t *testing.T, replicas []*colony.Service, key, want string) {
	t.Helper()
	for i, s := range replicas {
		var got string
		until(t, func() bool { got = get(t, s, key); return got != miss })
		require.Equal(t, want, got, "key %q at replica %d", key, i)
	}
}

func until(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, patience, tick)
}

func receive[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		require.FailNow(t, "nothing came on the channel")
		panic("unreachable")
	}
}

// together runs f n times at once, and waits.
func together(n int, f func(i int)) {
	var running sync.WaitGroup
	for i := range n {
		running.Go(func() { f(i) })
	}
	running.Wait()
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

// fill stores n keys, each with its own name as the value.
func fill(t *testing.T, s *colony.Service, n int) {
	const writers = 100
	together(writers, func(i int) {
		for ; i < n; i += writers {
			assert.NoError(t, s.Cache().Set(t.Context(), strconv.Itoa(i), []byte(strconv.Itoa(i)), 0))
		}
	})
}

// held returns how many of the keys of fill a replica has.
func held(t *testing.T, s *colony.Service, n int) (count int) {
	for i := range n {
		if key := strconv.Itoa(i); get(t, s, key) == key {
			count++
		}
	}
	return count
}

func allHold(t *testing.T, replicas []*colony.Service, n int) {
	t.Helper()
	until(t, func() bool {
		return !slices.ContainsFunc(replicas, func(s *colony.Service) bool { return held(t, s, n) < n })
	})
}
