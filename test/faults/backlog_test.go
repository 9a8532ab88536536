package faults

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

func TestAFloodOfEventsOutlastsAFailingHandler(t *testing.T) {
	long(t)
	eachAlone(t, multicastAndDirect, func(t *testing.T, c cast) {
		const total, outage = 100_000, 3 * time.Second
		w := newWorld(t, 1)
		app, sender := w.open("app", unlogged), w.open("sender")
		began := sync.OnceValue(time.Now)
		runs := app.tally("news", func(context.Context, colony.Message) ([]byte, error) {
			if time.Since(began()) < outage {
				return nil, errFlaky
			}
			return nil, nil
		}, c.with(colony.Retry(10, outage))...)

		for group := range slices.Chunk(numbered("news", total), 1000) {
			sender.publish(c.to(app, group...)...)
		}
		runs.awaitOnce(total, sender, app)
		w.assertNoDeadLetters("app", "news")
	})
}

// It needs the processor, and so is not parallel.
func TestASlowMulticastHandlerGetsEverySingleEvent(t *testing.T) {
	long(t)
	const total = 40_000
	w := newWorld(t, 1)
	app, sender := w.open("app"), w.open("sender")
	runs := app.tally("news", taking(50*time.Millisecond), colony.Broadcast(), colony.Concurrency(256))
	sender.publishSingly(numbered("news", total)...)
	runs.awaitOnce(total, sender, app)
}

func TestAMulticastBacklogOutlastsARestartOfNSQD(t *testing.T) {
	t.Parallel()
	const total = 3000
	w := newWorld(t, 1)
	app, sender := w.open("app"), w.open("sender")
	stalled, resume := gated(t, echo)
	runs := app.tally("news", stalled, colony.Broadcast())
	sender.publishSingly(numbered("news", total)...)
	w.Node(0).Restart()
	resume()
	runs.awaitOnce(total, sender, app)
}

func TestDirectEventsWaitForAConsumeThatIsBusyAndThenAway(t *testing.T) {
	t.Parallel()
	const total, size, busy, away = 100, 100 << 10, 18 * time.Second, time.Second
	w := newWorld(t, 1)
	app, sender := w.open("app"), w.open("sender")
	runs, live := newTally(t), make(chan struct{})
	first := background(func() error {
		return app.Consume("job", func(ms <-chan colony.Message) error {
			close(live)
			runs.add(<-ms)
			time.Sleep(busy)
			return nil
		})
	})
	receive(t, live)
	var jobs []colony.Message
	for i := range total {
		jobs = append(jobs, direct(padded("job", i, size), app))
	}
	sender.publish(jobs...)

	require.NoError(t, receive(t, first))
	time.Sleep(away)
	app.consume("job", runs.count(nil))
	runs.awaitOnce(total, sender, app)
	w.assertNoDeadLetters("app", "job")
}

func TestAStalledReceiverMakesItsSenderWaitAndIsNamed(t *testing.T) {
	long(t)
	eachAlone(t, multicastAndDirect, func(t *testing.T, c cast) {
		// The receiver holds 64 MiB. The sender offers four times that.
		const size, held = 512 << 10, 128
		w := newWorld(t, 1)
		app, peer, sender := w.open("app", withID("tortoise")), w.open("app", withID("hare")), w.open("sender")
		stalled, resume := gated(t, taking(0))
		runs := app.tally("bulk", stalled, c.with(colony.Concurrency(4))...)
		peer.tally("bulk", nil, c.options...)
		news := app.tally("news", nil, c.options...)
		app.handle("ping", echo)

		var err error
		accepted := 0
		for ; accepted < 4*held; accepted++ {
			if err = sender.Publish(within(t, slack), c.to(app, padded("bulk", accepted, size))...); err != nil {
				break
			}
		}
		require.ErrorIs(t, err, context.DeadlineExceeded, "after %d MiB", accepted*size>>20)
		assert.ErrorContains(t, err, app.ID)
		assert.NotContains(t, err.Error(), peer.ID)
		assert.Greater(t, accepted, held/2, "events accepted before the sender had to wait")

		for _, m := range []colony.Message{event("ping", "plain"), direct(event("ping", "direct"), app)} {
			_, err = sender.Call(within(t, slack), m)
			assert.NoError(t, err, "a %s call", m.Payload)
		}
		require.NoError(t, sender.Publish(within(t, slack), c.to(app, numbered("news", 10)...)...))
		news.await(10)

		resume()
		runs.await(accepted)
		sender.publish(c.to(app, padded("bulk", accepted+1, size))...) // the one that failed may have been sent
		runs.awaitOnce(accepted, sender, app)
	})
}

func TestADeadMulticastReceiverDelaysItsSenderOnce(t *testing.T) {
	long(t)
	eachAlone(t, map[string]func(*testbed.Process){
		"killed": (*testbed.Process).Kill, "frozen": (*testbed.Process).Freeze,
	}, func(t *testing.T, fault func(*testbed.Process)) {
		// A burst is 96 MiB, which is more than a receiver may hold.
		const size, burst = 512 << 10, 192
		w := newWorld(t, 1)
		victim := w.spawn(worker{name: "app", id: "victim", broadcast: true})
		app, sender := w.open("app"), w.open("sender")
		runs := app.tally("job", nil, colony.Broadcast())
		sent := 0
		var delays []time.Duration
		send := func(n int) {
			for range n {
				m, began := padded("job", sent, size), time.Now()
				sender.publish(m)
				if sent++; time.Since(began) > lease/3 {
					delays = append(delays, time.Since(began))
				}
			}
		}
		send(1)
		victim.WaitLine("done 0")

		fault(victim)
		send(burst)
		sender.awaitListed("victim", false)
		require.LessOrEqual(t, len(delays), 1, "delays: %v", delays)
		for _, delay := range delays {
			assert.Less(t, delay, lease+slack)
		}
		delays = nil
		send(burst)
		assert.Empty(t, delays, "delays after the receiver has left the roster")

		runs.await(sent)
		stopping := time.Now()
		sender.stop()
		assert.Less(t, time.Since(stopping), slack, "the sender's Shutdown")
		runs.awaitOnce(sent, app)
	})
}
