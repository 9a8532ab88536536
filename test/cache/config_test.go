package cache

import (
	"context"
	"net"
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

// awaitWarm waits until the nsqd that are running count in full towards a quorum.
// Nothing outside shows when they do.
func awaitWarm() { time.Sleep(8 * time.Second) }

// alone returns n nsqd that have no nsqlookupd, so that Config.NSQD is all that a
// replica can know of them.
func alone(t *testing.T, n int) world {
	t.Parallel()
	w := world{testbed.NewCluster(t, n), t}
	w.LookupdServer().Kill()
	return w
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
	w := alone(t, 2)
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
	w := alone(t, 5)
	awaitWarm()
	left, right := testbed.NewLink(t), testbed.NewLink(t)
	replicas := []*colony.Service{w.replica(named(w.NSQD()[:3]...), via(left)), w.replica(named(w.NSQD()[2:]...), via(right))}
	writesWork(t, replicas)

	left.Cut(w.Node(2).Addrs()...)
	right.Cut(w.Node(2).Addrs()...)
	neverStale(t, replicas...)
}

func TestReplicaThatNamesTooFewNSQDMissesAndSaysWhy(t *testing.T) {
	w := alone(t, 3)
	awaitWarm()
	link := testbed.NewLink(t)
	few := w.replica(named(w.Node(0).HTTP))
	set(t, few, "k", "old")
	all := w.replica(named(w.NSQD()...), via(link))
	set(t, all, "k", "new")
	assert.Equal(t, miss, get(t, few, "k"))
	assert.ErrorContains(t, few.Cache().Set(within(t, slack), "k", nil, 0), "the same Config.NSQD")
	late := w.replica(named(w.Node(0).HTTP))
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
	w := alone(t, 3)
	replicas := []*colony.Service{w.replica(named(w.Node(0).HTTP)), w.replica(named(w.Node(0).HTTP))}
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
