package faults

import (
	"context"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

const soon = 20 * time.Millisecond

func TestAFailureRetriesThatMessageAloneForThatServiceAlone(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	flaky := w.open("flaky").handle("job", func(ctx context.Context, m colony.Message) ([]byte, error) {
		if strings.HasSuffix(string(m.Payload), "0") {
			return failUntil(2)(ctx, m)
		}
		return nil, nil
	})
	steady := w.open("steady").handle("job", nil)
	watcher := w.open("watcher").handle("job", nil, colony.Broadcast())

	jobs := numbered("job", 1000)
	w.open("sender").publish(jobs...)
	flaky.await(1100)
	steady.await(1000)
	watcher.await(1000)
	w.awaitDrained("flaky")
	w.awaitDrained("steady")

	want := once(jobs...)
	assert.Equal(t, want, steady.attempts())
	assert.Equal(t, want, watcher.attempts())
	for i := 0; i < len(jobs); i += 10 {
		want[fmt.Sprint(i)] = []int{1, 2}
	}
	assert.Equal(t, want, flaky.attempts())
}

func TestNeighboursDoNotWaitForARetry(t *testing.T) {
	bothStyles(t, func(t *testing.T, on subscribe) {
		w := steadyWorld(t)
		runs := on(w.open("flaky"), "job", func(_ context.Context, m colony.Message) ([]byte, error) {
			if strings.HasSuffix(string(m.Payload), "0") {
				return nil, errFlaky
			}
			return nil, nil
		}, colony.Retry(2, time.Hour))
		jobs := numbered("job", 100)
		w.open("sender").publish(jobs...)
		runs.await(len(jobs))
		assert.Equal(t, once(jobs...), runs.attempts())
	})
}

func TestRetriesBackOffAndKeepTheMessage(t *testing.T) {
	bothStyles(t, func(t *testing.T, on subscribe) {
		const base = 200 * time.Millisecond
		w := steadyWorld(t)
		flaky := on(w.open("flaky"), "job", failUntil(4), colony.Retry(5, base))
		sender := w.open("sender")
		m := sender.NewMessage("job", []byte("payload"))
		m.Header = map[string]string{"tenant": "7"}
		sender.publish(m)

		runs := flaky.await(4)
		for i, r := range runs {
			assert.Equal(t, i+1, r.Attempt)
			assertSameMessage(t, m, r.Message)
			assert.Equal(t, m.Header, r.Header)
			assert.Empty(t, r.ToName)
			if i > 0 {
				assert.GreaterOrEqual(t, r.at.Sub(runs[i-1].at), base<<(i-1))
			}
		}
	})
}

func assertSameMessage(t *testing.T, want, got colony.Message) {
	t.Helper()
	assert.Equal(t, want.Payload, got.Payload)
	assert.Equal(t, want.MessageID, got.MessageID)
	assert.Equal(t, want.FromName, got.FromName)
	assert.Equal(t, want.FromID, got.FromID)
	assert.WithinDuration(t, want.Time, got.Time, 0)
}

func TestARetryIsNotAffectedByWhatTheHandlerDidToTheMessage(t *testing.T) {
	bothStyles(t, func(t *testing.T, on subscribe) {
		w := steadyWorld(t)
		seen := make(chan string, 2)
		on(w.open("flaky"), "job", func(ctx context.Context, m colony.Message) ([]byte, error) {
			seen <- string(m.Payload) + m.Header["key"]
			clear(m.Payload)
			clear(m.Header)
			return failUntil(2)(ctx, m)
		}, colony.Retry(2, soon))
		m := event("job", "payload")
		m.Header = map[string]string{"key": "value"}
		w.open("sender").publish(m)
		assert.Equal(t, "payloadvalue", receive(t, seen))
		assert.Equal(t, "payloadvalue", receive(t, seen))
	})
}

func TestMulticastAndDirectRetriesStayAtTheirInstance(t *testing.T) {
	bothStyles(t, func(t *testing.T, on subscribe) {
		w := steadyWorld(t)
		flaky, peer, sender := w.open("app"), w.open("app"), w.open("sender")
		retry := colony.Retry(3, soon)
		news, peerNews := on(flaky, "news", failUntil(3), retry, colony.Broadcast()), on(peer, "news", nil, colony.Broadcast())
		jobs, peerJobs := on(flaky, "job", failUntil(3), retry), on(peer, "job", nil)

		sender.publish(event("news", "all"), direct(event("job", "one"), flaky))
		news.await(3)
		peerNews.await(1)
		for _, r := range jobs.await(3) {
			assert.Equal(t, flaky.ID, r.ToID)
		}
		flaky.stop()
		peer.stop()
		assert.Equal(t, map[string][]int{"all": {1, 2, 3}}, news.attempts())
		assert.Equal(t, map[string][]int{"all": {1}}, peerNews.attempts())
		assert.Equal(t, map[string][]int{"one": {1, 2, 3}}, jobs.attempts())
		assert.Empty(t, peerJobs.all())
	})
}

func TestAFailedRequestIsNotRetried(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	runs := w.open("flaky").handle("job", func(_ context.Context, m colony.Message) ([]byte, error) {
		if string(m.Payload) == "panic" {
			panic("out of range")
		}
		return nil, errFlaky
	}, colony.Retry(5, 0))
	caller := w.open("caller")

	_, err := caller.Call(t.Context(), event("job", "fail"))
	require.ErrorContains(t, err, errFlaky.Error())
	_, err = caller.Call(t.Context(), event("job", "panic"))
	require.ErrorContains(t, err, "out of range")
	w.awaitDrained("flaky")
	assert.Equal(t, map[string][]int{"fail": {1}, "panic": {1}}, runs.attempts())
	assert.Zero(t, w.channel(t, "dead-letters").Messages)
}

func TestAHandlerThatExitsItsGoroutineFailsOnlyItsMessage(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	runs := w.open("app").handle("job", func(_ context.Context, m colony.Message) ([]byte, error) {
		if string(m.Payload) == "3" && m.Attempt == 1 {
			runtime.Goexit()
		}
		return nil, nil
	}, colony.Retry(2, soon))
	jobs := numbered("job", 10)
	w.open("sender").publish(jobs...)
	runs.await(11)
	w.awaitDrained("app")
	want := once(jobs...)
	want["3"] = []int{1, 2}
	assert.Equal(t, want, runs.attempts())
}

func TestAMessageThatFailsDuringAnOutageIsNotLost(t *testing.T) {
	each(t, map[string]bool{"unicast": false, "direct": true}, func(t *testing.T, isDirect bool) {
		w, link := steadyWorld(t), testbed.NewLink(t)
		app := w.open("app", through(link))
		f, open := gated(t, failUntil(2))
		runs := app.handle("job", f, colony.Retry(5, soon))
		m := event("job", "x")
		if isDirect {
			m = direct(m, app)
		}
		w.open("sender").publish(m)
		runs.await(1)

		link.Cut()
		app.awaitHealth(false)
		open()
		eventually(t, func(t *assert.CollectT) { assert.NotEmpty(t, app.log.lines(errFlaky.Error())) })
		link.Heal()
		assert.Equal(t, 2, runs.await(2)[1].Attempt)
	})
}

func TestAWaitingRetrySurvivesALostConnection(t *testing.T) {
	each(t, bothCasts, func(t *testing.T, opts []colony.Option) {
		w, link := steadyWorld(t), testbed.NewLink(t)
		app := w.open("app", through(link))
		runs := app.handle("job", failUntil(2), append(opts, colony.Retry(2, 3*time.Second))...)
		w.open("sender").publish(event("job", "x"))
		runs.await(1)
		time.Sleep(time.Second) // into the delay, wherever the retry spends it

		link.Cut()
		app.awaitHealth(false)
		link.Heal()
		assert.GreaterOrEqual(t, runs.await(2)[1].Attempt, 2)
	})
}

func TestHandBacksUseNoAttempts(t *testing.T) {
	bothStyles(t, func(t *testing.T, on subscribe) {
		w := steadyWorld(t)
		stuck, open := gated(t, echo)
		slow := on(w.open("app"), "job", stuck, colony.Concurrency(1), colony.Retry(1, 0))
		jobs := numbered("job", 50)
		w.open("sender").publish(jobs...)
		slow.await(1)

		// All but the running one can only get here by being handed back.
		idle := w.open("app").handle("job", nil, colony.Retry(1, 0))
		idle.await(len(jobs) - 1)
		open()
		assert.Equal(t, once(jobs[0]), slow.attempts())
		assert.Equal(t, once(jobs[1:]...), idle.attempts())
	})
}

func TestNotBeforeIsNeverEarly(t *testing.T) {
	each(t, map[string][]string{
		"by default":             nil,
		"past nsqd's cap":        {"--max-req-timeout=1s"},
		"without a memory queue": {"--mem-queue-size=0"},
	}, func(t *testing.T, flags []string) {
		w := newWorld(t, 1, flags...)
		app, sender := w.open("app"), w.open("sender")
		jobs, news := app.handle("job", nil), app.handle("news", nil, colony.Broadcast())

		// nsqd takes up to 5 s to start a new channel's timers, which would hide an early delivery.
		due := time.Now().Add(8 * time.Second)
		ms := []colony.Message{event("job", "unicast"), direct(event("job", "direct"), app), event("news", "multicast")}
		for i := range ms {
			ms[i].NotBefore = due
		}
		sender.publish(append(ms, event("job", "now"))...)

		assert.Equal(t, "now", string(jobs.await(1)[0].Payload))
		for _, r := range append(jobs.await(3)[1:], news.await(1)...) {
			assert.WithinRange(t, r.at, due, due.Add(2*slack), "%s", r.Payload)
			assert.WithinDuration(t, due, r.NotBefore, 0)
			assert.Equal(t, 1, r.Attempt)
		}
		assert.Less(t, w.channel(t, "app").Messages, 100, "the message went round and round")
	})
}

func TestDelaysOutlastARestartOfNSQD(t *testing.T) {
	t.Parallel()
	const delay = 8 * time.Second
	w := newWorld(t, 1)
	app := w.open("app")
	late, flaky := app.handle("late", nil), app.handle("flaky", failUntil(2), colony.Retry(2, delay))
	m := event("late", "x")
	m.NotBefore = time.Now().Add(delay)
	app.publish(m, event("flaky", "x"))
	eventually(t, func(t *assert.CollectT) {
		c := w.channel(t, "app")
		assert.Equal(t, [2]int{2, 0}, [2]int{c.Deferred, c.InFlight})
	})

	w.Node(0).Restart()
	got := late.await(1)[0]
	assert.False(t, got.at.Before(m.NotBefore), "%v early", m.NotBefore.Sub(got.at))
	assert.Equal(t, 1, got.Attempt)
	runs := flaky.await(2)
	assert.GreaterOrEqual(t, runs[1].at.Sub(runs[0].at), delay)
	assert.Equal(t, 2, runs[1].Attempt)
}

func TestASlowHandlerKeepsItsMessage(t *testing.T) {
	bothStyles(t, func(t *testing.T, on subscribe) {
		const messageTimeout = 6 * time.Second // what colony asks of nsqd
		w := steadyWorld(t)
		app, done := w.open("app"), make(chan struct{}, 8)
		runs := on(app, "job", func(context.Context, colony.Message) ([]byte, error) {
			time.Sleep(3 * messageTimeout)
			done <- struct{}{}
			return nil, nil
		})
		w.open("sender").publish(event("job", "x"))
		runs.await(1)
		peer := w.open("app").handle("job", nil)

		receive(t, done)
		app.stop()
		w.awaitDrained("app")
		assert.Len(t, runs.all(), 1)
		assert.Empty(t, peer.all())
		assert.Zero(t, w.channel(t, "app").TimedOut)
		assert.Empty(t, app.log.lines("unavailable"))
	})
}
