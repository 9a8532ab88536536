package rpc

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wire"
)

// An incoming request is one that this instance is answering.
type incoming struct {
	Responder
	job     *delivery.Job
	ctx     requestContext
	expires int64 // the caller's deadline in Unix nanoseconds, or 0
	started int64 // when its handler did
	path    []string
	query   uint64 // the queryHash of what its handler computes for the cache, or 0
}

func (in *incoming) id() requestID { return requestID{in.to.Token, in.ask} }

// A starter passes a request on to its handler.
type starter func(*delivery.Delivery, *incoming)

// Func returns the Work that runs f for each request. f may stream responses
// through the Responder. What it returns is the last response.
func (ep *Endpoint) Func(f func(context.Context, *delivery.Delivery, *Responder) ([]byte, error)) delivery.Work {
	return ep.work(false, func(d *delivery.Delivery, in *incoming) {
		payload, err := []byte(nil), delivery.ErrExited
		defer func() { in.returned(payload, err) }()
		payload, err = f(&in.ctx, d, &in.Responder)
	})
}

// Offer returns the Work that passes each request to offer, which settles its
// job and reports whether a handler took it. That handler may respond any
// number of times, at any time.
func (ep *Endpoint) Offer(offer func(*delivery.Delivery, *Responder) bool) delivery.Work {
	return ep.work(true, func(d *delivery.Delivery, in *incoming) {
		if !offer(d, &in.Responder) {
			in.end(nil)
		}
	})
}

func (ep *Endpoint) work(endless bool, start starter) delivery.Work {
	took := new(runTime)
	if endless {
		took = nil
	}
	ifWanted := func(d *delivery.Delivery, in *incoming) {
		in.started = in.job.Now().UnixNano()
		left, waited := time.Duration(in.expires-in.started), time.Duration(in.started-d.Time)
		switch {
		case in.expires != 0 && left <= 0, ep.cancelled.has(in.id()):
		case in.expires != 0 && took != nil && !took.fits(left, waited) && !took.probe(in.started):
			ep.Shed(d.ContentType, 1)
		default:
			start(d, in)
			return
		}
		in.end(nil)
		in.job.Finish()
	}
	return func(d *delivery.Delivery) {
		in := &incoming{
			Responder: Responder{endpoint: ep, to: d.From, ask: d.Ask, shared: d.Shared, endless: endless, runTime: took, credit: maxCredit},
			job:       d.Job, expires: d.Deadline, path: d.Path,
		}
		in.ctx.deadline, in.ctx.in = d.Deadline, in
		if d.Attempt > 1 {
			in.attempt = d.Attempt
		}
		if ep.meet(d.Job); d.CacheKey != "" {
			ep.query(d, in, ifWanted)
		} else {
			ifWanted(d, in)
		}
	}
}

// returned settles a request by what its handler has returned.
func (in *incoming) returned(payload []byte, err error) {
	in.ctx.finish()
	switch {
	case err == nil:
		in.respond(&wire.Envelope{Step: wire.Last, Payload: payload})
	case in.job.Context().Err() != nil: // the drain has caused the failure
		in.job.HandBack()
	default:
		in.respond(in.endpoint.failed(err))
	}
	in.end(nil)
}

// respond settles a request with its last response. If that cannot be sent, the
// caller gets the reason in its place.
func (in *incoming) respond(e *wire.Envelope) {
	if in.isLarge(e) {
		in.respondLarge(e)
		return
	}
	in.job.Respond(func(c outbox.Callback) bool {
		ep, now := in.endpoint, in.job.Now()
		if e.Time = now.UnixNano(); in.started != 0 && in.runTime != nil {
			in.runTime.observe(time.Duration(e.Time-in.started), in.expires != 0 && e.Time >= in.expires)
		}
		if in.expires != 0 && e.Time >= in.expires {
			in.end(e) // the caller has its own error by now
			return false
		}
		l := ep.Timeout.Limit(in.job.Context(), now)
		batch, err := in.Send(l, e, c)
		if err != nil && e.Step != wire.Done {
			failure := ep.failed(fmt.Errorf("response: %w", err))
			failure.Time = e.Time
			batch, err = in.Send(l, failure, c)
		}
		return batch != nil && err == nil
	})
}

func (ep *Endpoint) failed(err error) *wire.Envelope {
	f, ok := errors.AsType[*Failure](err) // as the cache passes it on
	if !ok {
		f = ep.FailureOf(err)
	}
	return &wire.Envelope{Step: wire.Failed, Code: f.Code, Text: f.Text}
}
