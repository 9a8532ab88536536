package rpc

import (
	"cmp"
	"hash/maphash"
	"slices"
	"strings"
	"time"
)

// A worker that makes a nested call waits for the worker that runs it or, until one does,
// for any worker of the handler that is to. That is a deadlock only if no path of such
// waits leads to a worker that is free or busy with anything else.

// A report is what the workers of one instance wait for. It crosses the wire as JSON.
type report struct {
	Service string   `json:"service"`
	Pools   []pool   `json:"pools"`
	Targets []target `json:"targets"`
	// InTransit is filled in place of the rest if the inquiry is about that. It lists, by
	// their caller, the requests with a response that may not have arrived.
	InTransit map[uint64][]uint64 `json:"in_transit,omitempty"`
}

// A pool is the workers of one handler.
type pool struct {
	ContentType string   `json:"type"`
	Workers     int      `json:"workers"`
	Waiting     []worker `json:"waiting"` // the one with the latest call first
}

// A worker is one that waits for calls. If it runs a request, Caller and Ask name that.
type worker struct {
	Caller uint64     `json:"caller,omitempty"`
	Ask    uint64     `json:"ask,omitempty"`
	Query  uint64     `json:"query,omitempty"` // a hash of the cached query that it computes
	Calls  []openCall `json:"calls"`

	since time.Time // of its latest call; known only to its own instance
}

type openCall struct {
	Ask     uint64 `json:"ask"`
	Query   uint64 `json:"query,omitempty"`
	Targets []int  `json:"targets"` // the responders that have not finished, as indexes
}

// A target is one responder: any of the instances may have the request.
type target struct {
	ContentType string   `json:"type"`
	Instances   []uint64 `json:"instances"`
}

// A vertex is one worker of a pool, or all of them.
type vertex struct {
	instance     uint64
	pool, worker int
}

const wholePool = -1

// A runKey names a run at an instance by its request, or by its query alone.
type runKey struct {
	instance uint64
	request  requestID
	query    uint64
}

// A waitGraph joins the reports of several instances. It has no lock, clock or I/O of its own.
type waitGraph struct {
	reports map[uint64]*report // nil for an instance that has not answered
	runs    map[runKey]vertex
}

func newWaitGraph() *waitGraph { return &waitGraph{map[uint64]*report{}, map[runKey]vertex{}} }

func (g *waitGraph) add(instance uint64, r *report) {
	if g.reports[instance] = r; r == nil {
		return
	}
	for i, p := range r.Pools {
		for j, w := range p.Waiting {
			g.runs[runKey{instance: instance, request: requestID{w.Caller, w.Ask}}] = vertex{instance, i, j}
			if w.Query != 0 {
				g.runs[runKey{instance: instance, query: w.Query}] = vertex{instance, i, j}
			}
		}
	}
}

func (g *waitGraph) pool(v vertex) *pool { return &g.reports[v.instance].Pools[v.pool] }

// waitsFor returns the vertices of which one must move before v can. It reports false if v
// can move by itself. It adds the instances whose reports it lacks to missing.
func (g *waitGraph) waitsFor(v vertex, missing map[uint64]bool) (next []vertex, blocked bool) {
	p := g.pool(v)
	if v.worker == wholePool {
		for i := range p.Waiting {
			next = append(next, vertex{v.instance, v.pool, i})
		}
		return next, len(next) >= max(p.Workers, 1)
	}
	targets := g.reports[v.instance].Targets
	for _, c := range p.Waiting[v.worker].Calls {
		for _, i := range c.Targets {
			if i < 0 || i >= len(targets) {
				return nil, false
			}
			holders, ok := g.holders(requestID{v.instance, c.Ask}, c.Query, targets[i], missing)
			if !ok {
				return nil, false
			}
			next = append(next, holders...)
		}
	}
	return next, true
}

// holders returns the waiting worker that runs a request or computes its query, or else
// the pools that may have it. It reports false if nothing shows where the request is.
func (g *waitGraph) holders(id requestID, query uint64, t target, missing map[uint64]bool) (pools []vertex, ok bool) {
	complete := true
	for _, instance := range t.Instances {
		if _, asked := g.reports[instance]; !asked {
			missing[instance], complete = true, false
		}
	}
	if !complete {
		return nil, true
	}
	for _, key := range []runKey{{request: id}, {query: query}} {
		for _, key.instance = range t.Instances {
			if v, runs := g.runs[key]; runs && (key.request.ask != 0 || key.query != 0) {
				return []vertex{v}, true
			}
		}
	}
	for _, instance := range t.Instances {
		r := g.reports[instance]
		if r == nil {
			return nil, false
		}
		for i, p := range r.Pools {
			if p.ContentType == t.ContentType {
				pools = append(pools, vertex{instance, i, wholePool})
			}
		}
	}
	return pools, len(pools) > 0
}

// A deadlock is a set of workers that all wait for each other, and for nothing else.
type deadlock struct {
	graph  *waitGraph
	root   vertex
	toward map[vertex]vertex // for each of its vertices, the next on a shortest way to root
}

// find returns the deadlock that a pool is to break, or else the instances whose reports it
// takes to tell. Of the full pools in a deadlock, only the first is to break it. A pool that
// only waits for a deadlock is not part of it.
func (g *waitGraph) find(root vertex) (d *deadlock, missing map[uint64]bool) {
	missing = map[uint64]bool{}
	waiters, reached := map[vertex][]vertex{root: nil}, []vertex{root}
	for i := 0; i < len(reached); i++ {
		v := reached[i]
		next, blocked := g.waitsFor(v, missing)
		if !blocked || v.worker == wholePool && cmp.Or(cmp.Compare(v.instance, root.instance), v.pool-root.pool) < 0 {
			return nil, nil
		}
		for _, w := range next {
			if _, known := waiters[w]; !known {
				reached = append(reached, w)
			}
			waiters[w] = append(waiters[w], v)
		}
	}
	if len(missing) > 0 {
		return nil, missing
	}

	d = &deadlock{g, root, map[vertex]vertex{root: root}}
	for queue := []vertex{root}; len(queue) > 0; queue = queue[1:] {
		for _, w := range waiters[queue[0]] {
			if _, known := d.toward[w]; !known {
				d.toward[w], queue = queue[0], append(queue, w)
			}
		}
	}
	if len(d.toward) < len(reached) {
		return nil, nil
	}
	return d, nil
}

// calls returns those that its workers wait for.
func (d *deadlock) calls() map[requestID]bool {
	calls := map[requestID]bool{}
	for v := range d.toward {
		if v.worker != wholePool {
			for _, c := range d.graph.pool(v).Waiting[v.worker].Calls {
				calls[requestID{v.instance, c.Ask}] = true
			}
		}
	}
	return calls
}

// fingerprint is the same for two deadlocks only if they are made of the same calls.
func (d *deadlock) fingerprint(seed maphash.Seed) (sum uint64) {
	for id := range d.calls() {
		sum += maphash.Comparable(seed, id)
	}
	return sum
}

// cycle names the handlers from one of the root's workers back to the root.
func (d *deadlock) cycle(worker int) string {
	var way []vertex
	for v := (vertex{d.root.instance, d.root.pool, worker}); v != d.root; v = d.toward[v] {
		way = append(way, v)
	}
	var handlers []string
	for _, v := range append(slices.DeleteFunc(way, func(v vertex) bool { return v.worker == wholePool }), d.root) {
		handlers = append(handlers, d.graph.reports[v.instance].Service+"/"+d.graph.pool(v).ContentType)
	}
	return strings.Join(handlers, " → ")
}
