package colony_test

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

func TestUnhandleDrainsOneHandlerAndKeepsTheBacklog(t *testing.T) {
	c := newCluster(t)
	worker, client, first := c.Service("worker"), c.Service("client"), newRecorder()
	gate, open := newGate(t)
	handle(t, worker, "job", first.before(after(gate, echo)), colony.Concurrency(2))
	handle(t, worker, "other", echo)
	jobs := numbered("job", 100)
	publish(t, client, jobs[:50]...)
	first.await(t, 2)

	done := background(func() error { return worker.Unhandle(t.Context(), "job") })
	eventually(t, func() bool { return !slices.Contains(client.Members()[1].Consumes, "job") }, "the handler leaves the roster")
	assert.Never(t, func() bool { return len(done) > 0 }, 100*time.Millisecond, 10*time.Millisecond)
	open()
	require.NoError(t, receive(t, done))

	ran := first.all()
	_, err := client.Call(t.Context(), message("job", ""))
	require.ErrorIs(t, err, colony.ErrNoResponders)
	call(t, client, message("other", ""))
	publish(t, client, jobs[50:]...)
	second := record(t, worker, "job")
	second.await(t, len(jobs)-len(ran))
	settle(t, c)
	assert.Len(t, first.all(), len(ran))
	assertSamePayloads(t, numbers(len(jobs)), append(ran, second.all()...))
	assert.Zero(t, countRetried(second.all()))
	assert.NoError(t, worker.Health())
}

func TestUnhandleThatRunsOutOfTimeSaysSoAndUsesNoAttempt(t *testing.T) {
	c := newCluster(t)
	worker, first := c.Service("worker"), newRecorder()
	handle(t, worker, "job", first.before(after(nil, echo)))
	publish(t, worker, message("job", ""))
	first.await(t, 1)

	require.ErrorIs(t, worker.Unhandle(within(t, 100*time.Millisecond), "job"), context.DeadlineExceeded)

	assert.Equal(t, 1, record(t, worker, "job").await(t, 1)[0].Attempt)
}

func TestAHandlerThatUnhandlesItselfDoesNotWaitForItself(t *testing.T) {
	t.Parallel()
	type start func(*testing.T, *colony.Service, string)
	event := func(t *testing.T, s *colony.Service, _ string) { publish(t, s, message("job", "")) }
	cases := map[string]struct {
		start start
		opts  []colony.Option
	}{
		"event":     {event, nil},
		"timeout":   {event, []colony.Option{colony.Timeout(time.Hour)}},
		"multicast": {event, []colony.Option{colony.Broadcast()}},
		"request":   {func(t *testing.T, s *colony.Service, _ string) { call(t, s, message("job", "")) }, nil},
		"multicast with plain messages waiting": {func(t *testing.T, _ *colony.Service, node string) {
			for range 20 {
				testbed.Pub(t, node, "job", []byte("plain"))
			}
		}, []colony.Option{colony.Broadcast()}},
	}
	for name, tc := range cases {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			worker, client, done := c.Service("worker", withTimeout(time.Hour)), c.Service("client"), make(chan error, 2)
			gate, open := newGate(t)
			if name == "request" {
				open()
			}
			var once sync.Once
			handle(t, worker, "job", after(gate, func(ctx context.Context, _ colony.Message) ([]byte, error) {
				once.Do(func() {
					done <- worker.Unhandle(ctx, "job")
					done <- worker.Handle("job", answer("new"), tc.opts...)
					assert.NoError(t, ctx.Err())
				})
				return nil, nil
			}), append(tc.opts, colony.Concurrency(1))...)

			tc.start(t, client, c.NSQD()[0])
			open()

			require.NoError(t, receive(t, done))
			require.NoError(t, receive(t, done))
			settle(t, c)
			assert.Equal(t, "new", string(call(t, client, message("job", "")).Payload))
		})
	}
}

func TestUnhandleRunsAPartialBatchAndClosesAConsume(t *testing.T) {
	c := newCluster(t)
	worker, r := c.Service("worker"), newRecorder()
	db := insert(t, worker, 10, time.Hour, nil, colony.Broadcast())
	consumed := consume(t, worker, worker, "job", r.read)
	publish(t, worker, numbered("row", 3)...)

	require.NoError(t, worker.Unhandle(t.Context(), "row"))
	require.NoError(t, worker.Unhandle(t.Context(), "job"))

	assert.EqualValues(t, 1, db.runs.Load())
	assertSamePayloads(t, numbers(3), db.await(t, 3)[0])
	require.NoError(t, receive(t, consumed))
}

func TestUnhandlingUnderLoadNeitherLosesNorRepeats(t *testing.T) {
	c := newCluster(t)
	client, runs := c.Service("client"), newRecorder()
	replicas := []*colony.Service{c.Service("worker"), c.Service("worker")}
	for _, s := range replicas {
		handle(t, s, "job", runs.before(echo))
	}
	const rounds, each = 6, 100
	jobs := numbered("job", rounds*each)
	for round := range rounds {
		var senders sync.WaitGroup
		for part := range slices.Chunk(jobs[round*each:][:each], 10) {
			senders.Go(func() {
				for _, m := range part[1:] {
					assert.NoError(t, client.Emit(m))
				}
				_, err := client.Call(within(t, patience), part[0])
				assert.NoError(t, err)
			})
		}
		s := replicas[round%2]
		require.NoError(t, s.Unhandle(t.Context(), "job"))
		senders.Wait()
		handle(t, s, "job", runs.before(echo))
	}
	runs.await(t, len(jobs))
	settle(t, c)
	assertSamePayloads(t, numbers(len(jobs)), runs.all())
}
