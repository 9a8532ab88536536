package cluster

import (
	"context"
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/testbed"
)

// behindOneName starts three nsqlookupd and an nsqd. The name has an address for each
// nsqlookupd, and by itself leads to the first, as it does for a net.Dialer.
func behindOneName(t *testing.T, name string) (lookupds []*testbed.Server, config colony.Config) {
	c := testbed.NewCluster(t, 0)
	lookupds = []*testbed.Server{c.LookupdServer(), c.AddLookupd(), c.AddLookupd()}
	n := newNetwork(c.AddNode())
	var ips []string
	for i, lookupd := range lookupds {
		ips = append(ips, fmt.Sprint("127.0.8.", i+1))
		n.route(ips[i]+":4161", lookupd.HTTP)
	}
	n.route(name+":4161", lookupds[0].HTTP)
	records.Store(name, ips)
	return lookupds, colony.Config{Lookupd: []string{name}, Dial: n.dial}
}

func TestOpenWorksWhileOneNSQLookupdBehindANameIsEmpty(t *testing.T) {
	t.Parallel()
	lookupds, config := behindOneName(t, "empty.test")
	lookupds[0].Restart()

	started := time.Now()
	open(t, "worker", config)

	assert.Less(t, time.Since(started), 10*time.Second, "nsqd registers again after 15 s")
}

func TestAChannelIsDeletedFromEveryNSQLookupdBehindAName(t *testing.T) {
	t.Parallel()
	lookupds, config := behindOneName(t, "retire.test")
	worker := open(t, "worker", config)
	worker.work()
	worker.stop()
	for _, lookupd := range lookupds {
		eventually(t, func(t *assert.CollectT) { assert.Contains(t, testbed.LookupdTopics(t, lookupd.HTTP)["job"], "worker") })
	}

	// This is how the command line retires a service.
	c, err := broker.New(broker.Config{Lookupd: config.Lookupd, Dial: config.Dial, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	c.Start()
	defer c.Close()
	eventually(t, func(t *assert.CollectT) { assert.NoError(t, c.Err()) })
	require.NoError(t, c.Delete(t.Context(), "job", "worker"))

	for _, lookupd := range lookupds {
		assert.Empty(t, testbed.LookupdTopics(t, lookupd.HTTP)["job"])
	}
}

// twoLookupds starts an nsqd with two nsqlookupd, and returns one of those.
func twoLookupds(t *testing.T) (*testbed.Server, colony.Config) {
	c := testbed.NewCluster(t, 0)
	second := c.AddLookupd()
	c.AddNode()
	return second, colony.Config{Lookupd: []string{second.HTTP, c.Lookupd()}}
}

func TestOpenIsOnlySlowWhileAnNSQLookupdIsFrozen(t *testing.T) {
	t.Parallel()
	lookupd, config := twoLookupds(t)
	open(t, "worker", config).work()
	lookupd.Freeze()

	started := time.Now()
	client := open(t, "client", config)

	assert.Less(t, time.Since(started), 9*time.Second, "nsqd takes 5 s to create the inbox")
	client.call(3 * time.Second)
	assert.Empty(t, client.log.with("nsqd is unavailable"))
}

func TestRunningInstancesGoOnWhileAnNSQLookupdIsFrozen(t *testing.T) {
	t.Parallel()
	lookupd, config := twoLookupds(t)
	worker, client := open(t, "worker", config), open(t, "client", config)
	worker.work()
	require.NoError(t, worker.Cache().Set(t.Context(), "key", []byte("value"), 0))
	link, cut := testbed.NewLink(t), config
	cut.Dial = link.Dial
	doomed := open(t, "doomed", cut)
	require.NoError(t, doomed.Handle("note", func(context.Context, colony.Message) ([]byte, error) { return nil, nil }))
	lookupd.Freeze()
	worker.log.await(t, "nsqlookupd is unavailable", 1)

	// Each of these has nsqd create a topic: a new one, and the inbox of a dead instance.
	link.Cut()
	for i := range 20 {
		started := time.Now()
		worker.publish(colony.Message{ContentType: fmt.Sprint("new-", i)})
		_ = worker.Publish(within(t, 100*time.Millisecond), colony.Message{ContentType: "note", ToName: doomed.Name, ToID: doomed.ID})
		client.call(3 * time.Second)
		_, ok, err := worker.Cache().Get(t.Context(), "key")
		require.NoError(t, err)
		require.True(t, ok, "the cache is kept")
		require.Less(t, time.Since(started), 3*time.Second)
	}
	assert.Empty(t, worker.log.with("nsqd is unavailable"))
}
