package delivery

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wire"
)

// The functions here take settled jobs of one bundle, and complete them once
// their replacement is safe.

// nextHeader returns the header under which the bundle's records are published again.
func (b *bundle) nextHeader() wire.Header {
	h := b.Header
	h.Requeued, h.Attempts = true, b.history().attempt()-1
	return h
}

// retry schedules the next attempt of a job whose handler has failed.
func (sub *Subscription) retry(job *Job, err error) {
	b := job.bundle
	attempt := b.history().attempt()
	delay, ok := sub.options.retryDelay(attempt, err)
	if !ok {
		sub.deadLetter(b, [][]byte{job.record()}, attempt, err)
		return
	}
	sub.engine.Logger.Warn("colony: a handler failed; the message will be retried",
		"content_type", sub.contentType, "attempt", attempt, "delay", delay.Round(time.Millisecond), "error", err)
	sub.engine.Retried(sub.contentType, 1)

	h := b.nextHeader()
	h.Attempts, h.Hops, h.Isolated, h.Due = attempt, 0, false, wire.Nanos(time.Now().Add(delay))
	sub.requeue([]*Job{job}, h, 1)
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
	h.Isolated, h.Attempts = true, b.Attempts+isolateAfter // any further deliveries were to an older release
	sub.requeue(jobs, h, 1)
}

// requeue publishes jobs again for this service, in bundles of the given size.
func (sub *Subscription) requeue(jobs []*Job, h wire.Header, size int) {
	e, b := sub.engine, jobs[0].bundle
	switch {
	case sub.options.Broadcast || b.link == nil:
		sub.requeueHere(b, wire.Bundle{Header: h, Records: records(jobs)})
	case e.leaving() && e.Roster.Err() != nil:
		b.complete(len(jobs), false) // NSQ is out of reach, and will redeliver the bundle
	case b.oversize:
		b.message.RequeueWithoutBackoff(time.Until(wire.Time(h.Due)))
		b.complete(len(jobs), true)
	default:
		dest := outbox.Dest{ContentType: sub.contentType, Service: e.Self.Name, SameNode: h.Isolated}
		for piece := range slices.Chunk(records(jobs), size) {
			(&replacement{b, len(piece), dest, wire.Bundle{Header: h, Records: piece}.Encode(), wire.Time(h.Due)}).publish()
		}
	}
}

// requeueHere is requeue for messages that only this instance can handle.
func (sub *Subscription) requeueHere(b *bundle, next wire.Bundle) {
	e, n := sub.engine, len(next.Records)
	next.ContentType = sub.contentType
	switch inbox := (outbox.Dest{Instance: e.Self.Token}); {
	case sub.delayed.add(b, next):
		b.complete(n, true)
	case e.leaving():
		e.abandon(&next)
		b.complete(n, true)
	case sub.delayed.isClosed(): // the next Consume finds them in the inbox
		(&replacement{b, n, inbox, next.Encode(), time.Time{}}).publish()
	default: // too many are delayed already
		(&replacement{b, n, inbox, next.Encode(), wire.Time(next.Due)}).publish()
	}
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
	parent *bundle
	jobs   int
	dest   outbox.Dest
	body   []byte
	due    time.Time
}

func (r *replacement) publish() {
	e := r.parent.sub.engine
	e.Outbox.Republish(e.Timeout, r.dest, r.body, r.due, r)
}

// Published implements outbox.Listener.
func (r *replacement) Published(_ uint64, err error) {
	switch e, onlyCopy := r.parent.sub.engine, r.parent.message == nil; {
	case err == nil:
	case onlyCopy && errors.Is(err, context.DeadlineExceeded) && !e.leaving():
		r.publish()
		return
	case onlyCopy:
		e.Logger.Error("colony: lost a message for this instance that could not be published again", "content_type", r.parent.ContentType, "error", err)
	case !errors.Is(err, broker.ErrClosed):
		e.Logger.Warn("colony: could not publish a retry or dead letter; nsqd will deliver its bundle again", "topic", r.parent.topic, "error", err)
	}
	r.parent.complete(r.jobs, err == nil)
}
