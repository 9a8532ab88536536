package faults

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

// recovery is how soon after nsqd's return everything works.
const recovery = 3 * time.Second

var queueSizes = map[string]string{"by default": "--mem-queue-size=10000", "without a memory queue": "--mem-queue-size=0"}

func TestEveryPatternWorksAgainAfterARestart(t *testing.T) {
	each(t, queueSizes, func(t *testing.T, flag string) {
		w := newWorld(t, 1, flag)
		p := w.patterns()
		p.check()

		w.Node(0).Restart()
		back := time.Now()
		p.check()
		assert.Less(t, time.Since(back), recovery+2*slack, "after nsqd")

		w.Node(0).Kill()
		w.LookupdServer().Kill()
		p.client.awaitHealth(false)
		time.Sleep(2 * time.Second) // lets the pauses between reconnections grow
		w.LookupdServer().Start()
		w.Node(0).Start()
		back = time.Now()
		for _, replica := range p.replicas { // one that reconnects much later than the client is not live meanwhile
			replica.awaitHealth(true)
		}
		p.check()
		assert.Less(t, time.Since(back), recovery+2*slack, "after nsqd and nsqlookupd")
	})
}

func TestEveryPatternOutlastsEitherNode(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 2)
	p := w.patterns()
	for _, node := range w.Nodes() {
		node.Kill()
		p.checkEvents(node.HTTP)
		p.checkRequests(within(t, patience), node.HTTP)
		node.Start()
		p.check()
	}
}

func TestLosingNSQLookupdStopsNothing(t *testing.T) {
	each(t, map[string]func(*testbed.Server){
		"killed":    (*testbed.Server).Kill,
		"frozen":    (*testbed.Server).Freeze,
		"restarted": (*testbed.Server).Restart,
	}, func(t *testing.T, fault func(*testbed.Server)) {
		w := newWorld(t, 2)
		p := w.patterns()
		p.check()
		fault(w.LookupdServer())

		late := p.replicas[0].handle("late", nil)
		p.client.publish(event("late", "x"))
		late.await(1)
		for until := time.Now().Add(5 * time.Second); time.Now().Before(until); time.Sleep(time.Second) {
			p.check()
			require.NoError(t, p.client.Health())
		}
	})
}

func TestNobodyMissesAnEventWhileANodeJoins(t *testing.T) {
	t.Parallel()
	const total, senders, piece = 10_000, 4, 25
	w := newWorld(t, 1)
	receivers := []*journal{w.open("store").handle("event", nil)}
	for range 3 {
		receivers = append(receivers, w.open("view").handle("event", nil, colony.Broadcast()))
	}

	// Each sender prefers its own node, so several make it likely that one moves.
	events := numbered("event", total)
	var flows []<-chan error
	for share := range slices.Chunk(events, total/senders) {
		sender := w.open("sender")
		flows = append(flows, background(func() error {
			for ms := range slices.Chunk(share, piece) {
				if err := sender.Publish(t.Context(), ms...); err != nil {
					return err
				}
				time.Sleep(60 * time.Millisecond)
			}
			return nil
		}))
	}
	w.AddNode()
	w.AddNode()
	for _, flow := range flows {
		require.NoError(t, receive(t, flow))
	}
	for _, r := range receivers {
		r.await(total)
		assert.Len(t, r.attempts(), total)
		assert.Equal(t, total, len(r.all()), "duplicates")
	}
}

func TestAServiceThatIsDownGetsWhatANewNodeAccepted(t *testing.T) {
	each(t, map[string]bool{"the old node is up": false, "the old node is down": true}, func(t *testing.T, stopOld bool) {
		w, link := newWorld(t, 1), testbed.NewLink(t)
		down := w.open("down")
		down.handle("job", nil)
		down.stop()
		live, sender := w.open("live").handle("job", nil), w.open("sender", through(link))

		w.AddNode()
		if stopOld {
			w.Node(0).Stop()
		} else {
			link.Cut(w.Node(0).Addrs()...)
		}
		jobs, named := numbered("job", 100), event("job", "by name")
		named.ToName = "down"
		sender.publish(append(jobs, named)...)
		live.awaitDistinct(len(jobs))
		w.open("down").handle("job", nil).awaitDistinct(len(jobs) + 1)
	})
}

func TestPublishingAvoidsAFrozenLink(t *testing.T) {
	t.Parallel()
	w, link := newWorld(t, 2), testbed.NewLink(t)
	runs, sender := w.open("app").handle("job", nil), w.open("sender", through(link))
	sender.publish(event("job", "first"))
	runs.await(1)
	used := slices.IndexFunc(w.NSQD(), func(nsqd string) bool {
		return slices.ContainsFunc(testbed.Stats(t, nsqd), func(s testbed.TopicStats) bool { return s.Name == "job" && s.Messages > 0 })
	})
	link.Freeze(w.Node(used).Addrs()...)

	// A frozen connection is given up after 4 s; these bounds are below that.
	start := time.Now()
	if err := sender.Publish(within(t, 200*time.Millisecond), event("job", "caught")); err != nil {
		require.ErrorIs(t, err, context.DeadlineExceeded)
	}
	assert.Less(t, time.Since(start), 2*time.Second)
	var later []string
	for _, m := range numbered("job", 20) {
		require.NoError(t, sender.Publish(within(t, 3*time.Second), m))
		later = append(later, string(m.Payload))
	}
	eventually(t, func(t *assert.CollectT) { assert.Subset(t, runs.attempts(), later) })
}

func TestPublishesAndCallsOutlastAFrozenNode(t *testing.T) {
	each(t, map[string]int{"first": 0, "second": 1}, func(t *testing.T, node int) {
		w := newWorld(t, 2)
		p := w.patterns()
		p.check()
		w.Node(node).Freeze()
		p.checkEvents("frozen")
		p.checkRequests(within(t, patience), "frozen")
		w.Node(node).Thaw()
		p.check()
	})
}

func TestNoAcceptedEventIsLostWhenNodesRestartInTurn(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 2)
	runs, sender := w.open("app").handle("job", nil), w.open("sender")
	flowing, stop := context.WithCancel(t.Context())
	sent := 0
	flow := background(func() error {
		for ; flowing.Err() == nil && sent < 20_000; sent++ {
			if err := sender.Emit(event("job", fmt.Sprint(sent))); err != nil {
				return err
			}
			time.Sleep(2 * time.Millisecond)
		}
		return nil
	})
	for i := range 4 {
		runs.await(len(runs.all()) + 50)
		w.Node(i % 2).Restart()
	}
	stop()
	require.NoError(t, receive(t, flow))
	runs.awaitDistinct(sent)
}

func TestAPublishWaitsOutAShortOutage(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	runs, sender := w.open("app").handle("job", nil), w.open("sender")
	w.Node(0).Stop()
	sender.awaitHealth(false)

	err := sender.Publish(within(t, 200*time.Millisecond), event("job", "impatient"))
	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorContains(t, err, w.Node(0).HTTP)
	done := background(func() error { return sender.Emit(event("job", "patient")) })
	w.Node(0).Start()
	require.NoError(t, receive(t, done))
	runs.await(1)
	w.awaitDrained("app")
	assert.Equal(t, map[string][]int{"patient": {1}}, runs.attempts())
}

func TestHealthFollowsTheLastNode(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 2)
	app := w.open("app")
	app.handle("job", nil)
	require.NoError(t, app.Health())

	w.Node(0).Kill()
	eventually(t, func(t *assert.CollectT) { assert.NotEmpty(t, app.log.lines("unavailable")) })
	require.NoError(t, app.Health(), "one node is enough")

	w.Node(1).Freeze()
	app.awaitHealth(false)
	eventually(t, func(t *assert.CollectT) { assert.ErrorContains(t, app.Health(), w.Node(1).HTTP) })
	w.Node(1).Thaw()
	app.awaitHealth(true)

	app.stop()
	assert.ErrorIs(t, app.Health(), colony.ErrClosed)
}

func TestEachOutageAndRecoveryIsLoggedOnce(t *testing.T) {
	each(t, map[string]func(*world) *testbed.Server{
		"nsqd":       func(w *world) *testbed.Server { return w.Node(0) },
		"nsqlookupd": (*world).LookupdServer,
	}, func(t *testing.T, pick func(*world) *testbed.Server) {
		w := newWorld(t, 1)
		server, app := pick(w), w.open("app")
		app.handle("job", nil)
		app.handle("news", nil, colony.Broadcast())
		require.Empty(t, app.log.lines(""), "a start is silent")

		for outages := 1; outages <= 2; outages++ {
			server.Kill()
			eventually(t, func(t *assert.CollectT) { assert.GreaterOrEqual(t, len(app.log.lines("unavailable")), outages) })
			time.Sleep(2 * time.Second) // several attempts to reconnect
			server.Start()
			eventually(t, func(t *assert.CollectT) { assert.GreaterOrEqual(t, len(app.log.lines("recovered")), outages) })
			app.awaitHealth(true)
		}
		assert.Len(t, app.log.lines("unavailable"), 2)
		assert.Len(t, app.log.lines("recovered"), 2)
		assert.Equal(t, app.log.lines(server.HTTP), app.log.lines(""), "each line names the server")
	})
}

func TestARequestThatRunsDuringARestartOfNSQDIsAnswered(t *testing.T) {
	each(t, bothCasts, func(t *testing.T, opts []colony.Option) {
		w := newWorld(t, 1)
		app, caller := w.open("app"), w.open("caller")
		f, open := gated(t, echo)
		runs := app.handle("job", f, opts...)
		done := background(func() error {
			_, err := caller.Call(t.Context(), event("job", "x"))
			return err
		})
		runs.await(1)
		w.Node(0).Stop()
		app.awaitHealth(false)
		open()
		w.Node(0).Start()
		assert.NoError(t, receive(t, done))
	})
}

func TestAStreamIsWholeOrSaysThatItIsNotWhenANodeIsKilled(t *testing.T) {
	each(t, map[string]int{"first": 0, "second": 1}, func(t *testing.T, node int) {
		const total = 3000
		w := newWorld(t, 2)
		app := w.open("app")
		app.handle("count", counter(app, total))
		next := 0
		for m, err := range w.open("caller").Gather(within(t, patience), event("count", "")) {
			if err != nil {
				require.ErrorIs(t, err, colony.ErrResponderLost)
				return
			}
			require.Equal(t, fmt.Sprint(next), string(m.Payload))
			if next++; next == 100 {
				w.Node(node).Kill()
			}
		}
		assert.Equal(t, total, next)
	})
}
