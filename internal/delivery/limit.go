package delivery

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/colonymq/colony/internal/wire"
)

// The functions here limit how long a handler may run for an event. So that a run needs
// no context, timer or clock reading of its own, each worker has a slot with a context,
// and one timer looks at all slots.

const (
	watchInterval = 250 * time.Millisecond
	// abandonAfter is how long a handler has to return once its time is up. Then its
	// events fail without it. It keeps its worker, so that Concurrency still holds.
	abandonAfter = time.Second
)

// A timeLimit is the cause with which the context of a run ends when its time is up.
type timeLimit time.Duration

func (l timeLimit) Error() string {
	return fmt.Sprintf("the handler ran for longer than its time limit of %v", time.Duration(l))
}

func (timeLimit) Unwrap() error { return context.DeadlineExceeded }

// shortOf returns a time that ends just before nsqd delivers a message again.
func shortOf(maxHold time.Duration) time.Duration { return maxHold - min(maxHold/4, 10*time.Second) }

// context returns the context for one run of an event handler. It has a deadline only
// with Options.Timeout, since a deadline takes the place of Config.Timeout in nested calls.
func (sub *Subscription) context(d *Delivery) (context.Context, context.CancelFunc) {
	if limit := sub.options.Timeout; limit > 0 {
		return context.WithTimeoutCause(d.slot.base, limit, timeLimit(limit))
	}
	return d.slot.ctx, func() {}
}

// resultOf returns the result of a run whose handler has returned err.
func resultOf(ctx context.Context, err error) error {
	if ctx.Err() == nil {
		return err
	}
	switch limit, exceeded := errors.AsType[timeLimit](context.Cause(ctx)); {
	case !exceeded:
		return err
	case err == nil:
		return limit
	default:
		return fmt.Errorf("%w: %w", limit, err)
	}
}

// A slot is the place of one worker, and outlives it. The queue's lock guards it, except
// that its worker may read its contexts.
type slot struct {
	base   context.Context // that of the queue, with the slot
	ctx    context.Context // it is replaced only after a run has exceeded its limit
	cancel context.CancelCauseFunc
	task   task
	phase  phase
	since  time.Time // when the run was first seen
	ended  time.Time // when it was found to be overdue
}

type phase int8

const (
	vacant    phase = iota // it has no worker
	resting                // its worker has no run
	begun                  // it has a run, which inspect has not seen yet
	seen                   // the run is within its time limit
	overdue                // the run's context has ended
	abandoned              // nothing waits for the run any more
)

// slots is the part of a queue that watches its runs. The queue's lock guards it.
type slots struct {
	all, free []*slot
	abandoned int         // how many are in that phase
	watcher   *time.Timer // nil unless it is running
}

// occupy returns a slot for a new worker.
func (q *queue) occupy() (s *slot) {
	if last := len(q.free) - 1; last >= 0 {
		s, q.free = q.free[last], q.free[:last]
	} else {
		s = new(slot)
		s.base = context.WithValue(q.ctx, slotKey{}, s)
		s.ctx, s.cancel = context.WithCancelCause(s.base)
		q.all = append(q.all, s)
	}
	if q.watcher == nil && q.watch != nil {
		q.watcher = time.AfterFunc(watchInterval, q.runWatch)
	}
	s.phase = resting
	return s
}

// endRun says that a slot's handler has returned.
func (q *queue) endRun(s *slot) {
	if s.phase >= overdue {
		s.ctx, s.cancel = context.WithCancelCause(s.base)
		if s.phase == abandoned {
			q.abandoned--
		}
	}
	s.phase = resting
}

func (q *queue) vacate(s *slot) {
	q.endRun(s)
	s.phase, s.task = vacant, task{}
	q.free = append(q.free, s)
}

func (q *queue) runWatch() {
	q.watch(q)
	q.mu.Lock()
	defer q.unlock()
	if q.watcher = nil; (q.running > 0 || q.stalled.Load()) && !q.stopped.Load() {
		q.watcher = time.AfterFunc(watchInterval, q.runWatch)
	}
}

// A finding is what one look at the slots calls for.
type finding struct {
	cancel  []context.CancelCauseFunc
	abandon []task
	stalled int // the number of runs that have lasted for stuckAfter
}

// inspect advances the phase of each run.
func (ss *slots) inspect(now time.Time, limit, stuckAfter time.Duration) (f finding) {
	for _, s := range ss.all {
		switch {
		case s.phase == begun:
			s.phase, s.since = seen, now
		case s.phase == seen && now.Sub(s.since) >= limit:
			s.phase, s.ended = overdue, now
			f.cancel = append(f.cancel, s.cancel)
		case s.phase == overdue && now.Sub(s.ended) >= abandonAfter:
			f.abandon = append(f.abandon, s.task)
			s.phase, s.task = abandoned, task{}
			ss.abandoned++
		}
		if s.phase >= seen && now.Sub(s.since) >= stuckAfter {
			f.stalled++
		}
	}
	return f
}

// watch ends the runs of a queue whose time is up, and reports if all its workers are stuck.
func (sub *Subscription) watch(q *queue) {
	limit, now := sub.limit(), time.Now()
	q.mu.Lock()
	f := q.inspect(now, limit, sub.stuckAfter())
	q.unlock()
	for _, cancel := range f.cancel {
		cancel(timeLimit(limit))
	}
	for _, t := range f.abandon {
		sub.abandonRun(t, fmt.Errorf("%w, and has not returned", timeLimit(limit)))
	}

	switch stalled := f.stalled == q.workers; {
	case q.stalled.Swap(stalled) == stalled:
	case stalled:
		sub.engine.Logger.Error("colony: a handler is stuck; all its workers are busy, and none has finished",
			"content_type", sub.contentType, "workers", q.workers, "for", sub.stuckAfter())
	default:
		sub.engine.Logger.Info("colony: a handler that was stuck is running again", "content_type", sub.contentType)
	}
}

// limit returns how long a run may take.
func (sub *Subscription) limit() time.Duration {
	if sub.options.Timeout > 0 {
		return sub.options.Timeout
	}
	var maxHold time.Duration
	for _, link := range sub.openFeeds()[0].Links() {
		if maxHold == 0 || link.MaxHold() < maxHold {
			maxHold = link.MaxHold()
		}
	}
	if maxHold == 0 {
		return math.MaxInt64 // no nsqd is there to take a retry, or to say what its limit is
	}
	return shortOf(maxHold)
}

// stuckAfter returns how long all workers may be busy before that counts as a fault.
func (sub *Subscription) stuckAfter() time.Duration {
	return max(sub.engine.Timeout, sub.options.Timeout)
}

// hung reports whether the queue is stalled, and every one of its runs has been abandoned.
func (q *queue) hung() bool {
	q.mu.Lock()
	defer q.unlock()
	return q.stalled.Load() && q.abandoned == q.workers
}

// stallErr returns an error while all workers are stuck.
func (sub *Subscription) stallErr() error {
	q := sub.queue
	if sub.batcher != nil {
		q = sub.batcher.pool
	}
	if !q.stalled.Load() || sub.ctx.Err() != nil {
		return nil
	}
	return fmt.Errorf("the handler of %.200q is stuck: all %d of its workers are busy, and none has finished for %v", sub.contentType, q.workers, sub.stuckAfter())
}

// abandonRun fails the events of a run whose handler has not returned.
func (sub *Subscription) abandonRun(t task, cause error) {
	if t.batch != nil {
		for _, job := range t.batch.jobs {
			job.bundle.abandoned.Store(true)
		}
		sub.batcher.settle(t.batch, cause)
		return
	}
	b := t.job.bundle
	if !b.pin() {
		return
	}
	defer b.complete(1)
	if e := new(wire.Envelope); e.Decode(t.job.record()) == nil && (e.Ask == 0 || sub.deadLetters) {
		b.abandoned.Store(true)
		t.job.settleBy(cause)
	}
}
