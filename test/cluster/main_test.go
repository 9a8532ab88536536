package cluster

import (
	"context"
	"flag"
	"log/slog"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

// patience only ends failing tests.
const patience = 20 * time.Second

func TestMain(m *testing.M) {
	// These tests mostly wait for NSQ's timers, so many can share a core.
	if err := flag.Set("test.parallel", "24"); err != nil {
		panic(err)
	}
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: dialNameServer}
	testbed.Main(m, nil)
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t *testing.T, check func(*assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, check, patience, 20*time.Millisecond)
}

func job(payload string) colony.Message {
	return colony.Message{ContentType: "job", Payload: []byte(payload)}
}

// A journal collects lines: a service's log, or the payloads that it has handled.
type journal struct {
	mu    sync.Mutex
	lines []string
}

func (j *journal) Write(line []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, string(line))
	return len(line), nil
}

// with returns the lines that contain a text.
func (j *journal) with(text string) (lines []string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, line := range j.lines {
		if strings.Contains(line, text) {
			lines = append(lines, line)
		}
	}
	return lines
}

func (j *journal) await(t *testing.T, text string, count int) {
	t.Helper()
	eventually(t, func(t *assert.CollectT) {
		assert.GreaterOrEqual(t, len(j.with(text)), count, "%q in %.300q", text, j.with(""))
	})
}

// An instance is a service that is shut down with the test.
type instance struct {
	*colony.Service
	t   *testing.T
	log *journal
}

func tryOpen(t *testing.T, name string, config colony.Config) (*instance, error) {
	in := &instance{t: t, log: new(journal)}
	config.Name, config.Logger = name, slog.New(slog.NewTextHandler(in.log, nil))
	var err error
	if in.Service, err = colony.Open(within(t, patience), config); err == nil {
		t.Cleanup(func() {
			ctx, cancel := context.WithTimeout(context.Background(), time.Second)
			defer cancel()
			_ = in.Shutdown(ctx) // the test may have left the cluster broken
			if t.Failed() {
				t.Logf("the log of %s:\n%s", name, strings.Join(in.log.with(""), ""))
			}
		})
	}
	return in, err
}

func open(t *testing.T, name string, config colony.Config) *instance {
	t.Helper()
	in, err := tryOpen(t, name, config)
	require.NoError(t, err)
	return in
}

// work handles jobs by recording and echoing them.
func (in *instance) work() *journal {
	in.t.Helper()
	got := new(journal)
	require.NoError(in.t, in.Handle("job", func(_ context.Context, m colony.Message) ([]byte, error) {
		_, err := got.Write(m.Payload)
		return m.Payload, err
	}))
	return got
}

func (in *instance) publish(m colony.Message) {
	in.t.Helper()
	require.NoError(in.t, in.Publish(within(in.t, patience), m))
}

func (in *instance) call(limit time.Duration) {
	in.t.Helper()
	_, err := in.Call(within(in.t, limit), job("call"))
	require.NoError(in.t, err)
}

func (in *instance) stop() {
	in.t.Helper()
	require.NoError(in.t, in.Shutdown(within(in.t, patience)))
}

func naming(nodes ...*testbed.Server) (config colony.Config) {
	for _, node := range nodes {
		config.NSQD = append(config.NSQD, node.HTTP)
	}
	return config
}

func through(c *testbed.Cluster) colony.Config { return colony.Config{Lookupd: []string{c.Lookupd()}} }

// jobs returns the statistics of the jobs' topic on a node.
func jobs(t require.TestingT, node *testbed.Server) testbed.TopicStats {
	for _, topic := range testbed.Stats(t, node.HTTP) {
		if topic.Name == "job" {
			return topic
		}
	}
	return testbed.TopicStats{}
}
