package delivery

import (
	"context"
	"slices"
)

// MaxDepth is how many handlers may wait for one another in a chain of calls.
const MaxDepth = 64

// A Caller is a running handler, as seen by a call that it makes.
type Caller struct {
	sub  *Subscription
	path []string // the handlers that wait for this one, outermost first
	// Job is the one whose worker makes the call, or nil if no request could need that worker.
	Job *Job
}

// CallerKey is the key under which a handler's context has its Caller.
type CallerKey struct{}

// slotKey is the key under which an event handler's context has its slot.
type slotKey struct{}

// CallerOf returns the handler whose context ctx is, or descends from.
func CallerOf(ctx context.Context) (c Caller, ok bool) {
	if c, ok = ctx.Value(CallerKey{}).(Caller); !ok {
		return c, false
	}
	if _, limited := ctx.Deadline(); ctx.Done() == nil && (c.Job == nil || !limited) {
		return c, false // the call has been detached from its handler
	}
	if s, _ := ctx.Value(slotKey{}).(*slot); s != nil && c.Job == nil && c.sub.batcher == nil {
		c.sub.queue.mu.Lock()
		defer c.sub.queue.unlock()
		c.Job = s.task.job
	}
	return c, true
}

// Caller returns the job's handler, for which the given ones are waiting.
func (j *Job) Caller(path []string) Caller { return Caller{j.bundle.sub, path, j} }

// Path returns the handlers that wait for a call of this one.
func (c Caller) Path() []string { return append(slices.Clip(c.path), c.sub.name) }

// Running returns the subscription of a job that is not settled yet, or else nil.
func (j *Job) Running() *Subscription {
	if state(j.state.Load()) != open {
		return nil
	}
	return j.bundle.sub
}

// Engine returns the engine that has received the job.
func (j *Job) Engine() *Engine { return j.bundle.sub.engine }

// A Pool is the workers of one subscription.
type Pool struct {
	Subscription *Subscription
	ContentType  string
	// Workers is how many requests it can run at once. A subscription that drains takes
	// no more, and so has only the workers that are busy.
	Workers int
}

// Pools returns those that are running a request, or could.
func (e *Engine) Pools() (pools []Pool) {
	for _, sub := range e.subscriptions() {
		q := sub.queue
		q.mu.Lock()
		workers := q.workers
		if q.draining && !q.hasWork() {
			workers = q.busy
		}
		q.unlock()
		if workers > 0 {
			pools = append(pools, Pool{sub, sub.contentType, workers})
		}
	}
	return pools
}
