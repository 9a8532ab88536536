package intake

import "github.com/colonymq/colony/internal/wait"

// Drain hands back what has not started and could run elsewhere, now and as it
// arrives. What only this instance can handle stays.
func (q *Queue) Drain() {
	q.mu.Lock()
	q.draining = true
	unstarted := q.remove(q.transferable)
	q.mu.Unlock()
	q.handBack(unstarted, uncut)
}

// Stop starts no more jobs, and hands back every envelope that is not claimed,
// running or not.
func (q *Queue) Stop() {
	q.mu.Lock()
	q.draining = true
	q.stopped.Store(true)
	q.remove(func(*Parcel) bool { return true })
	q.resumed = nil
	all := make([]rest, 0, len(q.parcels))
	for p := range q.parcels {
		all = append(all, rest{p, 0})
	}
	q.wake.Broadcast()
	q.mu.Unlock()
	q.handBack(all, uncut)
}

// AwaitIdle returns, after Drain, once no job waits or runs.
func (q *Queue) AwaitIdle(l wait.Limit) error {
	return q.await(l, func() int { return q.waiting + len(q.resumed) + q.busy })
}

// AwaitSettled returns, after Drain, once every parcel is settled.
func (q *Queue) AwaitSettled(l wait.Limit) error {
	return q.await(l, func() int { return len(q.parcels) })
}

// AwaitStopped returns, after Stop, once the workers are gone too.
func (q *Queue) AwaitStopped(l wait.Limit) error {
	return q.await(l, func() int { return len(q.parcels) + q.workers })
}

func (q *Queue) await(l wait.Limit, left func() int) error {
	return q.quiet.Until(l, func() bool {
		q.mu.Lock()
		defer q.mu.Unlock()
		return left() == 0
	})
}
