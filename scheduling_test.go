package colony_test

import (
	"context"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/embedded"
	"github.com/colonymq/colony/internal/testbed"
)

func taking(d time.Duration) colony.Func {
	return func(context.Context, colony.Message) ([]byte, error) {
		time.Sleep(d)
		return nil, nil
	}
}

func TestNoCallWaitsForAFlushTimer(t *testing.T) {
	// With a timer this slow, a call that waits cannot be mistaken for a slow
	// machine: only the next heartbeat, up to 5 s away, would set it free.
	c := newCluster(t, withNSQD(func(o *nsqd.Options) { o.OutputBufferTimeout = 30 * time.Second }))
	client := c.Service("client")
	record(t, c.Service("worker"), "echo")

	for i, m := range numbered("echo", 200) {
		if i%100 == 50 {
			time.Sleep(time.Second) // the silence is what is tested
		}
		response, err := client.Call(within(t, 3*time.Second), m)
		require.NoError(t, err, "call %d", i)
		require.Equal(t, m.Payload, response.Payload)
	}
}

func TestABusyNodeDoesNotStarveTheOthers(t *testing.T) {
	const backlog = 100
	c := newCluster(t, func(c *embedded.Config) { c.Nodes = 3 })
	s, got := c.Service("worker"), newRecorder()
	gate, open := newGate(t)
	handle(t, s, "job", after(gate, got.before(taking(20*time.Millisecond))), colony.Concurrency(1))
	for range backlog {
		testbed.Pub(t, c.NSQD()[0], "job", []byte("busy"))
	}
	testbed.Pub(t, c.NSQD()[1], "job", []byte("second"))
	testbed.Pub(t, c.NSQD()[2], "job", []byte("third"))

	open()

	// These are one second's work.
	assert.Subset(t, payloads(got.await(t, 50)[:50]), []string{"second", "third"})
}

func TestConcurrencyBoundsTheRunningHandlers(t *testing.T) {
	s, started := newCluster(t).Service("worker"), newRecorder()
	gate, open := newGate(t)
	handle(t, s, "job", started.before(after(gate, echo)), colony.Concurrency(5))

	for _, m := range numbered("job", 20) {
		publish(t, s, m)
	}

	started.await(t, 5)
	assert.Never(t, func() bool { return len(started.all()) > 5 }, 300*time.Millisecond, 10*time.Millisecond)
	open()
	assert.ElementsMatch(t, numbers(20), payloads(started.await(t, 20)))
}

func TestResponsesAreNotStuckBehindHandlers(t *testing.T) {
	const slots = 4
	c := newCluster(t)
	front, done := c.Service("front"), newRecorder()
	record(t, c.Service("back"), "remote")
	record(t, front, "own", colony.Concurrency(1))
	var running atomic.Int32
	full, release := newGate(t)
	nested := after(full, func(ctx context.Context, m colony.Message) ([]byte, error) {
		for _, contentType := range []string{"remote", "own"} {
			response, err := front.Call(ctx, message(contentType, string(m.Payload)))
			assert.NoError(t, err)
			done.add(response)
		}
		return nil, nil
	})
	handle(t, front, "outer", func(ctx context.Context, m colony.Message) ([]byte, error) {
		if running.Add(1) == slots {
			release()
		}
		return nested(ctx, m)
	}, colony.Concurrency(slots))

	// Direct messages queue on the same topic as the responses.
	events := numbered("outer", 100)
	for i := range 50 {
		events[i] = to(front.Name, front.ID, events[i])
	}
	publish(t, front, events...)

	assert.ElementsMatch(t, slices.Repeat(numbers(100), 2), payloads(done.await(t, 200)))
}

func TestAHandlerCanCallItselfWhileASlotIsFree(t *testing.T) {
	const depth = 20
	s := newCluster(t).Service("counter")
	handle(t, s, "down", colony.JSON(func(ctx context.Context, n int) (string, error) {
		if n == 0 {
			return "0", nil
		}
		rest, err := colony.CallJSON[string](ctx, s, "down", n-1)
		return rest + strconv.Itoa(n%10), err
	}), colony.Concurrency(depth+1))

	got, err := colony.CallJSON[string](within(t, patience), s, "down", depth)

	require.NoError(t, err)
	assert.Equal(t, "012345678901234567890", got)
}

func TestReplicasShareOneLargePublish(t *testing.T) {
	const events = 300
	c := newCluster(t)
	all, replicas := newRecorder(), []*recorder{newRecorder(), newRecorder(), newRecorder()}
	for _, r := range replicas {
		handle(t, c.Service("worker"), "job", all.before(r.before(taking(50*time.Millisecond))), colony.Concurrency(1))
	}

	publish(t, c.Service("client"), numbered("job", events)...)

	all.await(t, events)
	settle(t, c)
	assert.ElementsMatch(t, numbers(events), payloads(all.all()))
	for _, r := range replicas {
		assert.InDelta(t, events/3, len(r.all()), events/10, "the busiest replica sets the time")
	}
}
