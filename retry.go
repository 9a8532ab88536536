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

const (
	maxRetryDelay = 5 * time.Minute
	// A bundle that was in flight at this many deaths is split into suspects.
	suspectDeaths = 2
	// A suspect that was alone at this many is given up, attempts left or not.
	killerDeaths = 3
)

var errKiller = errors.New("the process died, or lost its connection, each time it handled this message")

// deaths returns how often nsqd delivered a parcel before without hearing back.
// colony publishes a message anew where others would requeue it, so that this
// count means something.
func deaths(p *intake.Parcel) int {
	if p.Message == nil || p.Reason != "" { // listing dead letters requeues them
		return 0
	}
	return max(int(p.Message.Attempts)-1, 0)
}

func attempt(p *intake.Parcel) int { return p.Attempts + deaths(p) + 1 }

func (sub *subscription) isSuspect(p *intake.Parcel) bool {
	return deaths(p) >= suspectDeaths && !p.Suspect && !sub.broadcast && !sub.deadLetters && !sub.isBare(p)
}

func (sub *subscription) isKiller(p *intake.Parcel) bool {
	spent := deaths(p) >= suspectDeaths && attempt(p) > sub.attempts
	return p.Suspect && (spent || deaths(p) >= killerDeaths) || spent && !sub.deadLetters && sub.isBare(p)
}

// isBare reports whether a parcel is a plain NSQ message so near the size limit
// that it cannot be put in a bundle, and must stay as it is.
func (sub *subscription) isBare(p *intake.Parcel) bool {
	return p.Token == 0 && !p.Requeued && p.Reason == "" && p.Message != nil &&
		p.Size+len(sub.contentType) > sub.s.cluster.MaxMessage()-wire.Headroom
}

// again returns the header under which a parcel's records are published anew.
func (sub *subscription) again(p *intake.Parcel) wire.Header {
	h := p.Header
	h.Requeued, h.Attempts = true, attempt(p)-1
	return h
}

// retry settles a claimed job whose handler has failed.
func (sub *subscription) retry(job intake.Job, err error) {
	records, n := [][]byte{job.Record()}, attempt(job.Parcel)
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
	case sub.isBare(p):
		p.Message.RequeueWithoutBackoff(time.Until(wire.Time(h.Due)))
		p.Release(len(records), true)
	default:
		l, dest := s.timeout.Limit(sub.ctx, time.Now()), outbox.Dest{ContentType: sub.contentType, Service: s.Name, Anchored: h.Suspect}
		for piece := range slices.Chunk(records, size) {
			s.republish(l, dest, wire.Bundle{Header: h, Records: piece}.Encode(), wire.Time(h.Due), p, len(piece))
		}
	}
}

// requeueHere is requeue for records that are this instance's alone.
func (sub *subscription) requeueHere(p *intake.Parcel, h wire.Header, records [][]byte) {
	s := sub.s
	h.ContentType = sub.contentType
	b, l := wire.Bundle{Header: h, Records: records}, s.timeout.Limit(sub.ctx, time.Now())
	switch {
	case sub.waiting.admit(sub, p, b):
		p.Release(len(records), true)
	case s.accepting.Err() != nil:
		s.orphan(&h, records, l)
		p.Release(len(records), true)
	case sub.waiting.isClosed(): // the next Consume finds them in the inbox
		s.republish(l, outbox.Dest{Instance: s.token}, b.Encode(), time.Time{}, p, len(records))
	default: // the waiting room is full
		s.republish(l, outbox.Dest{Instance: s.token}, b.Encode(), wire.Time(h.Due), p, len(records))
	}
}

// republish queues a body that takes the place of n records of a parcel.
func (s *Service) republish(l wait.Limit, dest outbox.Dest, body []byte, due time.Time, p *intake.Parcel, n int) {
	notice := outbox.Notice{Waiter: &republished{s, p, dest, body, due}, Tag: uint64(n)}
	if _, err := s.outbox.AddWhole(l, dest, body, due, notice); err != nil {
		notice.Waiter.Published(notice.Tag, err)
	}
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
		go r.s.republish(r.s.timeout.Limit(r.s.working, time.Now()), r.dest, r.body, r.due, r.p, int(n))
		return
	case r.p.Message == nil:
		r.s.log.Error("colony: lost a message for this instance that could not be published again", "content_type", r.p.ContentType, "error", err)
	case !errors.Is(err, ErrClosed):
		r.s.log.Warn("colony: could not publish a retry or dead letter; nsqd will deliver its bundle again", "topic", r.p.Topic, "error", err)
	}
	r.p.Release(int(n), err == nil)
}
