package delivery

import (
	"context"
	"math"

	"github.com/colonymq/colony/internal/pause"
	"github.com/colonymq/colony/internal/wait"
)

// While an operator has a subscription paused, no job starts. Unicast messages go back to
// nsqd, where they wait through restarts. Those that only this instance can handle stay here.

// Pauses is what an Engine needs to know what is paused.
type Pauses interface {
	Watch(l wait.Limit, contentType string, shared bool, onChange func(paused bool)) *pause.Watch
}

// setPaused applies a pause, or its end.
func (sub *Subscription) setPaused(paused bool) {
	q := sub.queue
	var unstarted []rest
	q.mu.Lock()
	if q.paused = paused; paused {
		unstarted = q.remove(q.evicts)
	} else if q.hasWork() {
		q.wakeWorker()
	} else {
		q.askForMore()
	}
	q.unlock()
	q.progress.Broadcast()
	q.giveUp(unstarted, math.MaxInt)
	if bt := sub.batcher; bt != nil {
		bt.mu.Lock()
		bt.paused = paused
		bt.advance()
	}
}

// evicts reports whether a bundle is to go back to nsqd because of a pause. An oversize
// one stays, since requeueing it would use an attempt.
func (q *queue) evicts(b *bundle) bool { return q.paused && q.transferable(b) && !b.oversize }

// readyOf returns a lane's RDY count. The channel may not be paused on every node yet, and
// hand-backs must not come straight back.
func (q *queue) readyOf(l *lane) int {
	if q.paused && q.shared {
		return 0
	}
	return l.ready + l.parked
}

// setAside takes back a job that a worker has but has not started, and reports true, if the
// queue is paused.
func (q *queue) setAside(job *Job) bool {
	q.mu.Lock()
	paused, evicted := q.paused, q.evicts(job.bundle)
	q.unlock()
	if evicted {
		job.HandBack()
	} else if paused {
		job.Resume(nil)
	}
	return paused
}

// evict removes the batches that have not started and can be handed back. The caller holds mu.
func (bt *batcher) evict() []*batch {
	leave := bt.narrowing.remove((*batch).movable)
	if b := bt.open; b != nil && b.movable() {
		leave, bt.open = append(leave, b), nil
	}
	return leave
}

// awaitHandlers returns, after drain, once every bundle is complete. During a pause it waits
// only for the handlers that are running.
func (sub *Subscription) awaitHandlers(ctx context.Context) error {
	q, l, paused := sub.queue, wait.On(ctx), false
	if err := q.await(l, func() bool { paused = q.paused; return paused || len(q.bundles) == 0 }); err != nil || !paused {
		return err
	}
	if sub.batcher != nil {
		q = sub.batcher.pool
		q.drain()
	}
	return q.awaitIdle(l)
}
