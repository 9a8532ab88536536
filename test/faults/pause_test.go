package faults

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/ops"
	"github.com/colonymq/colony/internal/testbed"
)

// quiet is how long a test watches for a handler that must not start. It spans a poll of
// the pause flags.
const quiet = 1500 * time.Millisecond

// setPaused does what colony pause and colony resume do to the service "app".
func (w *world) setPaused(paused bool, contentType string) {
	w.t.Helper()
	ctx, f := within(w.t, patience), ops.Filter{Service: "app", ContentType: contentType}
	client, err := ops.Join(ctx, ops.Config{Config: broker.Config{Lookupd: []string{w.lookupd}, Logger: new(logbook).logger()}, Timeout: patience})
	require.NoError(w.t, err)
	defer client.Close()
	_, err = client.SetPaused(ctx, client.Survey(ctx, f), f, paused)
	require.NoError(w.t, err)
	require.Equal(w.t, paused, client.Survey(ctx, f).Paused("app", "job"))
}

// operateOn is operate for one nsqd.
func (w *world) operateOn(nsqd, verb, topic, channel string) {
	w.t.Helper()
	query := url.Values{"topic": {topic}, "channel": {channel}}.Encode()
	req, err := http.NewRequestWithContext(w.t.Context(), http.MethodPost, "http://"+nsqd+"/channel/"+verb+"?"+query, nil)
	require.NoError(w.t, err)
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	require.NoError(w.t, err)
	require.NoError(w.t, resp.Body.Close())
	require.Equal(w.t, http.StatusOK, resp.StatusCode)
}

// awaitFlags waits until every nsqd has the channels for jobs paused, or none, and the
// service has recorded that there.
func (w *world) awaitFlags(paused bool) {
	w.t.Helper()
	space := names.Space("")
	eventually(w.t, func(t *assert.CollectT) {
		for _, nsqd := range w.nsqd() {
			var flags, seals []bool
			for _, topic := range testbed.Stats(t, nsqd) {
				for _, c := range topic.Channels {
					if key, epoch, _ := names.ParsePauseMarker(c.Name); key == names.PauseKey("job") {
						seals = append(seals, c.Paused && (epoch%2 == 1) == paused)
					} else if c.Name == "app" && (topic.Name == "job" || topic.Name == space.Private("app", "job")) {
						flags = append(flags, c.Paused)
					}
				}
			}
			assert.Equal(t, []bool{paused, paused}, flags, "the flags on %s", nsqd)
			assert.Equal(t, []bool{true}, seals, "the markers on %s", nsqd)
		}
	})
}

func (s *instance) awaitPause() {
	s.t.Helper()
	eventually(s.t, func(t *assert.CollectT) { assert.NotEmpty(t, s.log.lines("is paused")) })
}

func handleInBatches(s *instance, contentType string, f colony.Func, opts ...colony.Option) *journal {
	j := &journal{t: s.t}
	f = j.record(f)
	require.NoError(s.t, s.HandleBatch(contentType, 5, 10*time.Millisecond, func(ctx context.Context, ms []colony.Message) error {
		for _, m := range ms {
			if _, err := f(ctx, m); err != nil {
				return err
			}
		}
		return nil
	}, opts...))
	return j
}

var threeStyles = map[string]subscribe{"Handle": (*instance).handle, "Consume": (*instance).consume, "HandleBatch": handleInBatches}

func TestPausingOneChannelInNSQAdminStopsEveryReplica(t *testing.T) {
	each(t, threeStyles, func(t *testing.T, subscribe subscribe) {
		const total = 600
		w := steadyWorld(t)
		slow, release := gated(t, echo)
		replicas := []*instance{w.open("app"), w.open("app")}
		var journals []*journal
		for _, s := range replicas {
			journals = append(journals, subscribe(s, "job", slow, colony.Concurrency(1), colony.Retry(1, time.Millisecond)))
		}
		runs := func() []run { return slices.Concat(journals[0].all(), journals[1].all()) }
		shop, ms := w.open("shop"), numbered("job", total)
		shop.publish(ms[:200]...)
		shop.publish(ms[200:400]...)
		eventually(t, func(t *assert.CollectT) { assert.NotEmpty(t, runs()) })

		start := time.Now()
		w.operateOn(w.nsqd()[0], "pause", "job", "app")
		for _, s := range replicas {
			s.awaitPause()
		}
		assert.Less(t, time.Since(start), 2*time.Second+slack)
		w.awaitFlags(true)
		for i := 400; i < total; i++ {
			ms[i].ToName = []string{"", "app"}[i%2]
		}
		shop.publish(ms[400:]...)
		time.Sleep(quiet / 5) // Consume takes back its offer
		release()
		time.Sleep(quiet)
		assert.LessOrEqual(t, len(runs()), 10, "only what had started has run")
		assert.NoError(t, replicas[0].Health())

		w.operateOn(w.nsqd()[1], "unpause", "job", "app")
		eventually(t, func(t *assert.CollectT) { assert.GreaterOrEqual(t, len(runs()), total) })
		w.awaitFlags(false)
		attempts := map[string][]int{}
		for _, r := range runs() {
			attempts[string(r.Payload)] = append(attempts[string(r.Payload)], r.Attempt)
		}
		assert.Equal(t, once(ms...), attempts)
	})
}

func TestAPauseHoldsRetriesThroughRestartsAndOnNewNodes(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 2)
	first, shop := w.open("app"), w.open("shop")
	fail, release := gated(t, alwaysFail)
	failures := first.handle("job", fail, colony.Retry(2, time.Millisecond))
	shop.publish(event("job", "retried"))
	failures.await(1)
	w.setPaused(true, "")
	release()
	first.stop()

	w.Node(0).Restart()
	w.AddNode()
	second := w.open("app")
	runs, later := second.handle("job", nil), second.handle("new type", nil)
	w.awaitFlags(true)
	ms := numbered("job", 20)
	shop.publishSingly(append(ms, event("new type", "x"))...)
	time.Sleep(quiet)
	assert.Len(t, failures.all(), 1)
	assert.Empty(t, runs.all())
	assert.Empty(t, later.all())

	w.setPaused(false, "")
	runs.await(21)
	later.await(1)
	want := once(ms...)
	want["retried"] = []int{2}
	assert.Equal(t, want, runs.attempts())
}

func TestANodeThatMissedAResumeDoesNotUndoIt(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 2)
	first := w.open("app")
	first.handle("job", nil)
	w.operate("pause", "job", "app")
	w.awaitFlags(true)
	w.Node(0).Kill()
	w.operate("unpause", "job", "app")
	w.awaitFlags(false)
	first.stop()

	w.Node(0).Start()
	second := w.open("app")
	second.handle("job", nil)
	w.awaitFlags(false)
	assert.Empty(t, second.log.lines("is paused"))
}

func TestAReplicaThatStartsFindsAPauseFromWhileItWasDown(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	first, shop := w.open("app"), w.open("shop")
	first.handle("job", nil)
	first.stop()
	m := event("job", "x")
	m.ToName = "app"
	shop.publish(m)
	w.operateOn(w.nsqd()[0], "pause", "job", "app")

	link := testbed.NewLink(t)
	second := w.open("app", through(link))
	link.Freeze(w.nsqd()...) // their HTTP ports, so that the first look at the flags times out
	time.AfterFunc(time.Second, link.Heal)
	runs := second.handle("job", nil)
	_, err := shop.Call(t.Context(), m)
	require.ErrorIs(t, err, colony.ErrPaused)
	w.awaitFlags(true)
	assert.Empty(t, runs.all())
}

func TestCallsToAPausedServiceFailAtOnce(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	leader, follower, caller := w.open("app"), w.open("app"), w.open("caller")
	for _, s := range []*instance{leader, follower} {
		s.handle("job", echo)
		s.handle("other", echo)
	}
	w.setPaused(true, "job")
	call := func(t assert.TestingT, m colony.Message) {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_, err := caller.Call(ctx, m)
		assert.ErrorIs(t, err, colony.ErrPaused)
		assert.ErrorContains(t, err, `"app" is paused`)
	}
	eventually(t, func(t *assert.CollectT) { call(t, event("job", "x")) })
	call(t, direct(event("job", "x"), follower))
	_, err := caller.Call(t.Context(), event("other", "x"))
	require.NoError(t, err)
	leader.stop()
	eventually(t, func(t *assert.CollectT) { call(t, event("job", "x")) })

	w.open("audit").handle("job", echo)
	response, err := caller.Call(t.Context(), event("job", "x"))
	require.NoError(t, err)
	assert.Equal(t, "audit", response.FromName)
	results := map[string]string{}
	for m, err := range caller.Gather(t.Context(), event("job", "x")) {
		results[m.FromName] = fmt.Sprint(err)
	}
	assert.Equal(t, map[string]string{"audit": "<nil>", "app": `colony: gather "job": service "app" is paused`}, results)

	// A Request has no deadline, and waits.
	m, answered := event("job", "x"), make(chan colony.Message, 1)
	m.ToName = "app"
	require.NoError(t, caller.Request(m, func(ms <-chan colony.Message) error { answered <- <-ms; return nil }))
	w.setPaused(false, "")
	assert.Equal(t, "x", string(receive(t, answered).Payload))
}

func TestMulticastAndDirectEventsWaitInAPausedReplica(t *testing.T) {
	each(t, multicastAndDirect, func(t *testing.T, c cast) {
		w := steadyWorld(t)
		app, shop, ms := w.open("app"), w.open("shop"), numbered("job", 300)
		runs := app.handle("job", nil, c.with()...)
		w.setPaused(true, "job")
		shop.publishSingly(c.to(app, ms...)...)
		time.Sleep(quiet)
		assert.Empty(t, runs.all())

		w.setPaused(false, "job")
		runs.await(len(ms))
		assert.Equal(t, once(ms...), runs.attempts())
	})
}

func TestAPausedReplicaShutsDownAtOnce(t *testing.T) {
	each(t, threeStyles, func(t *testing.T, subscribe subscribe) {
		w := steadyWorld(t)
		app, shop := w.open("app"), w.open("shop")
		var finished atomic.Bool
		slow, release := gated(t, func(ctx context.Context, _ colony.Message) ([]byte, error) {
			finished.Store(ctx.Err() == nil)
			return nil, nil
		})
		runs := subscribe(app, "job", slow)
		shop.publish(event("job", "running"))
		runs.await(1)
		w.setPaused(true, "")
		shop.publish(direct(event("job", "direct"), app))
		time.AfterFunc(quiet/3, release)
		app.stop()
		assert.True(t, finished.Load())
		assert.Len(t, runs.all(), 1)
		assert.Equal(t, "direct", string(w.deadLetters("app", "job").await(1)[0].Payload))
	})
}
