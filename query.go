package colony

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/wire"
)

// errAbandoned means that the request which was to compute a cached query will
// not answer, so one of those that waited for it must run.
var errAbandoned = errors.New("the request was not answered")

// computed is the first response to a cached query, as the cache stores it.
type computed struct {
	record []byte
	err    error
}

// Invalidate removes a cached query's response from every replica of this
// service, which must be the one that answers it. An answer that is still being
// computed is not stored. The guarantee is that of [Cache.Delete].
func (s *Service) Invalidate(ctx context.Context, contentType, cacheKey string) error {
	err := s.invalid
	switch {
	case contentType == "":
		err = errNoContentType
	case cacheKey == "":
		err = errors.New("the cache key is empty")
	case err == nil:
		err = s.store.Delete(ctx, wire.Key{Space: contentType, Name: cacheKey})
	}
	if err == nil {
		v := s.roster.View()
		if others := v.Consumers(contentType); len(others) > 0 && !v.MayAnswer(s.Name, contentType) {
			err = fmt.Errorf("service %q answers it and holds its responses, so invalidate them there", others[0].Members[0].Name)
		}
	}
	return s.failure("invalidate", contentType, err)
}

// query takes a request with a cache key, and reports whether the handler is to
// run it now. On a miss the job is set aside, so that it holds no worker while
// it waits, and comes here a second time if it is the one that must run.
func (sub *subscription) query(job intake.Job, e *wire.Envelope, req *request) (run bool) {
	if first, resumed := sub.computing.LoadAndDelete(job); resumed {
		req.first = first.(chan computed)
		if e.Deadline != 0 { // callers with more time may be waiting
			req.ctx.deadline = max(e.Deadline, wire.Nanos(time.Now().Add(sub.s.timeout.Duration)))
		}
		return true
	}
	key := wire.Key{Space: sub.contentType, Name: e.CacheKey}
	if record, ok := sub.s.store.Peek(key); ok {
		sub.respondFromCache(job, req, computed{record: record})
	} else {
		go sub.fetch(job, req, key, time.Duration(e.CacheTTL)) // the queue waits for the job, and so for this
	}
	return false
}

// fetch answers a query from whichever request computes it first.
func (sub *subscription) fetch(job intake.Job, req *request, key wire.Key, ttl time.Duration) {
	ctx, cancel := context.WithTimeout(sub.ctx, max(time.Until(wire.Time(req.expires)), sub.s.timeout.Duration))
	defer cancel()
	var taken atomic.Bool // the job has been resumed or answered
	run := func(ctx context.Context) ([]byte, error) {
		if taken.Swap(true) {
			return nil, errAbandoned
		}
		first := make(chan computed, 1)
		sub.s.countLookup(sub.contentType, false)
		sub.computing.Store(job, first)
		sub.queue.Resume(job)
		select {
		case c := <-first:
			return c.record, c.err
		case <-ctx.Done():
		case <-sub.ctx.Done():
		}
		return nil, errAbandoned
	}

	c := computed{err: errAbandoned}
	for errors.Is(c.err, errAbandoned) && !taken.Load() && ctx.Err() == nil {
		c.record, _, c.err = sub.s.store.Fetch(ctx, key, ttl, run)
	}
	switch _, fromHandler := errors.AsType[*Error](c.err); {
	case sub.ctx.Err() != nil: // the queue hands the job back
	case c.err != nil && !fromHandler:
		_, _ = run(ctx) // the cache cannot help; the handler responds by itself
	case !taken.Swap(true):
		sub.respondFromCache(job, req, c)
	}
}

func (sub *subscription) respondFromCache(job intake.Job, req *request, c computed) {
	var e wire.Envelope
	if c.err == nil {
		c.err = e.Decode(c.record)
	}
	switch {
	case !job.Claim():
	case c.err != nil:
		sub.respond(job, req, failed(c.err))
	default:
		sub.s.countLookup(sub.contentType, true)
		e.Step, e.CacheHit = wire.Last, true
		sub.respond(job, req, &e)
	}
}
