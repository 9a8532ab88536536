package rpc

import (
	"context"
	"hash/maphash"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/wait"
)

// codeCycle is the code of the failure that ends a deadlock of nested calls.
const codeCycle = "cycle"

const (
	// lookInterval is how often an instance with nested calls looks for a pool whose workers
	// have all been waiting for that long.
	lookInterval = 50 * time.Millisecond
	// soonestLook takes its place after a deadlock, because a backlog brings the next at once.
	soonestLook = 2 * time.Millisecond
	// While inquiries find nothing, the pause grows to slowestLook, or to lookPerInquiry for
	// each instance that was asked if that is longer.
	slowestLook, lookPerInquiry = 400 * time.Millisecond, 20 * time.Millisecond
	// relapse is the time within which a deadlock counts as a repeat of the last.
	relapse = time.Second
)

// A detector finds the deadlocks that an instance is to break.
//
// Reports are made at different moments, and together may show a deadlock that never was.
// But a call that has ended never opens again. So if two looks in a row find the same calls,
// all were waiting at once in between.
//
// A call whose response is late or lost looks like one that waits for a worker. So between
// the two looks, the instances are asked which of their responses are unacknowledged. Any
// other has arrived, and its call is not in the second look.
type detector struct {
	endpoint *Endpoint
	seed     maphash.Seed
	pause    time.Duration
	suspects []uint64 // the fingerprints that the last look has found
	victims  int      // how many workers the last deadlock has cost
	brokenAt time.Time
}

// detect breaks deadlocks until ctx ends. It sleeps while there is no nested call.
func (ep *Endpoint) detect(ctx context.Context) {
	d := detector{endpoint: ep, seed: maphash.MakeSeed()}
	for wait.On(ctx).For(ep.nesting) == nil && ctx.Err() == nil {
		for d.pause = d.firstPause(); wait.Sleep(ctx, d.pause, nil) && d.look(ctx); {
		}
	}
}

func (d *detector) firstPause() time.Duration {
	if time.Since(d.brokenAt) > relapse {
		return lookInterval
	}
	return soonestLook
}

// look searches from each pool that has long been full, and reports whether any nested
// call is open.
func (d *detector) look(ctx context.Context) bool {
	own, nesting := d.endpoint.report()
	self, now := d.endpoint.engine.Load().Self.Token, time.Now()
	g := newWaitGraph()
	g.add(self, own)

	before, longest, broken := d.suspects, lookInterval, false
	d.suspects = nil
	for i, p := range own.Pools {
		if len(p.Waiting) < p.Workers || now.Sub(p.Waiting[0].since) < min(d.pause, lookInterval) {
			continue
		}
		found := d.search(ctx, g, vertex{self, i, wholePool})
		longest = max(slowestLook, time.Duration(len(g.reports))*lookPerInquiry)
		if found == nil {
			continue
		}
		if id := found.fingerprint(d.seed); slices.Contains(before, id) {
			d.resolve(found, now)
			broken = true
		} else if !d.mayBeAnswered(ctx, found) {
			d.suspects = append(d.suspects, id)
		}
	}
	switch {
	case broken:
		d.pause = soonestLook
	case len(d.suspects) > 0:
		d.pause = min(d.pause, lookInterval)
	default:
		d.pause = min(2*d.pause, longest)
	}
	return nesting
}

// search is waitGraph.find, and gets the reports that it takes.
func (d *detector) search(ctx context.Context, g *waitGraph, root vertex) *deadlock {
	for {
		found, missing := g.find(root)
		if len(missing) == 0 {
			return found
		}
		tokens := slices.Collect(maps.Keys(missing))
		for i, r := range d.inquireAll(ctx, tokens, aboutWorkers) {
			g.add(tokens[i], r)
		}
	}
}

// mayBeAnswered reports whether a response to one of a deadlock's calls may be on its way.
func (d *detector) mayBeAnswered(ctx context.Context, found *deadlock) bool {
	var tokens []uint64
	for token, r := range found.graph.reports {
		if r != nil {
			tokens = append(tokens, token)
		}
	}
	calls := found.calls()
	for _, r := range d.inquireAll(ctx, tokens, aboutResponses) {
		if r == nil {
			return true
		}
		for caller, asks := range r.InTransit {
			if slices.ContainsFunc(asks, func(ask uint64) bool { return calls[requestID{caller, ask}] }) {
				return true
			}
		}
	}
	return false
}

// inquireAll asks several instances at once, and returns their reports in the same order.
func (d *detector) inquireAll(ctx context.Context, tokens []uint64, about subject) []*report {
	reports := make([]*report, len(tokens))
	var asking sync.WaitGroup
	for i, token := range tokens {
		asking.Go(func() { reports[i] = d.endpoint.inquire(ctx, token, about) })
	}
	asking.Wait()
	return reports
}

// resolve fails the calls of one worker, which is enough for the others to go on. If that
// worker only takes the next request into the same deadlock, twice as many fail each time.
func (d *detector) resolve(found *deadlock, now time.Time) {
	if now.Sub(d.brokenAt) > relapse {
		d.victims = 0
	}
	workers := found.graph.pool(found.root).Waiting
	d.victims, d.brokenAt = min(max(2*d.victims, 1), len(workers)), now
	for i, w := range workers[:d.victims] {
		failure := &Failure{codeCycle, "every worker is waiting for a nested call, in the cycle " + found.cycle(i)}
		for _, c := range w.Calls {
			d.endpoint.abort(c.Ask, failure)
		}
	}
}

// abort cancels a call if it is still open, and has each responder that it waits for fail.
func (ep *Endpoint) abort(ask uint64, failure *Failure) {
	view := ep.Roster.View()
	if st := ep.streams.lock(ask); st != nil {
		st.cancelAndUnlock(view) // first, or else the freed worker might start that very request
	}
	if st := ep.streams.lock(ask); st != nil {
		for i := range st.peers {
			if p := &st.peers[i]; !p.done && !st.done {
				st.fail(p, failure, time.Now().UnixNano())
			}
		}
		st.unlockAndWake()
	}
}
