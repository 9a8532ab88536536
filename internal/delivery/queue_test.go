package delivery

import (
	"context"
	"runtime"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// fill returns a queue with one bundle of n jobs, and the count of hand-backs.
func fill(n, workers int, work func(*Job)) (q *queue, handedBack *atomic.Int64) {
	handedBack = new(atomic.Int64)
	q = newQueue(queueConfig{
		ctx:     context.Background(),
		cork:    new(outbox.Cork),
		workers: workers,
		work:    func(t task, _ *Delivery) { work(t.job) },
		alone:   func() bool { return true },
		handBack: func(jobs []*Job, _ int) {
			handedBack.Add(int64(len(jobs)))
			jobs[0].bundle.complete(len(jobs))
		},
	})
	q.put(&bundle{sub: &Subscription{queue: q, ctx: context.Background()}, Bundle: wire.Bundle{Records: make([][]byte, n)}})
	return q, handedBack
}

func TestSlowHandlersGetAllWorkersAndNoMore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		q, _ := fill(12, 4, func(j *Job) {
			time.Sleep(time.Second)
			j.Finish()
		})
		q.drain()
		require.NoError(t, q.awaitSettled(wait.On(t.Context())))
		assert.Equal(t, 3*time.Second, time.Since(start))
		q.stop()
	})
}

func TestAJobIsSettledByItsFirstCallAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, handedBack := fill(5, 1, func(j *Job) {
			time.Sleep(time.Second)
			j.Finish()
			j.Finish()
		})
		time.Sleep(2500 * time.Millisecond)
		q.stop()
		require.NoError(t, q.awaitStopped(wait.On(t.Context())))
		assert.EqualValues(t, 3, handedBack.Load(), "the running job and two that had not started")
		assert.Zero(t, q.held)
	})
}

func TestAWorkerThatExitsIsReplaced(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var runs atomic.Int64
		q, _ := fill(3, 1, func(j *Job) {
			runs.Add(1)
			j.Finish()
			runtime.Goexit()
		})
		synctest.Wait()
		assert.EqualValues(t, 3, runs.Load())
		q.stop()
	})
}
