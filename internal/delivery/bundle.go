package delivery

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/pool"
	"github.com/colonymq/colony/internal/wire"
)

// requeueDelay spaces out the redeliveries of a bundle for which a retry or a
// dead letter could not be published.
const requeueDelay = time.Second

// An Origin is the sender of a bundle, and the way back to it.
type Origin struct {
	Token    uint64 // 0 for a plain NSQ message
	Name, ID string
	Inbox    string
	Via      *broker.Node // the node through which the bundle came, or nil
}

// OriginOf returns the origin of a bundle that came through a node.
func OriginOf(h *wire.Header, via *broker.Node) *Origin {
	o := &Origin{Token: h.Token, Name: h.Name, ID: h.ID, Via: via}
	if h.Token != 0 {
		o.Inbox = names.Inbox(h.Token)
	}
	return o
}

// A bundle is a received NSQ message, with a job for each of its envelopes.
type bundle struct {
	wire.Bundle
	sub *Subscription
	// link and message are nil if nsqd no longer holds the bundle.
	link    *broker.Link
	message *nsq.Message

	from    *Origin
	topic   string
	arrived time.Time
	size    int
	// oversize marks a plain NSQ message that is too near the size limit to fit
	// in a bundle. It can only be requeued, which nsqd counts as an attempt.
	oversize bool

	// call marks calls that their caller has sent straight here. They have no link.
	call bool
	// tracked says that the ledger holds the numbers for this bundle.
	tracked bool
	claimed *wire.Bundle  // if it has made a claim: all that it had then
	frame   []byte        // its pooled buffer, if nsqd no longer holds it
	parts   *atomic.Int32 // if not nil, how many bundles still share that buffer
	alarm   *time.Timer   // set while it waits here because nsqd does not defer it
	charge  int           // its share of the subscription's credit

	jobs     []Job
	pending  atomic.Int32 // jobs that are not concluded, and pins
	partial  atomic.Bool  // some job has concluded other than as finished
	failed   atomic.Bool  // some outcome could not be published
	progress progress
	// abandoned says that some job has been settled while its worker still had it.
	abandoned atomic.Bool

	// Guarded by queue.mu.
	next       int     // the first job that no worker has taken
	expected   uint64  // the ID of its latest checkpoint
	checkpoint *bundle // the one that is in flight in its place
}

// own reports whether only this instance can handle the bundle.
func (b *bundle) own() bool { return b.link == nil && !b.call || b.sub.options.Broadcast }

// numbersOf returns the numbers of some of the bundle's jobs.
func (b *bundle) numbersOf(jobs []*Job) numbers.List {
	l := numbers.List{Sequence: b.Numbers.Sequence}
	for _, job := range jobs {
		n := b.Numbers.Set.At(int(job.index))
		l.Set.Add(numbers.Range{First: n, End: n + 1})
	}
	return l
}

// jobsIn returns the jobs that are in one of the states.
func (b *bundle) jobsIn(states ...state) (jobs []*Job) {
	for i := range b.jobs {
		if slices.Contains(states, state(b.jobs[i].state.Load())) {
			jobs = append(jobs, &b.jobs[i])
		}
	}
	return jobs
}

// makeJobs makes a job of each record.
func (b *bundle) makeJobs() {
	b.jobs = make([]Job, len(b.Records))
	for i := range b.jobs {
		b.jobs[i].bundle, b.jobs[i].index = b, int32(i)
	}
	b.pending.Store(int32(len(b.jobs)))
}

// settleFrom returns the jobs from an index on that were not settled yet. The
// caller decides their outcome.
func (b *bundle) settleFrom(first int) (jobs []*Job) {
	for i := first; i < len(b.jobs); i++ {
		if b.jobs[i].settle(settled) {
			jobs = append(jobs, &b.jobs[i])
		}
	}
	return jobs
}

// release tells the ledger that some other delivery is to run the jobs.
func (b *bundle) release(jobs []*Job) {
	if b.tracked {
		b.sub.engine.Ledger.Release(b.numbersOf(jobs))
	}
}

// conclude gives settled jobs their final state.
func (b *bundle) conclude(jobs []*Job, s state) {
	if s != finished {
		b.partial.Store(true)
	}
	if s == failed {
		b.failed.Store(true)
	}
	for _, job := range jobs {
		job.state.Store(int32(s))
	}
	b.complete(len(jobs))
}

// pin keeps the bundle from completing, and so its records valid, until the caller
// calls complete(1). It reports false if the bundle is complete already.
func (b *bundle) pin() bool {
	for n := b.pending.Load(); n > 0; n = b.pending.Load() {
		if b.pending.CompareAndSwap(n, n+1) {
			return true
		}
	}
	return false
}

// complete counts n concluded jobs. After the last it finishes the NSQ message, or
// requeues it if any outcome could not be published.
func (b *bundle) complete(n int) {
	if b.pending.Add(int32(-n)) != 0 {
		return
	}
	switch sub := b.sub; {
	case b.charge > 0:
		sub.engine.Window.Release(sub.credit, b.charge)
	case b.tracked && b.partial.Load():
		sub.engine.Ledger.Finish(b.numbersOf(b.jobsIn(finished)))
	case b.call && time.Since(b.arrived) < sweepInterval: // its caller is unlikely to have sent another copy
		sub.engine.Ledger.FinishQuietly(b.Numbers)
	case b.tracked:
		sub.engine.Ledger.Finish(b.Numbers)
	}
	b.respond(b.failed.Load())
	if c := b.takeCheckpoint(); c != nil {
		c.respond(b.failed.Load())
		b.sub.queue.unpark(c)
	}
	b.sub.queue.completed(b)
}

// respond settles the NSQ message, unless that has been done.
func (b *bundle) respond(requeue bool) {
	switch inUse := b.sub.queue.stopped.Load() || b.abandoned.Load(); {
	case b.message == nil && inUse:
	case b.message == nil:
		if b.parts == nil || b.parts.Add(-1) == 0 {
			pool.Put(b.frame)
		}
	case requeue:
		b.message.RequeueWithoutBackoff(requeueDelay)
	case inUse || b.claimed != nil:
		b.message.Finish() // a worker or a sweep may still be reading the records
	default:
		b.link.Recycle(b.message)
	}
}

// history returns what is known of the bundle's earlier deliveries.
func (b *bundle) history() history {
	h := history{attempts: b.Attempts, crashes: b.Crashes, isolated: b.Isolated, oversize: b.oversize}
	if b.oversize { // it cannot carry a count of its own
		h.crashes = max(int(b.message.Attempts)-1, 0)
	}
	return h
}
