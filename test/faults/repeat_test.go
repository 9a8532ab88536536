package faults

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
	"github.com/colonymq/colony/internal/wire"
)

func TestResetsNeitherRepeatNorGiveUpASlowEvent(t *testing.T) {
	t.Parallel()
	w, link := newWorld(t, 1), testbed.NewLink(t)
	app, sender := w.open("app", through(link)), w.open("sender")
	runs := app.handle("job", taking(3*time.Second), colony.Retry(2, soon))
	jobs := numbered("job", 20)
	sender.publish(jobs[:10]...)
	sender.publishSingly(jobs[10:]...)
	runs.await(len(jobs))

	resetEvery(link, 2*time.Second, 7)
	w.awaitDrained("app")
	app.stop()
	assert.Equal(t, once(jobs...), runs.attempts())
	w.assertNoDeadLetters("app", "job")
}

func TestResetsNeitherRepeatNorGiveUpASlowPlainMessage(t *testing.T) {
	each(t, map[string]time.Duration{
		"finished before it comes again": 3 * time.Second,
		"running when it comes again":    redelivery + time.Second,
	}, func(t *testing.T, duration time.Duration) {
		w, link := newWorld(t, 1), testbed.NewLink(t)
		app := w.open("app", through(link))
		runs := app.handle("job", taking(duration), colony.Retry(2, soon))
		jobs := numbered("job", 5)
		for _, m := range jobs {
			testbed.Pub(t, w.Node(0).HTTP, "job", m.Payload)
		}
		runs.await(len(jobs))

		resetEvery(link, 2*time.Second, 7)
		w.awaitDrained("app")
		app.stop()
		assert.Equal(t, once(jobs...), runs.attempts())
		w.assertNoDeadLetters("app", "job")
	})
}

func TestResetsRepeatNothingThatAnIdleConsumeHasRead(t *testing.T) {
	t.Parallel()
	w, link := newWorld(t, 1), testbed.NewLink(t)
	app, jobs := w.open("app", through(link)), numbered("job", 50)
	runs := app.consume("job", nil, colony.Retry(2, soon))
	w.open("sender").publish(jobs...)
	runs.await(len(jobs))

	resetEvery(link, 2*time.Second, 5)
	time.Sleep(redelivery) // nsqd never drains, since the last event stays unfinished
	app.stop()
	assert.Equal(t, len(jobs), len(runs.all()), "runs")
	w.assertNoDeadLetters("app", "job")
}

func TestAKillRepeatsOnlyTheLastEventThatAnIdleConsumeHasRead(t *testing.T) {
	t.Parallel()
	const total, idle = 50, 3 * time.Second
	w := newWorld(t, 1)
	victim := w.spawn(worker{name: "app", consume: true})
	w.open("sender").publish(numbered("job", total)...)
	eventually(t, func(t *assert.CollectT) { assert.Len(t, finishedBy(victim), total) })
	time.Sleep(idle)
	victim.Kill()

	runs := w.open("app").handle("job", nil)
	runs.await(1)
	w.awaitDrained("app")
	assert.Equal(t, finishedBy(victim)[total-1:], slices.Sorted(maps.Keys(runs.attempts())))
}

func TestAKillRepeatsAboutASecondOfWork(t *testing.T) {
	t.Parallel()
	const total, beforeKill, perSecond = 1000, 850, 100
	w := newWorld(t, 1)
	victim := w.spawn(worker{name: "app", serial: true})
	var jobs []colony.Message
	for i := range total {
		jobs = append(jobs, event("job", fmt.Sprint("nap ", i)))
	}
	w.open("sender").publish(jobs...)
	eventually(t, func(t *assert.CollectT) { assert.GreaterOrEqual(t, len(finishedBy(victim)), beforeKill) })
	victim.Kill()

	runs := w.open("app").handle("job", nil)
	w.awaitDrained("app")
	ran, repeated := runs.attempts(), 0
	for _, payload := range finishedBy(victim) {
		repeated += len(ran[payload])
		ran[payload] = append(ran[payload], 1)
	}
	assert.Equal(t, total, len(ran), "events that ran")
	assert.LessOrEqual(t, repeated, 2*perSecond, "finished events that ran again")
}

func TestAPublishWhoseAnswerIsLostRunsOnce(t *testing.T) {
	each(t, map[string]bool{"finished": false, "still running": true}, func(t *testing.T, running bool) {
		// Of so many second copies, some reach the replica that did not get the first.
		const total = 8
		w, board, runs := newWorld(t, 2), new(switchboard), &journal{t: t}
		work, finish := gated(t, echo)
		if !running {
			finish()
		}
		for range 2 {
			require.NoError(t, w.open("app").Handle("job", runs.record(work)))
		}
		sender := w.open("sender", switched(board))

		var jobs []colony.Message
		for i := range total {
			payload := fmt.Sprint("unanswered job ", i)
			m := event("job", payload)
			jobs = append(jobs, m)
			board.deafen(payload)
			published := background(func() error { return sender.Emit(m) })
			eventually(t, func(t *assert.CollectT) { assert.NotEmpty(t, runs.attempts()[payload]) })
			require.True(t, board.cutDeaf())
			require.NoError(t, receive(t, published))
		}
		finish()
		sender.stop()
		w.awaitDrained("app")
		assert.Equal(t, once(jobs...), runs.attempts())
	})
}

func TestResetsAndThenARollingDeployRepeatNothing(t *testing.T) {
	t.Parallel()
	w, link, runs := newWorld(t, 2), testbed.NewLink(t), newTally(t)
	replica := func(settings ...setting) *instance {
		s := w.open("app", settings...)
		require.NoError(t, s.Handle("job", runs.count(taking(500*time.Millisecond))))
		return s
	}
	old, sender := []*instance{replica(through(link)), replica()}, w.open("sender")
	traffic, stopTraffic := context.WithCancel(within(t, patience))
	defer stopTraffic()
	total := 0
	sent := background(func() (err error) {
		for ; err == nil && traffic.Err() == nil; total++ {
			err = sender.Emit(event("job", fmt.Sprint(total)))
			time.Sleep(20 * time.Millisecond)
		}
		return err
	})

	// The old replicas are gone before nsqd delivers again what the last reset
	// left in flight.
	resetEvery(link, time.Second, 3)
	old[0].awaitHealth(true)
	for _, s := range old {
		replica()
		s.stop()
	}
	stopTraffic()
	require.NoError(t, receive(t, sent))
	runs.await(total)
	w.awaitDrained("app")
	runs.assertOnce(total)
}

// Otherwise nsqd would stop delivering as soon as the RDY count fell to 1.
func TestAConnectionIsReplacedIfNSQDReadsAMessageTwiceFromItsDisk(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	app := w.open("app")
	app.handle("job", nil)
	app.stop()
	// While a retry waits in flight for its time, its link takes one more message.
	retry := wire.Bundle{Records: [][]byte{(&wire.Envelope{Payload: []byte("0")}).Record()}}
	retry.Hops, retry.Due = 1, wire.Nanos(time.Now().Add(3*time.Second))
	testbed.Pub(t, w.Node(0).HTTP, "job", retry.Encode())
	eventually(t, func(t *assert.CollectT) { assert.Equal(t, 1, w.channel(t, "app").Messages) })
	w.Node(0).Stop()
	w.Node(0).RepeatQueued("job", "app", 2)
	w.Node(0).Start()

	app = w.open("app")
	runs := app.tally("job", nil)
	eventually(t, func(t *assert.CollectT) { assert.NotEmpty(t, app.log.lines("twice under one ID")) })
	app.publish(event("job", "1"))
	runs.await(2)
	w.awaitDrained("app")
	runs.assertOnce(2)
}
