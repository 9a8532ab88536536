package faults

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

func TestAMulticastConsumeThatIsCalledAgainMissesNothing(t *testing.T) {
	t.Parallel()
	const total = 600
	w, runs := steadyWorld(t), newTally(t)
	app, sender := w.open("app"), w.open("sender")
	w.open("app").handle("news", nil, colony.Broadcast()) // without a channel, the topic would keep the events
	app.consume("news", runs.count(func(_ context.Context, m colony.Message) ([]byte, error) {
		if m.Attempt == 1 && len(m.Payload) == 3 && m.Payload[1] == '0' && m.Payload[2] == '0' {
			return nil, errFlaky // which ends the Consume
		}
		return nil, nil
	}), colony.Broadcast(), colony.Retry(2, soon))

	for _, m := range numbered("news", total) {
		sender.publish(m)
		time.Sleep(2 * time.Millisecond)
	}
	runs.awaitOnce(total, sender, app)
}

func TestAnEventDoesNotWaitForAnotherOfItsBundleThatAReplicaHolds(t *testing.T) {
	t.Parallel()
	w, link := newWorld(t, 1), testbed.NewLink(t)
	stuck := w.open("app", through(link)).handle("job", untilCancelled, colony.Concurrency(1))
	other := w.open("app")
	w.open("sender").publish(numbered("job", 10)...)
	stuck.await(1)
	runs := other.consume("job", nil) // it holds the last one that it has read
	runs.await(9)

	link.Cut()
	runs.await(10)
}

func TestASendersShutdownWaitsForNSQIfAReceiverLacksItsEvent(t *testing.T) {
	t.Parallel()
	w, receiving, sending := newWorld(t, 1), testbed.NewLink(t), testbed.NewLink(t)
	app, sender := w.open("app", through(receiving)), w.open("sender", through(sending))
	runs := app.handle("news", nil)

	receiving.Freeze()
	sender.publish(direct(event("news", "only"), app))
	sending.Cut()
	reset(receiving)
	time.AfterFunc(lease+time.Second, sending.Heal)
	sender.stop()
	runs.await(1)
}

func TestACancelledShutdownStillMakesDeadLettersOfALargeBacklog(t *testing.T) {
	long(t)
	const total, size = 3000, 16 << 10
	w := newWorld(t, 1)
	app, sender := w.open("app"), w.open("sender")
	types := []string{"a", "b", "c"}
	for _, contentType := range types {
		require.NoError(t, app.Handle(contentType, untilCancelled, colony.Broadcast()))
		for i := range total {
			sender.publish(padded(contentType, i, size))
		}
	}
	sender.stop()

	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, app.Shutdown(cancelled), context.Canceled)
	undertaker := w.open("undertaker")
	for _, contentType := range types {
		undertaker.tally(colony.DeadLetters("app", contentType), nil).await(total)
	}
}

func TestShutdownSaysHowManyEventsItCouldNotSave(t *testing.T) {
	t.Parallel()
	w, link := newWorld(t, 1), testbed.NewLink(t)
	app, sender := w.open("app", through(link)), w.open("sender")
	app.handle("news", nil, colony.Broadcast())
	m := event("news", "late")
	m.NotBefore = time.Now().Add(time.Hour)
	sender.publish(m)
	sender.stop()

	link.Cut()
	assert.ErrorContains(t, app.stopWithin(time.Second), "1 multicast or direct events are lost")
}

func TestAMulticastRetryThatFallsDueDuringShutdownRuns(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	app := w.open("app")
	retried := make(chan struct{})
	runs := app.handle("news", func(_ context.Context, m colony.Message) ([]byte, error) {
		switch {
		case string(m.Payload) == "slow":
			<-retried
		case m.Attempt == 1:
			return nil, errFlaky
		default:
			close(retried)
		}
		return nil, nil
	}, colony.Broadcast(), colony.Retry(2, time.Second))
	w.open("sender").publish(event("news", "slow"), event("news", "flaky"))
	runs.await(2)

	app.stop()
	w.assertNoDeadLetters("app", "news")
}
