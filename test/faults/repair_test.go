package faults

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

func TestAReplicaMissesNothingWhileItsMulticastConnectionToOneNodeIsDown(t *testing.T) {
	t.Parallel()
	w, board := newWorld(t, 2), new(switchboard)
	app, peer, sender := w.open("app", switched(board)), w.open("app"), w.open("sender")
	runs, peerRuns := app.tally("news", nil, colony.Broadcast()), peer.tally("news", nil, colony.Broadcast())
	news := numbered("news", 220)
	node := w.carrier("news", func() { sender.publishSingly(news[:20]...) })
	runs.await(20)

	require.True(t, board.bar(subscription{node.TCP, "news"}))
	sender.publishSingly(news[20:120]...)
	late := w.open("sender")
	late.publishSingly(news[120:]...)
	runs.awaitOnce(len(news), sender, late, app)
	peerRuns.awaitOnce(len(news), peer)
}

func TestAReplicaThatWasOutOfTheRosterGetsWhatItMissed(t *testing.T) {
	t.Parallel()
	w, link, counts := newWorld(t, 1), testbed.NewLink(t), new(counters)
	app, peer, sender := w.open("app", through(link), counted(counts)), w.open("app"), w.open("sender")
	runs, peerRuns := app.tally("news", nil, colony.Broadcast()), peer.tally("news", nil, colony.Broadcast())
	news := numbered("news", 150)
	sender.publishSingly(news[:50]...)
	runs.await(50)

	link.Cut()
	over := time.After(2 * lease)
	sender.publishSingly(news[50:100]...)
	sender.awaitListed(app.ID, false)
	sender.publishSingly(news[100:]...)
	<-over
	link.Heal()

	runs.awaitOnce(len(news), sender, app)
	peerRuns.awaitOnce(len(news), peer)
	assert.Zero(t, counts.of(colony.Dropped))
}

func TestAReplicaThatWasAwayTooLongLogsAndCountsWhatItMissed(t *testing.T) {
	long(t)
	t.Parallel()
	const kept = 30 * time.Second // by a sender, for an instance that is out of the roster
	w, link, counts := newWorld(t, 1), testbed.NewLink(t), new(counters)
	app, sender := w.open("app", through(link), counted(counts)), w.open("sender")
	runs := app.handle("news", nil, colony.Broadcast())
	w.open("app").handle("news", nil, colony.Broadcast()) // without a channel, the topic would keep the events
	sender.publish(event("news", "before"))
	runs.await(1)

	link.Cut()
	sender.awaitListed(app.ID, false)
	sender.publishSingly(numbered("news", 50)...)
	time.Sleep(kept + lease)
	link.Heal()
	app.awaitHealth(true)
	sender.awaitListed(app.ID, true)
	sender.publish(event("news", "after"))

	eventually(t, func(t *assert.CollectT) {
		assert.Equal(t, []int{1}, runs.attempts()["after"], "runs of the event that came afterwards")
		assert.NotEmpty(t, app.log.lines("missed"), "lines in the log")
		assert.Positive(t, counts.of(colony.Dropped), "the count of dropped messages")
	})
}

// killHolding kills a node while it holds what f makes others send to the
// instance behind a link.
func killHolding(node *testbed.Server, link *testbed.Link, f func()) {
	link.Freeze(node.Addrs()...)
	f()
	node.Kill()
	link.Cut(node.Addrs()...) // and with it what had reached the sockets
}

func TestEventsForALiveInstanceOutlastTheKillOfTheirNode(t *testing.T) {
	each(t, multicastAndDirect, func(t *testing.T, c cast) {
		w, link := newWorld(t, 2), testbed.NewLink(t)
		app, sender := w.open("app", through(link)), w.open("sender")
		runs := app.tally("news", nil, c.options...)
		news := c.to(app, numbered("news", 150)...)
		node := w.carrier(c.topic(app, "news"), func() { sender.publishSingly(news[:50]...) })

		killHolding(node, link, func() { sender.publishSingly(news[50:100]...) })
		sender.publishSingly(news[100:]...)
		runs.awaitOnce(len(news), sender, app)
	})
}

func TestAStreamOutlastsTheKillOfItsNode(t *testing.T) {
	t.Parallel()
	const parts, rows = 3, 20
	w, link := newWorld(t, 2), testbed.NewLink(t)
	app, caller := w.open("app"), w.open("caller", through(link))
	next, sent := make(chan struct{}, parts), make(chan error, 2*parts)
	runs := app.handle("query", func(ctx context.Context, m colony.Message) ([]byte, error) {
		for part := range slices.Chunk(numbered("row", parts*rows), rows) {
			select {
			case <-next:
			case <-ctx.Done():
				return nil, ctx.Err()
			}
			var err error
			for _, row := range part {
				err = errors.Join(err, app.Publish(ctx, app.NewResponse(m, "row", row.Payload)))
			}
			sent <- err
		}
		return nil, nil
	})
	sendPart := func() {
		next <- struct{}{}
		require.NoError(t, receive(t, sent))
	}
	got := gather(t, caller, event("query", ""))

	node := w.carrier(caller.inbox(), sendPart)
	killHolding(node, link, sendPart)
	sendPart()

	var want []string
	for _, row := range numbered("row", parts*rows) {
		want = append(want, string(row.Payload))
	}
	assert.Equal(t, want, receive(t, got))
	assert.Len(t, runs.all(), 1)
}

// gather delivers the payloads of a request's responses, and the texts of its
// errors, once it has ended.
func gather(t *testing.T, s *instance, m colony.Message) <-chan []string {
	ctx := within(t, patience-slack)
	return background(func() (got []string) {
		for response, err := range s.Gather(ctx, m) {
			if err != nil {
				got = append(got, err.Error())
			} else {
				got = append(got, string(response.Payload))
			}
		}
		return got
	})
}

func TestASendersShutdownWaitsUntilALiveReceiverHasItsEvents(t *testing.T) {
	each(t, multicastAndDirect, func(t *testing.T, c cast) {
		const total = 50
		w, link := newWorld(t, 1), testbed.NewLink(t)
		app, sender := w.open("app", through(link)), w.open("sender")
		runs := app.tally("news", nil, c.options...)

		link.Freeze()
		sender.publish(c.to(app, numbered("news", total)...)...)
		link.Cut()
		time.AfterFunc(lease/10, link.Heal) // the receiver stays in the roster
		if sender.stop(); len(sender.log.lines("went without a goodbye")) > 0 {
			t.Skip("the machine was too busy for the receiver to reconnect while it counted as live")
		}
		runs.awaitOnce(total, app)
	})
}

func TestDelayedMulticastEventsRunOrBecomeDeadLettersWhenTheirReplicaIsReplaced(t *testing.T) {
	t.Parallel()
	const total = 100
	w, settled := steadyWorld(t), newTally(t)
	old, sender := w.open("app"), w.open("sender")
	require.NoError(t, old.Handle("news", settled.count(nil), colony.Broadcast()))
	news := numbered("news", total)
	for i := range news {
		news[i].NotBefore = time.Now().Add(4 * time.Second)
	}
	sender.publish(news...)

	require.NoError(t, w.open("app").Handle("news", settled.count(nil), colony.Broadcast()))
	old.stop()
	w.open("undertaker").handle(colony.DeadLetters("app", "news"), settled.count(nil))
	settled.await(total)
}

func TestMulticastEventsThatShutdownHasNoTimeForBecomeDeadLetters(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	app, sender := w.open("app"), w.open("sender")
	runs := app.handle("news", untilCancelled, colony.Broadcast(), colony.Concurrency(1))
	news := numbered("news", 100)
	sender.publish(news[:50]...)
	sender.publishSingly(news[50:]...)
	runs.await(1)

	require.ErrorIs(t, app.stopWithin(time.Second), context.DeadlineExceeded)
	letters := w.open("undertaker").tally(colony.DeadLetters("app", "news"), nil)
	letters.awaitOnce(len(news), sender)
}
