package cache

import (
	"context"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

func named(nsqd ...string) option {
	return func(c *colony.Config) { c.Lookupd, c.NSQD = nil, nsqd }
}

// newWorldOf is newWorld with n nsqd.
func newWorldOf(t *testing.T, n int) world {
	t.Parallel()
	return world{testbed.NewCluster(t, n), t}
}

// confined is the configuration of a replica that names some nsqd, and cannot reach
// the others even if it learns of them.
func (w world) confined(link *testbed.Link, nodes ...*testbed.Server) option {
	var nsqd []string
	for _, n := range w.Nodes() {
		if slices.Contains(nodes, n) {
			nsqd = append(nsqd, n.HTTP)
		} else {
			link.Cut(n.Addrs()...)
		}
	}
	return func(c *colony.Config) { c.Lookupd, c.NSQD, c.Dial = nil, nsqd, link.Dial }
}

// neverStale has each replica write in turn. Once a write has succeeded, every
// replica must have that value or miss.
func neverStale(t *testing.T, replicas ...*colony.Service) {
	t.Helper()
	for i, writer := range replicas {
		value := "new " + strconv.Itoa(i)
		if writer.Cache().Set(within(t, lease+slack), "k", []byte(value), 0) != nil {
			continue
		}
		for j, reader := range replicas {
			if got, found, _ := reader.Cache().Get(within(t, slack), "k"); found {
				assert.Equal(t, value, string(got), "at replica %d", j)
			}
		}
	}
}

func TestReplicasThatSpellAnAddressDifferentlyAreNotStaleInASplit(t *testing.T) {
	w := newWorldOf(t, 2)
	first, second := w.byAddress()
	left, right := testbed.NewLink(t), testbed.NewLink(t)
	// To the second replica the first nsqd has a name, and so sorts last.
	respelled := func(c *colony.Config) {
		c.Lookupd, c.NSQD = nil, []string{strings.Replace(first.HTTP, "127.0.0.1", "localhost", 1), second.HTTP}
		c.Dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
			return right.Dial(ctx, network, strings.Replace(addr, "localhost", "127.0.0.1", 1))
		}
	}
	replicas := []*colony.Service{w.replica(named(w.NSQD()...), via(left)), w.replica(respelled)}
	writesWork(t, replicas)

	left.Cut(second.Addrs()...)
	right.Cut(first.Addrs()...)
	neverStale(t, replicas...)

	left.Heal()
	right.Heal()
	writesWork(t, replicas)
}

func TestReplicasThatNameAsManyNSQDButOthersAreNotStaleInASplit(t *testing.T) {
	w := newWorldOf(t, 5)
	left, right := testbed.NewLink(t), testbed.NewLink(t)
	replicas := []*colony.Service{w.replica(w.confined(left, w.Nodes()[:3]...)), w.replica(w.confined(right, w.Nodes()[2:]...))}
	writesWork(t, replicas)

	left.Cut(w.Node(2).Addrs()...)
	right.Cut(w.Node(2).Addrs()...)
	neverStale(t, replicas...)
}

func TestReplicaThatNamesTooFewNSQDMissesAndSaysWhy(t *testing.T) {
	w := newWorldOf(t, 3)
	link := testbed.NewLink(t)
	few := w.replica(w.confined(testbed.NewLink(t), w.Node(0)))
	set(t, few, "k", "old")
	all := w.replica(named(w.NSQD()...), via(link))
	set(t, all, "k", "new")
	assert.Equal(t, miss, get(t, few, "k"))
	assert.ErrorContains(t, few.Cache().Set(within(t, slack), "k", nil, 0), "the same Config.NSQD")
	late := w.replica(w.confined(testbed.NewLink(t), w.Node(0)))
	assert.Equal(t, miss, get(t, late, "k"), "it does not wait for a copy that cannot come")

	// Silence does not show that the other replica has gone, but its goodbye does.
	link.Cut(w.Node(0).Addrs()...)
	neverStale(t, few, all)
	link.Heal()
	until(t, func() bool { return len(few.Members()) == 3 })
	stop(t, all)
	writesWork(t, []*colony.Service{few, late})
}

func TestAnotherServiceMayNameOtherNSQD(t *testing.T) {
	w := newWorldOf(t, 3)
	replicas := []*colony.Service{w.replica(w.confined(testbed.NewLink(t), w.Node(0))), w.replica(w.confined(testbed.NewLink(t), w.Node(0)))}
	w.service("other", named(w.NSQD()...))
	writesWork(t, replicas)
}

func TestCacheThatIsFullOfExpiredKeysTakesNewOnes(t *testing.T) {
	const keys, ttl = 300, 2 * time.Second
	w := newWorld(t)
	value := make([]byte, 1000)
	replicas := w.replicas(cacheBytes(200 * 1200))
	together(keys, func(i int) {
		assert.NoError(t, replicas[0].Cache().Set(t.Context(), "old"+strconv.Itoa(i), value, ttl))
	})
	until(t, func() bool { // which also makes the keys popular
		hits := 0
		for _, s := range replicas {
			for i := range keys {
				if get(t, s, "old"+strconv.Itoa(i)) != miss {
					hits++
				}
			}
		}
		return hits == 0
	})

	for i := range 100 {
		require.NoError(t, replicas[0].Cache().Set(t.Context(), "new"+strconv.Itoa(i), value, 0))
	}
	for i := range 100 {
		everywhere(t, replicas, "new"+strconv.Itoa(i), string(value))
	}
}

func TestReplicasThatNameDifferentNSQDOfOneClusterShareTheCache(t *testing.T) {
	w := newWorld(t)
	first := w.replica(named(w.Node(0).HTTP))
	set(t, first, "k", "old")
	second := w.replica(named(w.Node(1).HTTP))
	set(t, second, "k", "new")
	assert.Contains(t, []string{"new", miss}, get(t, first, "k"))
	writesWork(t, []*colony.Service{first, second})
}
