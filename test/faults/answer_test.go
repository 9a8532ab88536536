package faults

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

func TestAStreamComesFromOneRunWhenItsRequestIsDeliveredAgain(t *testing.T) {
	t.Parallel()
	w, board := newWorld(t, 1), new(switchboard)
	app := w.open("app", switched(board))
	var runs atomic.Int64
	halfway := make(chan struct{})
	pause, resume := gated(t, echo)
	app.handle("query", func(ctx context.Context, m colony.Message) ([]byte, error) {
		run := runs.Add(1)
		for row := 1; row <= 6; row++ {
			if err := app.Publish(ctx, app.NewResponse(m, "row", fmt.Appendf(nil, "%d.%d", run, row))); err != nil {
				return nil, err
			}
			if run == 1 && row == 3 {
				close(halfway)
				_, _ = pause(ctx, m) // it never fails
			}
		}
		return nil, nil
	})
	got := gather(t, w.open("caller"), event("query", ""))

	receive(t, halfway)
	require.True(t, board.cut(subscription{w.Node(0).TCP, "query"}))
	eventually(t, func(t *assert.CollectT) {
		c := w.channel(t, "app")
		assert.True(t, c.TimedOut > 0 || c.InFlight == 0, "nsqd still waits for the old connection: %+v", c)
	})
	time.Sleep(time.Second) // in which a second run would overtake the first
	resume()

	assert.Equal(t, []string{"1.1", "1.2", "1.3", "1.4", "1.5", "1.6"}, receive(t, got))
	w.awaitDrained("app")
	assert.EqualValues(t, 1, runs.Load(), "runs")
}

func TestTheResponseOfARetriedRequestArrivesWithItsAttempt(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	app := w.open("app")
	runs := app.consume("report", func(ctx context.Context, m colony.Message) ([]byte, error) {
		if m.Attempt == 1 {
			assert.NoError(t, app.Publish(ctx, app.NewResponse(m, "progress", nil)))
			return nil, errFlaky
		}
		return nil, app.Publish(ctx, app.NewResponse(m, "result", nil))
	}, colony.Retry(3, soon))
	responses := make(chan colony.Message, 8)
	require.NoError(t, w.open("caller").Request(event("report", ""), func(ms <-chan colony.Message) error {
		defer close(responses)
		for m := range ms {
			responses <- m
		}
		return nil
	}))
	runs.await(2)

	for i, contentType := range []string{"progress", "result"} {
		m := receive(t, responses)
		require.NoError(t, m.Err)
		require.Equal(t, contentType, m.ContentType)
		assert.Equal(t, i+1, m.Attempt, "the Attempt of the %s", contentType)
	}
}

// Its deadlines are tight, so it is not parallel.
func TestNoCallFailsOrRunsTwiceWhileNodesStopInTurn(t *testing.T) {
	long(t)
	const callers, deadline, downtime = 1000, 3 * time.Second, 4 * time.Second
	w, runs := newWorld(t, 3), newTally(t)
	var replicas []*instance
	for range 2 {
		s := w.open("app")
		require.NoError(t, s.Handle("work", runs.count(taking(100*time.Millisecond)), colony.Concurrency(callers)))
		replicas = append(replicas, s)
	}
	caller := w.open("caller")

	var calls, failed atomic.Int64
	var firstFailure atomic.Pointer[error]
	var group sync.WaitGroup
	traffic, stopTraffic := context.WithCancel(within(t, patience))
	defer group.Wait()
	defer stopTraffic()
	for range callers {
		group.Go(func() {
			for traffic.Err() == nil {
				ctx, cancel := context.WithTimeout(t.Context(), deadline)
				if _, err := caller.Call(ctx, event("work", fmt.Sprint(calls.Add(1)-1))); err != nil {
					failed.Add(1)
					firstFailure.CompareAndSwap(nil, &err)
					<-ctx.Done() // a call that fails at once must not spin
				}
				cancel()
			}
		})
	}
	runs.await(2 * callers)
	for _, node := range w.Nodes() {
		node.Stop()
		time.Sleep(downtime)
		node.Start()
	}
	stopTraffic()
	group.Wait()

	if err := firstFailure.Load(); err != nil {
		t.Errorf("%d of %d calls failed, the first with: %v", failed.Load(), calls.Load(), *err)
	}
	for _, s := range replicas {
		s.stop()
	}
	runs.assertOnce(int(calls.Load()))
}

func TestACallLearnsThatItsOnlyConsumeHasReturned(t *testing.T) {
	type ending struct {
		takes bool
		err   error
	}
	each(t, map[string]ending{
		"before it took the request": {},
		"without an answer":          {takes: true},
		"with an error":              {takes: true, err: errFlaky},
	}, func(t *testing.T, c ending) {
		w := steadyWorld(t)
		app, caller := w.open("app"), w.open("caller")
		live := make(chan struct{})
		leaving, leave := context.WithCancel(t.Context())
		defer leave()
		consumed := background(func() error {
			return app.Consume("question", func(ms <-chan colony.Message) error {
				close(live)
				if c.takes {
					<-ms
				}
				<-leaving.Done()
				return c.err
			})
		})
		receive(t, live)
		ctx := within(t, patience/2)
		called := background(func() error {
			_, err := caller.Call(ctx, event("question", ""))
			return err
		})
		eventually(t, func(t *assert.CollectT) { assert.Positive(t, w.channel(t, "app").Messages) })

		leave()
		require.ErrorIs(t, receive(t, consumed), c.err)
		returned := time.Now()
		assert.ErrorIs(t, receive(t, called), colony.ErrResponderLost)
		assert.Less(t, time.Since(returned), noticeLoss+slack)
	})
}
