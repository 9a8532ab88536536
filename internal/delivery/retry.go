package delivery

import (
	"errors"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wire"
)

// The functions here take settled jobs of one bundle, and conclude them once
// their replacement is safe.

// nextHeader returns the header under which the bundle's records are published again.
func (b *bundle) nextHeader() wire.Header {
	h := b.Header
	h.Requeued, h.Checkpoint = true, 0
	return h
}

// retry schedules the next attempt of a job whose handler has failed.
func (sub *Subscription) retry(job *Job, err error) {
	b := job.bundle
	attempt := b.history().attempt()
	delay, ok := sub.options.retryDelay(attempt, err)
	if !ok {
		sub.deadLetter([]*Job{job}, [][]byte{job.record()}, attempt, err)
		return
	}
	sub.engine.Logger.Warn("colony: a handler failed; the message will be retried",
		"content_type", sub.contentType, "message_id", job.messageID(), "attempt", attempt, "delay", delay.Round(time.Millisecond), "error", err)
	sub.engine.Retried(sub.contentType, 1)

	h := b.nextHeader()
	h.Attempts, h.Hops, h.Isolated, h.Due = attempt, 0, false, wire.Nanos(time.Now().Add(delay))
	if jobs := []*Job{job}; b.own() || b.oversize {
		sub.requeue(jobs, h, 1)
	} else {
		// The failed attempt's number is finished, so the next one needs a new number.
		h.Doubtful, h.Optional = false, wire.Optional{Numbers: sub.engine.retries.Next(1)}
		sub.replace(jobs, finished, wire.Bundle{Header: h, Records: records(jobs)})
	}
}

// handBack returns jobs to the service, in bundles of the given size, without
// using one of their attempts.
func (sub *Subscription) handBack(jobs []*Job, size int) {
	h := jobs[0].bundle.nextHeader()
	h.Hops++
	sub.requeue(jobs, h, size)
}

// isolate publishes each job in a bundle of its own, marked to run alone.
func (sub *Subscription) isolate(jobs []*Job) {
	b := jobs[0].bundle
	h := b.nextHeader()
	h.Isolated, h.Attempts, h.Crashes = true, h.Attempts+h.Crashes, 0
	sub.requeue(jobs, h, 1)
}

// requeue has jobs delivered again with their numbers, in bundles of the given size.
func (sub *Subscription) requeue(jobs []*Job, h wire.Header, size int) {
	b := jobs[0].bundle
	if b.own() {
		sub.requeueOwn(jobs, h)
		return
	}
	b.release(jobs) // first, because the copy may come straight back here
	if b.oversize {
		b.message.RequeueWithoutBackoff(time.Until(wire.Time(h.Due)))
		b.conclude(jobs, moved)
		return
	}
	for piece := range slices.Chunk(jobs, size) {
		h.Numbers = b.numbersOf(piece)
		sub.replace(piece, moved, wire.Bundle{Header: h, Records: records(piece)})
	}
}

// replace publishes a bundle for this service, in the place of some jobs.
func (sub *Subscription) replace(jobs []*Job, outcome state, next wire.Bundle) {
	r := &replacement{jobs, outcome, sub.privateDest(&next.Header), next.Encode(), wire.Time(next.Due)}
	if e := sub.engine; e.leaving() && e.Roster.Err() != nil {
		r.Published(0, broker.ErrClosed) // NSQ is out of reach, and will redeliver the bundle
	} else {
		r.publish()
	}
}

// publishCopy publishes a bundle for this service, without settling any job.
func (sub *Subscription) publishCopy(b wire.Bundle, listener outbox.Listener) {
	b.Requeued = true
	sub.engine.Outbox.Republish(sub.engine.Timeout, sub.privateDest(&b.Header), b.Encode(), wire.Time(b.Due), listener)
}

// privateDest returns the destination of what this service publishes for itself.
func (sub *Subscription) privateDest(h *wire.Header) outbox.Dest {
	return outbox.Dest{ContentType: sub.contentType, Service: sub.engine.Self.Name, SameNode: h.Isolated}
}

func records(jobs []*Job) [][]byte {
	records := make([][]byte, len(jobs))
	for i, job := range jobs {
		records[i] = job.record()
	}
	return records
}

// A replacement is an NSQ message that takes the place of some jobs of a bundle.
type replacement struct {
	jobs    []*Job
	outcome state // of the jobs, once nsqd has the message
	dest    outbox.Dest
	body    []byte
	due     time.Time
}

func (r *replacement) publish() {
	e := r.jobs[0].bundle.sub.engine
	e.Outbox.Republish(e.Timeout, r.dest, r.body, r.due, r)
}

// Published implements outbox.Listener.
func (r *replacement) Published(_ uint64, err error) {
	b := r.jobs[0].bundle
	if err == nil {
		b.conclude(r.jobs, r.outcome)
		return
	}
	if !errors.Is(err, broker.ErrClosed) {
		b.sub.engine.Logger.Warn("colony: could not publish a retry or dead letter; nsqd will deliver its bundle again", "topic", b.topic, "error", err)
	}
	if r.outcome == finished { // or else they are released already
		b.release(r.jobs)
	}
	b.conclude(r.jobs, failed)
}

// A listenerFunc is an outbox.Listener for one message.
type listenerFunc func(error)

func (f listenerFunc) Published(_ uint64, err error) { f(err) }
