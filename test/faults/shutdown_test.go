package faults

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

func TestShutdownLetsHandlersFinishAndHandsBackTheRest(t *testing.T) {
	bothStyles(t, func(t *testing.T, on subscribe) {
		w := steadyWorld(t)
		app, other := w.open("app"), w.open("other")
		other.handle("question", echo)
		audit, outcome := other.handle("audit", nil), make(chan error, 1)
		f, open := gated(t, func(ctx context.Context, _ colony.Message) ([]byte, error) {
			_, err := app.Call(ctx, event("question", "x"))
			outcome <- errors.Join(err, app.Publish(ctx, event("audit", "x")), app.Cache().Set(ctx, "key", nil, 0))
			return nil, nil
		})
		running, jobs := on(app, "job", f, colony.Concurrency(1)), numbered("job", 50)
		other.publish(jobs...)
		running.await(1)

		stopped := background(func() error { return app.stopWithin(patience) })
		app.awaitHealth(false)
		peer, since := w.open("app").handle("job", nil), time.Now()
		peer.await(len(jobs) - 1)
		assert.Less(t, time.Since(since), 2*time.Second+slack)
		require.Empty(t, stopped, "a handler is still running")

		open()
		require.NoError(t, receive(t, outcome))
		require.NoError(t, receive(t, stopped))
		audit.await(1)
		w.awaitDrained("app")
		assert.Equal(t, once(jobs[0]), running.attempts())
		assert.Equal(t, once(jobs[1:]...), peer.attempts())
	})
}

func TestARunningRequestIsAnsweredDuringShutdown(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	app, caller := w.open("app"), w.open("caller")
	f, open := gated(t, echo)
	runs := app.handle("job", f)
	answered := background(func() error {
		_, err := caller.Call(t.Context(), event("job", "running"))
		return err
	})
	runs.await(1)
	stopped := background(func() error { return app.stopWithin(patience) })
	eventually(t, func(c *assert.CollectT) {
		_, err := caller.Call(within(t, 100*time.Millisecond), event("job", "too late"))
		assert.ErrorIs(c, err, colony.ErrNoResponders)
	})
	time.Sleep(4 * time.Second) // longer than a lease: draining is not dying

	open()
	assert.NoError(t, receive(t, answered))
	assert.NoError(t, receive(t, stopped))
}

// Not parallel: Shutdown has only a moment after its deadline, and needs a core then.
func TestShutdownsUseNoAttempts(t *testing.T) {
	w := steadyWorld(t)
	stuck, _ := gated(t, echo)
	jobs := numbered("job", 5)
	w.open("sender").publish(jobs...)
	for _, f := range []colony.Func{untilCancelled, stuck, untilCancelled} {
		app := w.open("app")
		app.handle("job", f, colony.Concurrency(2), colony.Retry(1, 0)).await(2)
		require.ErrorIs(t, app.stopWithin(600*time.Millisecond), context.DeadlineExceeded)
	}
	last := w.open("app").handle("job", nil, colony.Retry(1, 0))
	last.awaitDistinct(len(jobs))
	assert.Equal(t, once(jobs...), last.attempts())
}

func TestUnhandleHandsBackItsEventsThoughNSQIsSlow(t *testing.T) {
	t.Parallel()
	w, link, job := steadyWorld(t), testbed.NewLink(t), event("job", "x")
	app := w.open("app", through(link))
	runs := app.handle("job", untilCancelled)
	app.publish(job)
	runs.await(1)
	peer := w.open("app").handle("job", nil)

	link.Freeze(w.nsqd()...) // only HTTP, which the first hand-back needs
	require.ErrorIs(t, app.Unhandle(within(t, 0), "job"), context.DeadlineExceeded)
	time.Sleep(300 * time.Millisecond) // longer than Shutdown would wait
	link.Heal()

	peer.await(1)
	assert.Equal(t, once(job), peer.attempts())
}

func TestGatherNamesAReplicaThatHadNoTimeLeftToAnswer(t *testing.T) {
	t.Parallel()
	w, board := steadyWorld(t), new(switchboard)
	w.open("app").handle("status", echo, colony.Broadcast())
	app, caller := w.open("app", switched(board)), w.open("caller")
	runs := app.handle("status", untilCancelled, colony.Broadcast())
	failures := background(func() (failures map[string]error) {
		failures = map[string]error{}
		for response, err := range caller.Gather(within(t, patience), event("status", "x")) {
			failures[response.FromID] = err
		}
		return failures
	})
	runs.await(1)

	board.deafen("CLS\n") // the wait for nsqd's answer uses up the time after the deadline
	require.ErrorIs(t, app.stopWithin(0), context.DeadlineExceeded)

	assert.ErrorIs(t, receive(t, failures)[app.ID], colony.ErrResponderLost)
}

func TestShutdownFinishesWhatOnlyThisInstanceCanHandle(t *testing.T) {
	bothStyles(t, func(t *testing.T, on subscribe) {
		w := steadyWorld(t)
		app := w.open("app")
		f, open := gated(t, echo)
		runs := on(app, "news", f, colony.Broadcast(), colony.Concurrency(1))
		sender, ms := w.open("sender"), numbered("news", 20)
		for i := range ms {
			if i%2 == 1 {
				ms[i] = direct(ms[i], app)
			}
			sender.publish(ms[i])
		}
		runs.await(1)
		stopped := background(func() error { return app.stopWithin(patience) })
		eventually(t, func(t *assert.CollectT) {
			for _, member := range sender.Members() {
				assert.Empty(t, member.Consumes)
			}
		})
		time.Sleep(time.Second) // until the intake has stopped
		open()
		require.NoError(t, receive(t, stopped))
		assert.Equal(t, once(ms...), runs.attempts())
	})
}

// Not parallel: Shutdown has only a moment after its deadline, and needs a core then.
func TestDirectEventsThatShutdownHasNoTimeForBecomeDeadLetters(t *testing.T) {
	w := steadyWorld(t)
	app := w.open("app")
	runs, ms := app.handle("job", untilCancelled, colony.Concurrency(1)), numbered("job", 5)
	for i := range ms {
		ms[i] = direct(ms[i], app)
	}
	w.open("sender").publish(ms...)
	runs.await(1)
	require.ErrorIs(t, app.stopWithin(time.Second), context.DeadlineExceeded)
	w.deadLetters("app", "job").awaitDistinct(len(ms))
}

func TestShutdownKeepsItsDeadlineAndLeaksNothing(t *testing.T) {
	// busy returns an instance with a running handler, a waiting request and a cache.
	busy := func(w *world, f colony.Func, settings ...setting) *instance {
		app := w.open("app", settings...)
		app.consume("chat", nil)
		runs := app.handle("job", f)
		require.NoError(w.t, app.Cache().Set(w.t.Context(), "key", nil, 0))
		require.NoError(w.t, app.Request(event("unheard", "x"), func(ms <-chan colony.Message) error {
			<-ms
			return nil
		}))
		app.publish(event("job", "x"))
		runs.await(1)
		return app
	}
	situations := map[string]func(*world, colony.Func) *colony.Service{
		"with a stuck handler": func(w *world, stuck colony.Func) *colony.Service { return busy(w, stuck).Service },
		"during the start":     func(w *world, _ colony.Func) *colony.Service { return colony.NewService("app", "", w.lookupd) },
		"with nsqd down": func(w *world, stuck colony.Func) *colony.Service {
			app := busy(w, stuck)
			w.Node(0).Kill()
			return app.Service
		},
		"with nsqd frozen": func(w *world, stuck colony.Func) *colony.Service {
			app := busy(w, stuck)
			w.Node(0).Freeze()
			return app.Service
		},
		"during a reconnect": func(w *world, _ colony.Func) *colony.Service {
			link := testbed.NewLink(w.t)
			app := busy(w, nil, through(link))
			link.Cut()
			link.Freeze()
			app.awaitHealth(false)
			return app.Service
		},
	}
	each(t, situations, func(t *testing.T, arrange func(*world, colony.Func) *colony.Service) {
		inOwnProcess(t, func() {
			const deadline = 300 * time.Millisecond
			w := newWorld(t, 1)
			before := goleak.IgnoreCurrent()
			stuck, release := gated(t, echo)
			s := arrange(w, stuck)

			start := time.Now()
			shutdown := func() error { return s.Shutdown(within(t, deadline)) }
			for _, done := range []<-chan error{background(shutdown), background(shutdown)} {
				if err := receive(t, done); err != nil {
					assert.ErrorIs(t, err, context.DeadlineExceeded)
				}
			}
			assert.Less(t, time.Since(start), deadline+1500*time.Millisecond, "below colony's own timeouts")
			assert.NoError(t, s.Shutdown(t.Context()))
			assert.ErrorIs(t, s.Emit(event("job", "x")), colony.ErrClosed)
			assert.ErrorIs(t, s.Handle("late", echo), colony.ErrClosed)

			release()
			eventually(t, func(t *assert.CollectT) {
				assert.NoError(t, goleak.Find(before, goleak.IgnoreAnyFunction("github.com/stretchr/testify/assert.EventuallyWithT")))
			})
		})
	})
}

func TestARollingRestartFailsNoCallAndRepeatsNothing(t *testing.T) {
	each(t, queueSizes, func(t *testing.T, flag string) {
		w := newWorld(t, 2, flag)
		outer, inner := &journal{t: t}, &journal{t: t}
		replica := func() *instance {
			s := w.open("app")
			require.NoError(t, s.Handle("inner", inner.record(echo)))
			require.NoError(t, s.Handle("outer", outer.record(func(ctx context.Context, m colony.Message) ([]byte, error) {
				time.Sleep(200 * time.Millisecond)
				response, err := s.Call(ctx, event("inner", string(m.Payload)))
				return response.Payload, err
			})))
			return s
		}
		replicas, caller := []*instance{replica(), replica(), replica()}, w.open("caller")

		loaded, unload := context.WithCancel(t.Context())
		var load sync.WaitGroup
		defer load.Wait()
		defer unload()
		var calls atomic.Int64
		for i := range 16 {
			load.Go(func() {
				time.Sleep(time.Duration(i) * 13 * time.Millisecond) // out of step, so that some call meets each restart
				for loaded.Err() == nil {
					payload := fmt.Sprint(calls.Add(1))
					response, err := caller.Call(t.Context(), event("outer", payload))
					if !assert.NoError(t, err) {
						return
					}
					assert.Equal(t, payload, string(response.Payload))
				}
			})
		}
		for i := range 2 * len(replicas) {
			outer.await(len(outer.all()) + 20)
			replicas[i%3].stop()
			replicas[i%3] = replica()
		}
		unload()
		load.Wait()
		w.awaitDrained("app")
		assert.Equal(t, int(calls.Load()), len(outer.all()))
		assert.Equal(t, int(calls.Load()), len(inner.all()))
	})
}

func TestNoHandlerStartsAgainOnceShutdownIsOutOfTime(t *testing.T) {
	t.Parallel()
	w, link := newWorld(t, 1), testbed.NewLink(t)
	app := w.open("app", through(link))
	runs := app.handle("news", untilCancelled, colony.Broadcast())
	w.open("sender").publish(event("news", "only"))
	runs.await(1)

	link.Freeze() // so that the drain is still waiting for nsqd at its deadline
	time.AfterFunc(time.Second, link.Heal)
	require.Error(t, app.stopWithin(100*time.Millisecond))

	assert.Len(t, runs.all(), 1)
}
