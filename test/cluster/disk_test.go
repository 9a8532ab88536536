package cluster

import (
	"context"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

const (
	diskFailed    = "cannot write to its disk"
	diskRecovered = "the disk of an nsqd has recovered"
)

// withBacklog starts nodes that have a channel of jobs whose memory is full, so that
// each further job goes to disk.
func withBacklog(t *testing.T, nodes, memory int) *testbed.Cluster {
	c := testbed.NewCluster(t, nodes, "--max-bytes-per-file=2000000", "--mem-queue-size="+strconv.Itoa(memory))
	for _, node := range c.NSQD() {
		testbed.CreateChannel(t, node, "job", "stopped")
		for range memory {
			testbed.Pub(t, node, "job", []byte("x"))
		}
	}
	return c
}

func largeJob() colony.Message { return job(strings.Repeat("x", 50_000)) }

func TestPublishersLeaveANodeWhoseDiskFails(t *testing.T) {
	t.Parallel()
	c := withBacklog(t, 2, 1000)
	client := open(t, "client", through(c))
	client.publish(largeJob())
	full, other := c.Node(0), c.Node(1)
	if jobs(t, other).Messages > jobs(t, full).Messages {
		full, other = other, full
	}

	full.LimitFiles(100_000)
	eventually(t, func(t *assert.CollectT) {
		assert.NoError(t, client.Publish(context.Background(), largeJob()))
		assert.NotEmpty(t, client.log.with(diskFailed))
	})
	before := jobs(t, full).Messages
	for range 20 {
		client.publish(largeJob())
	}
	assert.Equal(t, before, jobs(t, full).Messages)
	assert.GreaterOrEqual(t, jobs(t, other).Messages, 1020)
	assert.NoError(t, client.Health())

	full.LimitFiles(0)
	client.log.await(t, diskRecovered, 1)
	client.publish(largeJob())
	assert.Greater(t, jobs(t, full).Messages, before)
	require.Len(t, client.log.with(diskFailed), 1)
	assert.Contains(t, client.log.with(diskFailed)[0], full.HTTP)
}

func TestPublishersFailWithTheReasonWhileNoDiskWorks(t *testing.T) {
	t.Parallel()
	for name, memory := range map[string]int{"a channel's write fails": 1000, "a topic's write fails": 0} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := withBacklog(t, 1, memory)
			client := open(t, "client", through(c))
			refused := func(t require.TestingT) {
				err := client.Publish(context.Background(), largeJob())
				require.ErrorContains(t, err, c.Node(0).HTTP+" "+diskFailed)
				require.ErrorContains(t, err, "file too large")
				require.ErrorContains(t, client.Health(), diskFailed)
			}

			c.Node(0).LimitFiles(100_000)
			eventually(t, func(t *assert.CollectT) { refused(t) })

			// The node stays unused through a test of its disk, although small writes succeed.
			for end := time.Now().Add(4 * time.Second); time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
				testbed.Pub(t, c.Node(0).HTTP, "small", []byte("x"))
				refused(t)
			}

			c.Node(0).LimitFiles(0)
			eventually(t, func(t *assert.CollectT) { assert.NoError(t, client.Health()) })
			client.publish(largeJob())
			assert.Len(t, client.log.with(diskFailed), 1)
		})
	}
}
