package delivery

import (
	"math"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/wait"
)

// A rest is what is left of a bundle, from one job on.
type rest struct {
	bundle *bundle
	first  int
}

// rebalance runs once per tick while envelopes wait or a message is isolated.
// It lowers the RDY counts, and hands back what has waited too long.
func (q *queue) rebalance() {
	now, alone := time.Now(), q.alone()
	q.mu.Lock()
	stuck := q.started == 0
	q.pace, q.started = max(q.started, q.pace/2), 0
	for _, l := range q.lanes {
		if len(l.bundles) > 0 && now.Sub(l.bundles[0].arrived) > tick {
			l.shrink(len(l.bundles))
		}
		if l.isolated && (now.After(l.loneUntil) || l.lone.pending.Load() == 0) {
			l.lone = nil
			l.endIsolation(q.idleWorker())
		}
	}
	// What the workers will reach within two ticks is not worth moving.
	soon := 2 * q.pace
	keep := soon
	overdue := q.remove(func(b *bundle) bool {
		if keep > 0 && !stuck {
			if keep -= len(b.jobs) - b.next; keep >= 0 {
				return false
			}
		}
		return q.overdue(b, alone, now)
	})
	if len(overdue) > 0 && stuck && !alone && q.busy == q.workers {
		q.backedOff = true // or else the hand-backs would come straight back here
		q.setReady(0)
	}
	q.unlock()

	q.giveUp(overdue, soon)

	q.mu.Lock()
	defer q.unlock()
	if !q.stopped.Load() && (q.waiting > 0 || slices.ContainsFunc(q.lanes, func(l *lane) bool { return l.isolated })) {
		q.ticker.Reset(tick)
	} else {
		q.ticker = nil
	}
}

// transferable reports whether another replica could handle a bundle.
func (q *queue) transferable(b *bundle) bool { return q.shared && (b.link != nil || b.call) }

func (q *queue) overdue(b *bundle, alone bool, now time.Time) bool {
	if b.call {
		return !alone && now.Sub(b.arrived) > handBackAfter
	}
	// nsqd will deliver the bundle of a broken link again. If no replica held it then,
	// that would count as a crash.
	return q.transferable(b) && !b.oversize && now.Sub(b.arrived) > maxWait(b.Hops, alone || !b.link.Alive(now), b.link.MaxHold())
}

// handBackRest hands back the jobs of a bundle that no worker has taken, and reports
// whether there were any.
func (q *queue) handBackRest(b *bundle) bool {
	q.mu.Lock()
	unstarted, soon := q.remove(func(other *bundle) bool { return other == b }), 2*q.pace
	q.unlock()
	q.giveUp(unstarted, soon)
	return len(unstarted) > 0
}

// shouldHandBack reports whether a job that a worker has taken, but cannot
// start, should be handed back.
func (q *queue) shouldHandBack(b *bundle) bool {
	q.mu.Lock()
	draining := q.draining
	q.unlock()
	return draining && q.transferable(b) || q.overdue(b, q.alone(), time.Now())
}

// remove takes the bundles that match out of the lanes.
func (q *queue) remove(match func(*bundle) bool) (removed []rest) {
	for _, l := range q.lanes {
		l.bundles = slices.DeleteFunc(l.bundles, func(b *bundle) bool {
			if !match(b) {
				return false
			}
			removed = append(removed, rest{b, b.next})
			q.waiting -= len(b.jobs) - b.next
			q.bytes -= b.size
			return true
		})
	}
	return removed
}

// giveUp hands back the unsettled jobs, in pieces that a replica can soon start.
func (q *queue) giveUp(list []rest, soon int) {
	for _, r := range list {
		if jobs := r.bundle.settleFrom(r.first); len(jobs) > 0 {
			q.handBack(jobs, pieceSize(len(jobs), soon))
		}
	}
}

// drain hands back what has not started and could run elsewhere, now and as it
// arrives. What only this instance can handle stays.
func (q *queue) drain() {
	q.mu.Lock()
	q.draining = true
	unstarted := q.remove(q.transferable)
	q.unlock()
	q.giveUp(unstarted, math.MaxInt)
}

// stop starts no more jobs, and hands back every job that is not settled, even
// if its handler is running.
func (q *queue) stop() {
	q.mu.Lock()
	q.draining = true
	q.stopped.Store(true)
	q.remove(func(*bundle) bool { return true })
	q.resumed = nil
	all := make([]rest, 0, len(q.bundles))
	for b := range q.bundles {
		all = append(all, rest{b, 0})
	}
	q.wake.Broadcast()
	q.unlock()
	slices.SortFunc(all, func(a, b rest) int { return a.bundle.arrived.Compare(b.bundle.arrived) })
	q.giveUp(all, math.MaxInt)
}

// awaitIdle returns, after drain, once no job waits or runs.
func (q *queue) awaitIdle(l wait.Limit) error {
	return q.await(l, func() bool { return !q.hasWork() && q.busy == 0 })
}

// awaitSettled returns, after drain, once every bundle is complete.
func (q *queue) awaitSettled(l wait.Limit) error {
	return q.await(l, func() bool { return len(q.bundles) == 0 })
}

// awaitStopped returns, after stop, once the workers have ended too, except those whose run
// has been abandoned.
func (q *queue) awaitStopped(l wait.Limit) error {
	return q.await(l, func() bool { return len(q.bundles) == 0 && q.running == q.abandoned })
}

func (q *queue) await(l wait.Limit, done func() bool) error {
	return q.progress.Until(l, func() bool {
		q.mu.Lock()
		defer q.unlock()
		return done()
	})
}
