package delivery

import (
	"context"
	"math"

	"github.com/colonymq/colony/internal/pause"
	"github.com/colonymq/colony/internal/wait"
)

// While an operator has a subscription paused, its queue is halted: no job starts. What is
// the service's goes back to nsqd, where it waits through restarts. What only this instance
// can handle stays here.

// Pauses is what an Engine needs to know what is paused.
type Pauses interface {
	Watch(l wait.Limit, contentType string, shared bool, onChange func(paused bool)) *pause.Watch
}

// halt applies a pause, or its end.
func (sub *Subscription) halt(halted bool) {
	q := sub.queue
	var unstarted []rest
	q.mu.Lock()
	if q.halted = halted; halted {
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
		bt.halted = halted
		bt.advance()
	}
}

// evicts reports whether a bundle is to go back to nsqd because of a pause. An oversize
// one stays, since requeueing it would use an attempt.
func (q *queue) evicts(b *bundle) bool { return q.halted && q.transferable(b) && !b.oversize }

// readyOf returns a lane's RDY count. The channel may not be paused on every node yet, and
// hand-backs must not come straight back.
func (q *queue) readyOf(l *lane) int {
	if q.halted && q.shared {
		return 0
	}
	return l.ready + l.parked
}

// setAside takes back a job that a worker has but has not started, and reports true, if the
// queue is halted.
func (q *queue) setAside(job *Job) bool {
	q.mu.Lock()
	halted, evicted := q.halted, q.evicts(job.bundle)
	q.unlock()
	if evicted {
		job.HandBack()
	} else if halted {
		job.Resume(nil)
	}
	return halted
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
	q, l, halted := sub.queue, wait.On(ctx), false
	if err := q.await(l, func() bool { halted = q.halted; return halted || len(q.bundles) == 0 }); err != nil || !halted {
		return err
	}
	if sub.batcher != nil {
		q = sub.batcher.pool
		q.drain()
	}
	return q.awaitIdle(l)
}
