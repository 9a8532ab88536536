package faults

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nsqio/go-nsq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/testbed"
)

// backlog publishes jobs from several senders, so that they are on several nodes. It
// returns once there are copies of them.
func (w *world) backlog(total int) {
	w.t.Helper()
	for part := range slices.Chunk(numbered("job", total), total/4) {
		sender := w.open("sender")
		for group := range slices.Chunk(part, 10) {
			sender.publish(group...)
		}
		sender.stop()
	}
	copies := 0
	for _, node := range w.Nodes() {
		copies += count(w.t, node, names.MayBeTwin)
	}
	require.GreaterOrEqual(w.t, copies, total/10)
}

func TestALoneReplicaThatIsRedeployedOverABacklogRepeatsNothing(t *testing.T) {
	t.Parallel()
	const total = 4000
	w, runs := newWorld(t, 3), newTally(t)
	start := func() *instance {
		app := w.open("app")
		require.NoError(t, app.Handle("job", runs.count(taking(2*time.Millisecond)), colony.Concurrency(4)))
		return app
	}
	start().stop()
	w.backlog(total)

	for _, reached := range []int{total / 4, total / 2} {
		app := start()
		eventually(t, func(t *assert.CollectT) {
			missing, _ := runs.below(total)
			assert.LessOrEqual(t, missing, total-reached)
		})
		app.stop()
	}
	start()
	runs.await(total)
	w.awaitDrained("app")
	runs.assertOnce(total)
}

func TestARollingRestartOfAllNodesWithABacklogRepeatsNothing(t *testing.T) {
	t.Parallel()
	const total = 2000
	w := newWorld(t, 3)
	stalled, resume := gated(t, echo)
	app := w.open("app")
	runs := app.tally("job", stalled, colony.Concurrency(4))
	w.backlog(total)

	w.restartInTurn(app)
	resume()
	runs.await(total)
	w.awaitDrained("app")
	runs.assertOnce(total)
}

func TestAGoNSQConsumerSeesNoCopy(t *testing.T) {
	t.Parallel()
	const total = 400
	w := newWorld(t, 3)
	var bundles atomic.Int64
	consumer, err := nsq.NewConsumer("job", "audit", nsq.NewConfig())
	require.NoError(t, err)
	consumer.SetLogger(nil, nsq.LogLevelError)
	consumer.ChangeMaxInFlight(100)
	consumer.AddHandler(nsq.HandlerFunc(func(*nsq.Message) error { bundles.Add(1); return nil }))
	t.Cleanup(func() { consumer.Stop(); <-consumer.StopChan })
	for _, node := range w.Nodes() {
		require.NoError(t, consumer.ConnectToNSQD(node.TCP))
		eventually(t, func(t *assert.CollectT) {
			assert.True(t, slices.ContainsFunc(testbed.Stats(t, node.HTTP), func(s testbed.TopicStats) bool { return len(s.Channels) > 0 }))
		})
	}
	runs := w.open("app").tally("job", nil)
	w.backlog(total)

	runs.await(total)
	w.awaitDrained("app")
	w.awaitDrained("audit")
	runs.assertOnce(total)
	assert.EqualValues(t, count(t, w.Node(0), isJob)+count(t, w.Node(1), isJob)+count(t, w.Node(2), isJob), bundles.Load())
}

// operate does to a service's channel, on every node, what nsqadmin's buttons do.
func (w *world) operate(verb, topic, channel string) {
	w.t.Helper()
	for _, nsqd := range w.nsqd() {
		w.operateOn(nsqd, verb, topic, channel)
	}
}

func TestWhatAnOperatorHasEmptiedDoesNotComeBack(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 2)
	first := w.open("app")
	first.handle("job", nil)
	first.stop()
	w.backlog(200)

	w.operate("empty", "job", "app")
	runs := w.open("app").handle("job", nil)
	w.awaitDrained("app")
	assert.Empty(t, runs.all())
}

func TestTheCopiesOfAPausedChannelAreKept(t *testing.T) {
	t.Parallel()
	const total = 200
	w := newWorld(t, 2)
	runs := w.open("app").tally("job", nil)
	w.operate("pause", "job", "app")
	w.awaitFlags(true)
	w.backlog(total)
	time.Sleep(3 * w.waits.Drained)

	w.Node(0).Kill()
	time.Sleep(w.waits.Gone + 2*w.waits.Drained)
	missing, _ := runs.below(total)
	assert.Equal(t, total, missing, "jobs that have not run during the pause")

	w.operate("unpause", "job", "app")
	runs.await(total)
}

func TestADelayThatNSQDIgnoresCostsFewPublishes(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1, "--max-req-timeout=0")
	ran := make(chan time.Time, 1)
	w.open("app").handle("job", func(context.Context, colony.Message) ([]byte, error) {
		ran <- time.Now()
		return nil, nil
	})
	m := event("job", "late")
	m.NotBefore = time.Now().Add(time.Second)
	w.open("sender").publish(m)

	assert.False(t, receive(t, ran).Before(m.NotBefore))
	assert.LessOrEqual(t, w.channel(t, "app").Messages, 3)
}

func TestARollingRestartAndThenARedeployRepeatNothing(t *testing.T) {
	t.Parallel()
	const total, size = 240, 100 << 10 // more than the collectors hold
	w, runs := newWorld(t, 3), newTally(t)
	stalled, resume := gated(t, taking(5*time.Millisecond))
	app := w.open("app")
	require.NoError(t, app.Handle("job", runs.count(stalled), colony.Concurrency(1)))
	for part := range 4 {
		sender := w.open("sender")
		for i := range total / 4 {
			sender.publish(padded("job", 4*i+part, size))
		}
	}
	w.restartInTurn(app)

	resume()
	eventually(t, func(t *assert.CollectT) {
		missing, _ := runs.below(total)
		assert.Less(t, missing, total/2)
	})
	app.stop()
	require.NoError(t, w.open("app").Handle("job", runs.count(nil)))
	runs.await(total)
	w.awaitDrained("app")
	runs.assertOnce(total)
}

// restartInTurn restarts each node cleanly, and waits until an instance uses it again.
func (w *world) restartInTurn(s *instance) {
	w.t.Helper()
	for _, node := range w.Nodes() {
		recovered := len(s.log.lines("nsqd has recovered"))
		node.Restart()
		eventually(w.t, func(t *assert.CollectT) { assert.Greater(t, len(s.log.lines("nsqd has recovered")), recovered) })
	}
}

func TestAnEventThatOutlastsItsBundleSurvivesTheLossOfAnyNodeWithItsReplica(t *testing.T) {
	each(t, map[string]int{"the first": 0, "the second": 1}, func(t *testing.T, lost int) {
		w := newWorld(t, 2)
		victim := w.spawn(worker{name: "app"})
		w.senderVia(w.Node(0)).publish(event("job", "a"), event("job", "hang"), event("job", "b"))
		victim.WaitLine("start hang")
		time.Sleep(3 * w.waits.Drained) // the checkpoint has taken the bundle's place

		victim.Kill()
		w.Node(lost).Kill()
		runs := w.open("app").handle("job", nil)
		eventually(t, func(t *assert.CollectT) { assert.NotEmpty(t, runs.attempts()["hang"]) })
	})
}
