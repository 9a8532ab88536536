package colony

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const maxRetryDelay = 5 * time.Minute

// again returns the header under which a parcel's records are published anew.
func (sub *subscription) again(p *intake.Parcel) wire.Header {
	h := p.Header
	h.Requeued, h.Attempts = true, attempt(p)-1
	return h
}

// retry settles a claimed job whose handler has failed.
func (sub *subscription) retry(job intake.Job, err error) {
	records, n := job.Alone(), attempt(job.Parcel)
	if n >= sub.attempts || isPermanent(err) {
		sub.deadLetter(job.Parcel, records, n, err)
		return
	}
	delay := wait.Backoff(sub.base, max(sub.base, maxRetryDelay), n-1)
	sub.s.log.Warn("colony: a handler failed; the message will be retried",
		"content_type", sub.contentType, "attempt", n, "delay", delay.Round(time.Millisecond), "error", err)
	sub.s.count(Retried, sub.contentType, 1)

	h := sub.again(job.Parcel)
	h.Attempts, h.Hops, h.Suspect, h.Due = n, 0, false, wire.Nanos(time.Now().Add(delay))
	sub.requeue(job.Parcel, h, records, 1)
}

// handBack gives claimed records up without using one of their attempts.
func (sub *subscription) handBack(p *intake.Parcel, records [][]byte, size int) {
	h := sub.again(p)
	h.Hops++
	sub.requeue(p, h, records, size)
}

// split makes each claimed record a suspect that travels alone.
func (sub *subscription) split(p *intake.Parcel, records [][]byte) {
	h := sub.again(p)
	h.Suspect, h.Attempts = true, p.Attempts+suspectDeaths // further deliveries were to an older release
	sub.requeue(p, h, records, 1)
}

// requeue publishes claimed records again for this service, in bundles of the
// given size. Each is released only when nsqd has it.
func (sub *subscription) requeue(p *intake.Parcel, h wire.Header, records [][]byte, size int) {
	s := sub.s
	switch {
	case sub.broadcast || p.Link == nil:
		sub.requeueHere(p, h, records)
	case s.accepting.Err() != nil && s.roster.Err() != nil:
		p.Release(len(records), false) // leaving, with NSQ out of reach: it redelivers what it still has
	case p.Bare:
		p.Message.RequeueWithoutBackoff(time.Until(wire.Time(h.Due)))
		p.Release(len(records), true)
	default:
		dest := outbox.Dest{ContentType: sub.contentType, Service: s.Name, Anchored: h.Suspect}
		for piece := range slices.Chunk(records, size) {
			s.republish(dest, wire.Bundle{Header: h, Records: piece}.Encode(), wire.Time(h.Due), p, len(piece))
		}
	}
}

// requeueHere is requeue for records that are this instance's alone.
func (sub *subscription) requeueHere(p *intake.Parcel, h wire.Header, records [][]byte) {
	s := sub.s
	h.ContentType = sub.contentType
	b := wire.Bundle{Header: h, Records: records}
	switch {
	case sub.waiting.admit(sub, p, b):
		p.Release(len(records), true)
	case s.accepting.Err() != nil:
		s.orphan(&h, records)
		p.Release(len(records), true)
	case sub.waiting.isClosed(): // the next Consume finds them in the inbox
		s.republish(outbox.Dest{Instance: s.token}, b.Encode(), time.Time{}, p, len(records))
	default: // the waiting room is full
		s.republish(outbox.Dest{Instance: s.token}, b.Encode(), wire.Time(h.Due), p, len(records))
	}
}

// republish queues a body that takes the place of n records of a parcel.
func (s *Service) republish(dest outbox.Dest, body []byte, due time.Time, p *intake.Parcel, n int) {
	s.outbox.Return(s.timeout.Duration, dest, body, due, outbox.Notice{Waiter: &republished{s, p, dest, body, due}, Tag: uint64(n)})
}

// republished releases records once their replacement is safe.
type republished struct {
	s    *Service
	p    *intake.Parcel
	dest outbox.Dest
	body []byte
	due  time.Time
}

func (r *republished) Published(n uint64, err error) {
	switch {
	case err == nil:
	case r.p.Message == nil && errors.Is(err, context.DeadlineExceeded) && r.s.accepting.Err() == nil:
		// This is the only copy, so outlast the outage.
		r.s.republish(r.dest, r.body, r.due, r.p, int(n))
		return
	case r.p.Message == nil:
		r.s.log.Error("colony: lost a message for this instance that could not be published again", "content_type", r.p.ContentType, "error", err)
	case !errors.Is(err, ErrClosed):
		r.s.log.Warn("colony: could not publish a retry or dead letter; nsqd will deliver its bundle again", "topic", r.p.Topic, "error", err)
	}
	r.p.Release(int(n), err == nil)
}
