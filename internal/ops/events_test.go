package ops

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/backlog"
	"github.com/colonymq/colony/internal/testbed"
)

// orders returns what ls shows of billing's orders.
func (s *site) orders() (sub *Subscription) {
	s.command(func(c *Client, survey *Survey) {
		c.CountEvents(s.t.Context(), survey)
		sub = survey.Report().Services[0].Consumes[0]
	})
	return sub
}

// shop publishes orders from an instance that then stops.
func (s *site) shop(calls, each int, notBefore time.Time) {
	shop, err := colony.Open(s.t.Context(), colony.Config{Name: "shop", Namespace: string(space), Lookupd: []string{s.Lookupd()}, Logger: quiet})
	require.NoError(s.t, err)
	orders := make([]colony.Message, each)
	for i := range orders {
		orders[i] = colony.Message{ContentType: "order", NotBefore: notBefore}
	}
	for range calls {
		require.NoError(s.t, shop.Publish(s.t.Context(), orders...))
	}
	require.NoError(s.t, shop.Shutdown(s.t.Context()))
}

func TestABacklogIsCountedInEventsWithoutTouchingIt(t *testing.T) {
	s := newSite(t, 2, 3)
	start := time.Now()
	s.shop(1200, 25, time.Time{})
	published := time.Now()
	for _, node := range s.Nodes() {
		node.Restart()
	}
	var lookers sync.WaitGroup
	for range 3 {
		lookers.Go(func() {
			sub := s.orders()
			assert.Equal(t, 30000, sub.Events.Waiting.Events)
			assert.Equal(t, backlog.Count{Events: 3}, sub.DeadEvents)
			assert.WithinRange(t, sub.Events.Since, start.Add(-time.Second), published)
		})
	}
	lookers.Wait()

	var handled atomic.Int64
	billing := s.serve(func(_ context.Context, m colony.Message) ([]byte, error) {
		if m.Attempt == 1 {
			handled.Add(1)
		}
		return nil, nil
	})
	require.Eventually(t, func() bool { return handled.Load() == 30000 }, patience, 10*time.Millisecond)
	require.NoError(t, billing.Shutdown(t.Context()))

	// Much larger bundles follow, on a paused channel, and then some that are not due.
	s.post(s.Node(1), "/channel/pause?channel=billing&topic="+space.Topic("order"))
	start = time.Now()
	s.shop(20, 1000, time.Time{})
	s.shop(1, 500, time.Now().Add(time.Minute))
	sub := s.orders()
	assert.True(t, sub.Paused)
	assert.InEpsilon(t, 20000, sub.Events.Waiting.Events, 0.1)
	assert.InEpsilon(t, 500, sub.Events.Deferred.Events, 0.1)
	assert.WithinRange(t, sub.Events.Since, start.Add(-time.Millisecond), time.Now())
}

func TestAPublisherThatMayNotSendReportsGoesOnWithoutThem(t *testing.T) {
	t.Parallel()
	auth := testbed.NewAuthServer(t, map[string][]testbed.Authorization{"shop": {
		{Topic: "^(roster|inbox|order)", Channels: []string{".*"}, Permissions: []string{"publish", "subscribe"}},
	}})
	cluster, log := testbed.NewCluster(t, 1, auth.Flag()), new(strings.Builder)
	shop, err := colony.Open(t.Context(), colony.Config{
		Name: "shop", Lookupd: []string{cluster.Lookupd()}, AuthSecret: "shop", Logger: slog.New(slog.NewTextHandler(log, nil)),
	})
	require.NoError(t, err)
	require.NoError(t, shop.Publish(t.Context(), colony.Message{ContentType: "order"}))
	require.NoError(t, shop.Shutdown(t.Context()))
	assert.NotContains(t, log.String(), "level=WARN")
	assert.NotContains(t, testbed.Topics(t, cluster.Node(0).HTTP), backlog.Topic)
}

func TestManyReportsBecomeOneMessage(t *testing.T) {
	t.Parallel()
	s := &site{Cluster: testbed.NewCluster(t, 1, "--max-rdy-count=50"), t: t}
	testbed.CreateChannel(t, s.Node(0).HTTP, space.Topic("order"), "billing")
	s.shop(1, 40, time.Time{})
	for range 100 {
		testbed.Pub(t, s.Node(0).HTTP, backlog.Topic, []byte("{}"))
	}
	assert.Equal(t, backlog.Count{Events: 40}, s.orders().Events.Waiting)
	s.await(backlog.Topic, 1)
}
