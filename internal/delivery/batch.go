package delivery

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/wire"
)

// MaxBatch is the largest size of a batch.
const MaxBatch = 100_000

// Batching describes a handler that takes several events at once.
type Batching struct {
	Size int
	Wait time.Duration // from a batch's first event until it runs, full or not
	// New returns an empty Batch with room for n events.
	New func(n int) Batch
}

// A Batch is the events of one run, in the form that their handler takes. It runs once,
// and may then be empty.
type Batch interface {
	// Add must not keep the Delivery or its Payload.
	Add(*Delivery)
	Run(context.Context) error
}

// A batch is the jobs of one run.
type batch struct {
	jobs      []*Job
	part      bool      // of a batch that has failed
	due       time.Time // a part runs no earlier; any other batch then runs without being full
	startedAt time.Time
	settled   atomic.Bool // its run has a result

	// These are for the open batch.
	bytes   int
	closed  bool      // it takes no more jobs
	readyAt time.Time // since when it has waited only for its turn; zero until then
	polled  int       // len(jobs) at the last poll
	starved bool      // at the last poll, no more jobs could come
}

// weight returns about how many of its bundle's bytes are the job's.
func (j *Job) weight() int { return j.bundle.size/len(j.bundle.jobs) + 1 }

func (j *Job) isOpen() bool { return state(j.state.Load()) == open }

func weightOf(jobs []*Job) (bytes int) {
	for _, job := range jobs {
		bytes += job.weight()
	}
	return bytes
}

// run gives a batch to the handler, on a worker of the pool.
func (bt *batcher) run(t task, d *Delivery) {
	b, events := t.batch, bt.New(len(t.batch.jobs))
	add := events.Add
	for _, job := range b.jobs {
		if job.isOpen() { // a corrupt one becomes a dead letter in its first run
			bt.sub.work(task{job: job, work: add}, d)
		}
	}
	ctx, cancel := bt.sub.context(d)
	err := ErrExited
	defer func() {
		err = resultOf(ctx, err)
		cancel()
		bt.settle(b, err)
		bt.mu.Lock()
		bt.running, bt.jammed = bt.running-1, false
		bt.advance()
	}()
	err = events.Run(ctx)
}

// settle applies the result of a batch's run, unless it has one already.
func (bt *batcher) settle(b *batch, err error) {
	if b.settled.Swap(true) {
		return
	}
	sub := bt.sub
	if err != nil && sub.ctx.Err() != nil { // the drain has caused the failure
		sub.interrupted.Store(true)
		bt.handBack(b)
		return
	}
	split := err != nil && len(b.jobs) > 1
	if first := slices.IndexFunc(b.jobs, (*Job).isOpen); split && !b.part && first >= 0 {
		sub.engine.Logger.Warn("colony: a batch failed; its events will run again in smaller batches",
			"content_type", sub.contentType, "events", len(b.jobs), "first_message_id", b.jobs[first].messageID(), "error", err)
	}
	if !split {
		if err == nil {
			finishAll(b.jobs)
		} else {
			b.jobs[0].Fail(err)
		}
		sub.queue.batched.Add(-int64(weightOf(b.jobs)))
	}
	bt.mu.Lock()
	if err == nil {
		bt.narrowing.succeeded(time.Now())
	} else {
		bt.narrowing.failed(b, err, time.Now())
	}
	bt.advance()
}

// finishAll is Finish for many jobs. It completes those that share a bundle together.
func finishAll(jobs []*Job) {
	n := 0
	for i, job := range jobs {
		if job.settleForHandler(finished) {
			n++
		}
		if n > 0 && (i+1 == len(jobs) || jobs[i+1].bundle != job.bundle) {
			job.bundle.complete(n)
			n = 0
		}
	}
}

// handBack returns a batch's jobs to the service, without using an attempt.
func (bt *batcher) handBack(b *batch) {
	byBundle := map[*bundle][]*Job{}
	for _, job := range b.jobs {
		if job.settle(settled) {
			byBundle[job.bundle] = append(byBundle[job.bundle], job)
		}
	}
	now := time.Now()
	for from, jobs := range byBundle {
		h := from.nextHeader()
		if b.part && b.due.After(now) {
			h.Due = wire.Nanos(b.due)
		}
		if from.own() { // or else they would come straight back
			h.Due = max(h.Due, wire.Nanos(now.Add(maxPause)))
		}
		bt.sub.requeue(jobs, h, len(jobs))
	}
	bt.sub.queue.batched.Add(-int64(weightOf(b.jobs)))
}

// own reports whether a batch has an event that only this instance can handle.
func (b *batch) own() bool {
	return slices.ContainsFunc(b.jobs, func(job *Job) bool { return job.bundle.own() })
}

// movable reports whether handing a batch back would cost none of its events an attempt.
func (b *batch) movable() bool {
	return !slices.ContainsFunc(b.jobs, func(job *Job) bool { return job.bundle.oversize })
}
