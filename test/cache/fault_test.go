package cache

import (
	"context"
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

func TestRollingRestartKeepsTheCache(t *testing.T) {
	w := newWorld(t)
	replicas := w.replicas()
	fill(t, replicas[0], 2000)
	for i := range replicas {
		stop(t, replicas[i])
		require.NoError(t, replicas[(i+1)%3].Cache().Set(within(t, slack), "k", nil, 0), "a replica that has left delays nobody")
		replicas[i] = w.replica()
	}
	for _, s := range replicas {
		assert.Equal(t, 2000, held(t, s, 2000))
	}
}

func TestOnlyReplicaHandsItsCopyToItsSuccessor(t *testing.T) {
	w := newWorld(t)
	s := w.replica()
	fill(t, s, 2000)
	for range 3 {
		successor := w.replica()
		stop(t, s)
		s = successor
	}
	assert.Equal(t, 2000, held(t, s, 2000))
}

func TestKeyDeletedWhileReplicasChangeStaysDeleted(t *testing.T) {
	w := newWorld(t)
	replicas := w.replicas()
	fill(t, replicas[0], 2000) // so that a copy takes a while
	for round := range 10 {
		key, leaver := strconv.Itoa(round), replicas[0]
		joiner := colony.NewService("shop", "", w.Lookupd())
		t.Cleanup(func() { stop(t, joiner) })
		together(2, func(i int) {
			if i == 0 {
				stop(t, leaver)
				return
			}
			time.Sleep(time.Duration(round*round) * time.Millisecond) // meets each stage of the join
			assert.NoError(t, replicas[1].Cache().Delete(t.Context(), key))
		})
		replicas = append(replicas[1:], joiner)
		everywhere(t, replicas, key, miss)
		require.Equal(t, 2000-round-1, held(t, joiner, 2000))
	}
}

func TestCutOffReplicaIsNeverStale(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*testbed.Link, ...string){"cut": (*testbed.Link).Cut, "frozen": (*testbed.Link).Freeze} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			link := testbed.NewLink(t)
			replicas := []*colony.Service{w.replica(), w.replica(), w.replica(via(link))}
			for _, key := range []string{"overwritten", "deleted", "untouched"} {
				set(t, replicas[0], key, "old")
			}
			everywhere(t, replicas, "deleted", "old")

			fault(link)
			require.NoError(t, replicas[0].Cache().Set(within(t, lease+slack), "overwritten", []byte("new"), 0))
			assert.Equal(t, miss, get(t, replicas[2], "overwritten"))
			require.NoError(t, replicas[1].Cache().Delete(within(t, slack), "deleted"))
			assert.Equal(t, miss, get(t, replicas[2], "deleted"))
			assert.ErrorIs(t, replicas[2].Cache().Set(within(t, 10*tick), "untouched", nil, 0), context.DeadlineExceeded)

			link.Heal()
			catchesUp(t, replicas, "overwritten", "new")
			everywhere(t, replicas, "deleted", miss)
			everywhere(t, replicas, "untouched", "old")
		})
	}
}

func TestOfTwoGroupsOnDifferentNSQDOnlyOneHasTheCache(t *testing.T) {
	t.Parallel()
	for _, discovery := range []string{"nsqlookupd", "named"} {
		t.Run(discovery, func(t *testing.T) {
			w := newWorld(t)
			first, second := w.byAddress()
			find, winning := func(*colony.Config) {}, first.Addrs()
			if discovery == "named" { // which has no tie-break
				winning = append(winning, w.AddNode().Addrs()...)
				find = named(w.NSQD()...)
			}
			toFirst, toSecond := testbed.NewLink(t), testbed.NewLink(t)
			winner := w.replica(find, via(toFirst))
			losers := []*colony.Service{w.replica(find, via(toSecond)), w.replica(find, via(toSecond))}
			set(t, winner, "k", "old")
			everywhere(t, losers, "k", "old")

			toFirst.Cut(second.Addrs()...)
			toSecond.Cut(winning...)
			set(t, winner, "k", "new")
			everywhere(t, losers, "k", miss)
			// Nor can a replica that starts now found a second cache.
			losers = append(losers, w.replica(find, via(toSecond)))
			together(len(losers), func(i int) {
				assert.ErrorContains(t, losers[i].Cache().Set(within(t, lease+slack), "k", []byte("split"), 0), "more than half of the nsqd")
			})
			assert.Equal(t, "new", get(t, winner, "k"))

			toFirst.Heal()
			toSecond.Heal()
			catchesUp(t, losers, "k", "new")
		})
	}
}

// awaitSubscribed waits until the replicas can depend on an nsqd: each has
// subscribed there, and has renewed its lease since.
func awaitSubscribed(t *testing.T, nsqd *testbed.Server, replicas []*colony.Service) {
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		clients := 0
		for _, topic := range testbed.Stats(t, nsqd.HTTP) {
			for _, channel := range topic.Channels {
				if strings.Contains(topic.Name, "cache") && channel.Messages > 0 {
					clients += channel.Clients
				}
			}
		}
		assert.Equal(t, len(replicas), clients)
	}, patience, 5*tick)
	writesWork(t, replicas)
}

func writesWork(t *testing.T, replicas []*colony.Service) {
	t.Helper()
	for _, s := range replicas {
		value := time.Now().String()
		set(t, s, "k", value)
		catchesUp(t, replicas, "k", value)
	}
}

func TestCacheSurvivesNSQDThatDieInTurn(t *testing.T) {
	t.Parallel()
	// A killed nsqd finds its disk queues corrupt, and drops messages to repair them.
	for size, end := range map[string]func(*testbed.Server){"10000": (*testbed.Server).Kill, "0": (*testbed.Server).Stop} {
		t.Run("mem-queue-size="+size, func(t *testing.T) {
			w := newWorld(t, "--mem-queue-size="+size)
			replicas := w.replicas()
			fill(t, replicas[0], 100)
			first, second := w.byAddress()
			for _, nsqd := range []*testbed.Server{first, second, first} {
				awaitSubscribed(t, first, replicas)
				awaitSubscribed(t, second, replicas)
				end(nsqd)
				writesWork(t, replicas)
				allHold(t, replicas, 100)
				nsqd.Start()
			}
		})
	}
}

func TestCacheMovesToAnNSQDThatJoins(t *testing.T) {
	w := newWorld(t)
	replicas := w.replicas()
	fill(t, replicas[0], 100)
	writesWork(t, replicas)
	joined := w.AddNode()
	// Until well after it has begun to count towards a majority.
	for i, end := 0, time.Now().Add(8*time.Second); time.Now().Before(end); i++ {
		set(t, replicas[i%3], "k", strconv.Itoa(i))
		everywhere(t, replicas, "k", strconv.Itoa(i))
		time.Sleep(5 * tick)
	}
	awaitSubscribed(t, joined, replicas)
	for _, old := range w.Nodes()[:2] {
		old.Stop()
		writesWork(t, replicas)
	}
	allHold(t, replicas, 100)
}

func TestCacheSurvivesAFrozenNSQDThatIsNotNeeded(t *testing.T) {
	w := newWorld(t)
	replicas := w.replicas()
	fill(t, replicas[0], 100)
	_, second := w.byAddress()
	second.Freeze()
	defer second.Thaw()
	for end := time.Now().Add(lease + time.Second); time.Now().Before(end); time.Sleep(10 * tick) {
		writesWork(t, replicas)
	}
	allHold(t, replicas, 100)
}

func TestCacheWorksSoonAfterNSQRestarts(t *testing.T) {
	w := newWorld(t)
	replicas := w.replicas()
	first, second := w.byAddress()
	for _, servers := range [][]*testbed.Server{{first}, {first, second}, {w.LookupdServer(), first, second}} {
		set(t, replicas[0], "k", "old")
		for _, server := range servers {
			server.Kill()
		}
		for _, server := range servers {
			server.Start()
		}
		back := time.Now()
		writesWork(t, replicas)
		assert.Less(t, time.Since(back), lease+slack)
	}
}

func TestReplicaThatReconnectsIsBackBeforeItsLeaseEnds(t *testing.T) {
	w := newWorld(t)
	link := testbed.NewLink(t)
	replicas := []*colony.Service{w.replica(), w.replica(), w.replica(via(link))}
	set(t, replicas[2], "k", "old")
	first, _ := w.byAddress()
	link.Cut(first.Addrs()...)
	until(t, func() bool { return get(t, replicas[2], "k") == miss })
	link.Heal()
	healed := time.Now()
	set(t, replicas[0], "k", "new")
	catchesUp(t, replicas, "k", "new")
	assert.Less(t, time.Since(healed), lease*2/3)
}

func TestAnNSQDThatReturnsDoesNotSplitTheCache(t *testing.T) {
	w := newWorld(t)
	w.AddNode()
	nodes := slices.SortedFunc(slices.Values(w.Nodes()), func(a, b *testbed.Server) int { return strings.Compare(a.HTTP, b.HTTP) })
	left, right := testbed.NewLink(t), testbed.NewLink(t)
	reader, writer := w.replica(via(left)), w.replica(via(right))
	set(t, writer, "k", "old")

	// Without the third nsqd the first is a quorum, but with it the other two are.
	nodes[2].Stop()
	writesWork(t, []*colony.Service{reader, writer})
	left.Cut(append(nodes[1].Addrs(), nodes[2].Addrs()...)...)
	set(t, reader, "k", "old")
	right.Cut(nodes[0].Addrs()...)
	nodes[2].Start()

	set(t, writer, "k", "new")
	assert.NotEqual(t, "old", get(t, reader, "k"))
}
