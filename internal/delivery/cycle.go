package delivery

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/colonymq/colony/internal/wire"
)

// A handler may call a service that calls it back. If all its workers do so at once,
// none is left for those calls, and all would wait until their deadline. So a request
// carries the handlers that are waiting for it, and the queue can see the cycle.

// MaxDepth is how many handlers may wait for one another in a chain of calls.
const MaxDepth = 64

// lookAheadAfter is the number of ticks after which a queue looks for such a request in nsqd.
const lookAheadAfter = 5

// A Caller is a running handler, as seen by a call that it makes.
type Caller struct {
	sub   *Subscription
	path  []string      // the handlers that wait for this one, outermost first
	calls *atomic.Int32 // for which it waits; nil for an event, of which each call counts as a worker
}

// CallerKey is the key under which a handler's context has its Caller.
type CallerKey struct{}

// CallerOf returns the handler whose context ctx is, or descends from.
func CallerOf(ctx context.Context) (c Caller, ok bool) {
	c, ok = ctx.Value(CallerKey{}).(Caller)
	if ok && c.calls == nil {
		return c, ctx.Done() != nil // or else the call has been detached from its handler
	}
	_, limited := ctx.Deadline()
	return c, ok && (limited || ctx.Done() != nil)
}

// Caller returns the job's handler, for which the given ones are waiting.
func (j *Job) Caller(path []string, calls *atomic.Int32) Caller {
	return Caller{j.bundle.sub, path, calls}
}

// Path returns the handlers that wait for a call of this one.
func (c Caller) Path() []string { return append(slices.Clip(c.path), c.sub.name) }

// Wait says that the handler begins to wait for a call, or with -1 that it has its answer.
func (c Caller) Wait(delta int32) {
	if c.calls != nil && c.calls.Add(delta) != max(delta, 0) {
		return
	}
	if q := c.sub.queue; int(c.sub.calling.Add(delta)) >= q.workers && delta > 0 {
		q.mu.Lock()
		defer q.unlock()
		q.startTicker()
	}
}

// lookAhead follows a tick. If all workers have long been waiting for calls, it asks nsqd
// for more than they can start, since the call that they wait for may be among those.
func (q *queue) lookAhead(nested bool) {
	if q.nestedTicks++; !nested {
		q.nestedTicks = 0
	}
	if q.nestedTicks >= lookAheadAfter && !q.paused && !q.full() {
		for _, l := range q.lanes {
			l.ready = max(l.ready, 2*l.inFlight+1)
		}
	}
}

// breakCycles fails the requests that wait for a worker which is waiting for them, unless
// another replica may yet take them. It is called when no job has started for a tick, and
// all workers are waiting for calls.
func (sub *Subscription) breakCycles() {
	alone := sub.queue.alone()
	q, cycles := sub.queue, map[*Job]string{}
	for _, r := range q.pinWaiting() {
		b := r.bundle
		for i := r.first; i < len(b.jobs) && (alone || b.Hops > 1 || b.own()); i++ {
			var e wire.Envelope
			if e.Decode(b.Records[i]) == nil && e.Ask != 0 && slices.Contains(e.Path, sub.name) {
				cycles[&b.jobs[i]] = strings.Join(append(e.Path[slices.Index(e.Path, sub.name):], sub.name), " → ")
			}
		}
		b.complete(1)
	}
	affected := map[*bundle]bool{}
	for job := range cycles {
		affected[job.bundle] = true
	}

	q.mu.Lock()
	removed := q.remove(func(b *bundle) bool { return affected[b] })
	q.unlock()
	for _, r := range removed {
		for i := r.first; i < len(r.bundle.jobs); i++ {
			if t := (task{job: &r.bundle.jobs[i]}); cycles[t.job] != "" {
				sub.work(t, &Delivery{Cycle: cycles[t.job]})
			} else {
				q.resume(t)
			}
		}
	}
}

// pinWaiting pins and returns the bundles that have jobs which no worker has taken.
func (q *queue) pinWaiting() (waiting []rest) {
	q.mu.Lock()
	defer q.unlock()
	for _, l := range q.lanes {
		for _, b := range l.bundles {
			if b.pin() {
				waiting = append(waiting, rest{b, b.next})
			}
		}
	}
	return waiting
}
