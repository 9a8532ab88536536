package rpc

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/wire"
)

// errAbandoned means that the request which was to compute a cached query will
// not answer, so one of those that have waited for it must run.
var errAbandoned = errors.New("the request was not answered")

// A result is the first response to a cached query, as the cache stores it.
type result struct {
	record []byte
	err    error
}

func resultOf(e *wire.Envelope) result {
	switch {
	case e == nil:
		return result{err: errAbandoned}
	case e.Step == wire.Failed:
		return result{err: &Failure{e.Code, e.Text}}
	}
	return result{record: (&wire.Envelope{ContentType: e.ContentType, Header: e.Header, Payload: e.Payload}).Record()}
}

// query answers a request that has a cache key. On a miss the request leaves its
// worker while it waits, and gets one again if it is the one that must run.
func (ep *Endpoint) query(d *delivery.Delivery, in *incoming, start starter) {
	key := wire.Key{Space: d.ContentType, Name: d.CacheKey}
	if record, ok := ep.Cache.Peek(key); ok {
		in.respondFromCache(key, result{record: record})
	} else {
		go ep.fetch(in, key, time.Duration(d.CacheTTL), start) // a drain waits for the job, and so for this
	}
}

// fetch answers a query with the response of whichever request computes it first.
func (ep *Endpoint) fetch(in *incoming, key wire.Key, ttl time.Duration, start starter) {
	subscribed := in.job.Context()
	ctx, cancel := context.WithTimeout(subscribed, max(time.Until(wire.Time(in.expires)), ep.Timeout.Duration))
	defer cancel()
	var taken atomic.Bool // the job has been resumed or answered
	run := func(ctx context.Context) ([]byte, error) {
		if taken.Swap(true) {
			return nil, errAbandoned
		}
		ep.LookedUp(key.Space, false)
		first := make(chan result, 1)
		in.job.Resume(func(d *delivery.Delivery) {
			in.first, in.ctx.shared, in.query = first, true, queryHash(key.Space, key.Name)
			if in.expires != 0 { // callers with more time may be waiting
				in.ctx.deadline = max(in.expires, wire.Nanos(time.Now().Add(ep.Timeout.Duration)))
			}
			start(d, in)
		})
		select {
		case r := <-first:
			return r.record, r.err
		case <-ctx.Done():
		case <-subscribed.Done():
		}
		return nil, errAbandoned
	}

	r := result{err: errAbandoned}
	for errors.Is(r.err, errAbandoned) && !taken.Load() && ctx.Err() == nil {
		r.record, _, r.err = ep.Cache.Fetch(ctx, key, ttl, run)
	}
	switch _, fromHandler := errors.AsType[*Failure](r.err); {
	case subscribed.Err() != nil: // the drain hands the job back
	case r.err != nil && !fromHandler:
		_, _ = run(ctx) // the cache cannot help, so the handler responds by itself
	case !taken.Swap(true):
		in.respondFromCache(key, r)
	}
}

func (in *incoming) respondFromCache(key wire.Key, r result) {
	var e wire.Envelope
	if r.err == nil {
		r.err = e.Decode(r.record)
	}
	if r.err != nil {
		in.respond(in.endpoint.failed(r.err))
		return
	}
	in.endpoint.LookedUp(key.Space, true)
	e.Step, e.CacheHit = wire.Last, true
	in.respond(&e)
}
