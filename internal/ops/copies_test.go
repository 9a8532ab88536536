package ops

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m, nil) }

const patience = 30 * time.Second

var (
	quiet     = slog.New(slog.DiscardHandler)
	deadTopic = space.Topic(names.DeadLetters("billing", "order"))
)

// A site is a cluster on which the service billing has given up some orders.
type site struct {
	*testbed.Cluster
	t        *testing.T
	payloads []string // of the dead letters, sorted
}

func newSite(t *testing.T, nodes, letters int, flags ...string) *site {
	t.Parallel()
	s := &site{Cluster: testbed.NewCluster(t, nodes, flags...), t: t}
	billing := s.serve(func(context.Context, colony.Message) ([]byte, error) {
		return nil, colony.Permanent(errors.New("declined"))
	})
	for i := range letters {
		s.payloads = append(s.payloads, strconv.Itoa(1000+i))
		require.NoError(t, billing.Publish(t.Context(), colony.Message{ContentType: "order", Payload: []byte(s.payloads[i])}))
	}
	s.await(deadTopic, letters)
	s.await(names.Twin(deadTopic), letters)
	require.NoError(t, billing.Shutdown(t.Context()))
	return s
}

func (s *site) serve(f colony.Func) *colony.Service {
	service, err := colony.Open(s.t.Context(), colony.Config{Name: "billing", Namespace: string(space), Lookupd: []string{s.Lookupd()}, Logger: quiet})
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = service.Shutdown(context.Background()) })
	require.NoError(s.t, service.Handle("order", f))
	return service
}

// held returns the number of messages of a topic on the running nodes, and a node that has some.
func (s *site) held(topic string) (total int, holder *testbed.Server) {
	for _, node := range s.Nodes() {
		if !node.Running() {
			continue
		}
		for _, stats := range testbed.Stats(s.t, node.HTTP) {
			for _, c := range stats.Channels {
				if n := stats.Depth + c.Depth + c.InFlight; stats.Name == topic && n > 0 {
					total, holder = total+n, node
				}
			}
		}
	}
	return total, holder
}

// await waits until a topic has so many messages, and returns a node that has some.
func (s *site) await(topic string, want int) (holder *testbed.Server) {
	s.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(10 * time.Millisecond) {
		total, holder := s.held(topic)
		if total == want {
			return holder
		}
		require.True(s.t, time.Now().Before(deadline), "%s has %d messages, not %d", topic, total, want)
	}
}

func (s *site) post(node *testbed.Server, path string) {
	resp, err := http.Post("http://"+node.HTTP+path, "", nil)
	require.NoError(s.t, err)
	resp.Body.Close()
	require.Equal(s.t, http.StatusOK, resp.StatusCode, path)
}

func (s *site) join() *Client {
	c, err := Join(s.t.Context(), Config{Config: broker.Config{Lookupd: []string{s.Lookupd()}, Logger: quiet}, Namespace: string(space), Timeout: patience})
	require.NoError(s.t, err)
	return c
}

// command does what each run of the command line does first.
func (s *site) command(use func(*Client, *Survey)) {
	c := s.join()
	defer c.Close()
	survey := c.Survey(s.t.Context(), Filter{})
	require.NoError(s.t, survey.Err)
	use(c, survey)
}

// awaitUnlisted waits until nsqlookupd has noticed that a node has gone.
func (s *site) awaitUnlisted() {
	require.Eventually(s.t, func() bool {
		c := s.join()
		defer c.Close()
		return c.Survey(s.t.Context(), Filter{}).Err == nil
	}, patience, 10*time.Millisecond)
}

func (s *site) report() (r Report) {
	s.command(func(_ *Client, survey *Survey) { r = survey.Report() })
	return r
}

func (s *site) list() (payloads []string) {
	s.command(func(c *Client, survey *Survey) {
		for _, q := range survey.DeadLetters(Filter{Service: "billing"}) {
			o, err := c.List(s.t.Context(), q, Selection{}, func(messages []Message) error {
				for _, m := range messages {
					assert.Equal(s.t, "declined", m.Reason)
					payloads = append(payloads, string(m.Payload))
				}
				return nil
			})
			require.NoError(s.t, err)
			assert.Zero(s.t, o.Missed)
		}
	})
	slices.Sort(payloads)
	return payloads
}

func (s *site) purge() (o Outcome) {
	s.command(func(c *Client, survey *Survey) {
		var err error
		o, err = c.Purge(s.t.Context(), survey.DeadLetters(Filter{})[0], Selection{}, func(int) {})
		require.NoError(s.t, err)
	})
	return o
}

func TestListedDeadLettersSurviveTheKillOfTheirNSQD(t *testing.T) {
	s := newSite(t, 3, 40)
	for _, node := range s.Nodes() {
		node.Restart() // A clean stop moves the letters to disk.
	}
	assert.Equal(t, s.payloads, s.list(), "originals and copies are all there")

	victim := s.await(deadTopic, 40)
	victim.Kill()
	s.awaitUnlisted()
	assert.Equal(t, s.payloads, s.list(), "the node is gone")
	sub := s.report().Services[0].Consumes[0]
	assert.Equal(t, 40, sub.DeadLetters+sub.DeadUnpaired)
	victim.Start()
	assert.Equal(t, s.payloads, s.list(), "the node is back")

	var mu sync.Mutex
	var handled []string
	s.command(func(c *Client, survey *Survey) {
		o, err := c.Replay(t.Context(), survey.DeadLetters(Filter{})[0], Selection{}, false, func(int) {})
		require.NoError(t, err)
		assert.Equal(t, 40, o.Done)
	})
	private := space.Private("billing", "order")
	s.await(names.Twin(deadTopic), 0)
	s.await(names.Twin(private), 40)
	s.await(private, 40)
	assert.Equal(t, Count{Waiting: 40}, s.report().Services[0].Consumes[0].Backlog, "copies are no backlog")
	s.serve(func(_ context.Context, m colony.Message) ([]byte, error) {
		mu.Lock()
		defer mu.Unlock()
		handled = append(handled, string(m.Payload))
		return nil, nil
	})
	s.await(private, 0)
	s.await(names.Twin(private), 0)
	mu.Lock()
	defer mu.Unlock()
	assert.ElementsMatch(t, s.payloads, handled)
	assert.Empty(t, s.list())
}

func TestPurgedLettersDoNotComeBack(t *testing.T) {
	s := newSite(t, 2, 5)
	holder := s.await(deadTopic, 5)
	assert.Equal(t, Outcome{Done: 5}, s.purge())
	holder.Restart()
	assert.Empty(t, s.list())
}

func TestTheCopiesOfEmptiedLettersAreNotListedAndDoNotComeBack(t *testing.T) {
	s := newSite(t, 2, 5)
	holder := s.await(deadTopic, 5)
	s.post(holder, "/channel/empty?channel="+names.DeadChannel+"&topic="+deadTopic)
	assert.Empty(t, s.list())
	holder.Restart()
	assert.Empty(t, s.list())
}

func TestPurgeCountsWhatAStoppedNSQDMayHave(t *testing.T) {
	t.Parallel()
	for topic, want := range map[string]Outcome{
		deadTopic:             {Done: 5, OriginalOutOfReach: 5},
		names.Twin(deadTopic): {Done: 5, CopyNotFound: 5},
	} {
		t.Run(topic, func(t *testing.T) {
			s := newSite(t, 2, 5)
			s.await(topic, 5).Stop()
			s.awaitUnlisted()
			r := s.report()
			assert.True(t, r.OneUsableNode)
			assert.True(t, r.Services[0].Consumes[0].SingleCopy)
			assert.Equal(t, want, s.purge())
		})
	}
}

func TestAnInterruptedReplayRemovesTheCopiesOfWhatItSent(t *testing.T) {
	s := newSite(t, 2, 30, "--max-rdy-count=4")
	s.await(deadTopic, 30).Restart()
	var o Outcome
	s.command(func(c *Client, survey *Survey) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var err error
		o, err = c.Replay(ctx, survey.DeadLetters(Filter{})[0], Selection{}, false, func(int) { cancel() })
		require.ErrorIs(t, err, context.Canceled)
	})
	assert.Less(t, o.Done, 30)
	s.await(names.Twin(deadTopic), 30-o.Done)
	assert.Len(t, s.list(), 30-o.Done)
}

func TestTwinsWithoutTheirTopicsAreListedAndRetired(t *testing.T) {
	s := newSite(t, 2, 3)
	holder := s.await(deadTopic, 3)
	s.command(func(c *Client, _ *Survey) {
		for _, topic := range []string{deadTopic, space.Topic("order"), space.Private("billing", "order")} {
			require.NoError(t, c.cluster.Delete(t.Context(), topic, ""))
		}
	})
	holder.Restart()
	assert.Equal(t, s.payloads, s.list())
	r := s.report()
	assert.Empty(t, r.Other)
	assert.Equal(t, []*Subscription{{ContentType: "order", DeadCopies: 3, DeadUnpaired: 3}}, r.Services[0].Consumes)

	s.command(func(c *Client, survey *Survey) {
		queues, err := survey.QueuesToRetire(Filter{Service: "billing"})
		require.NoError(t, err)
		for _, q := range queues {
			require.NoError(t, c.Remove(t.Context(), q))
		}
	})
	assert.Empty(t, s.report().Services)
}

func TestReportNamesAnNSQDWhoseDiskFails(t *testing.T) {
	s := newSite(t, 2, 0)
	want := map[string]bool{}
	// Without a memory queue, the client cannot even attach to the node.
	for _, memory := range []int{0, 1000} {
		dir := filepath.Join(t.TempDir(), "disk")
		require.NoError(t, os.Mkdir(dir, 0o700))
		node := s.AddNode("--data-path="+dir, "--mem-queue-size="+strconv.Itoa(memory))
		want[node.HTTP] = true
		testbed.CreateChannel(t, node.HTTP, "filler", "filler")
		require.NoError(t, os.Rename(dir, dir+".gone"))
		for i := 0; memory > 0 && i <= memory; i++ {
			testbed.Pub(t, node.HTTP, "filler", []byte("x"))
		}
	}
	c := s.join()
	defer c.Close()
	require.EventuallyWithT(t, func(collect *assert.CollectT) {
		r, got := c.Survey(t.Context(), Filter{}).Report(), map[string]bool{}
		for _, disk := range r.FailedDisks {
			got[disk.NSQD] = strings.Contains(disk.Error, "no such file or directory")
		}
		assert.Equal(collect, want, got)
		assert.False(collect, r.OneUsableNode)
	}, patience, 10*time.Millisecond)
}

func TestTheReportNamesAServiceThatWritesOneCopy(t *testing.T) {
	s := &site{Cluster: testbed.NewCluster(t, 2), t: t}
	for name, copies := range map[string]int{"careful": 0, "hasty": 1} {
		service, err := colony.Open(t.Context(), colony.Config{Name: name, Lookupd: []string{s.Lookupd()}, Namespace: string(space), Copies: copies})
		require.NoError(t, err)
		defer service.Shutdown(t.Context()) //nolint:errcheck // it has nothing to drain
	}
	services := s.report().Services
	assert.Equal(t, []bool{false, true}, []bool{services[0].OneCopy, services[1].OneCopy})
}

func TestABacklogThatExistsOnlyAsCopiesIsReported(t *testing.T) {
	s := newSite(t, 2, 0)
	shop, err := colony.Open(t.Context(), colony.Config{Name: "shop", Namespace: string(space), Lookupd: []string{s.Lookupd()}, Logger: quiet})
	require.NoError(t, err)
	require.NoError(t, shop.Publish(t.Context(), colony.Message{ContentType: "order"}))
	require.NoError(t, shop.Shutdown(t.Context()))
	assert.Zero(t, s.report().Services[0].Consumes[0].Unpaired)

	s.await(space.Topic("order"), 1).Kill()
	s.awaitUnlisted()

	orders := s.report().Services[0].Consumes[0]
	assert.Zero(t, orders.Backlog.Total())
	assert.Equal(t, 1, orders.Unpaired)
}
