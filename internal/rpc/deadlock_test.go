package rpc

import (
	"fmt"
	"hash/maphash"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A simulated worker is free, busy, or waiting for calls.
type simWorker struct {
	instance uint64
	serves   uint64 // the ask of its request, or 0
	caller   uint64
	busy     bool
	calls    []*simCall
}

type simCall struct {
	ask     uint64
	service int
	runner  *simWorker // nil while it waits for one
}

// A simColony has one handler in each instance.
type simColony struct {
	services [][]uint64 // their instances
	workers  map[uint64][]*simWorker
}

func newSimColony(r *rand.Rand) *simColony {
	c := &simColony{services: make([][]uint64, 1+r.IntN(4)), workers: map[uint64][]*simWorker{}}
	var all []*simWorker
	for s := range c.services {
		for range 1 + r.IntN(2) {
			instance := r.Uint64()
			c.services[s] = append(c.services[s], instance)
			for range 1 + r.IntN(3) {
				w := &simWorker{instance: instance}
				c.workers[instance], all = append(c.workers[instance], w), append(all, w)
			}
		}
	}
	r.Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	var ask uint64
	for _, w := range all {
		if w.busy = w.serves != 0 || r.IntN(12) > 0; !w.busy || r.IntN(12) == 0 {
			continue
		}
		for range 1 + r.IntN(5)/4 {
			ask++
			call := &simCall{ask: ask, service: r.IntN(len(c.services))}
			free := slices.DeleteFunc(c.workersOf(call.service), func(w *simWorker) bool { return w.busy })
			if w.calls = append(w.calls, call); len(free) > 0 && r.IntN(4) > 0 {
				call.runner = free[r.IntN(len(free))]
				call.runner.busy, call.runner.serves, call.runner.caller = true, ask, w.instance
			}
		}
	}
	return c
}

func (c *simColony) workersOf(service int) (workers []*simWorker) {
	for _, instance := range c.services[service] {
		workers = append(workers, c.workers[instance]...)
	}
	return workers
}

// stuck lets everything finish that can, and returns the workers that still wait. One answer
// is enough for a worker to go on, since it may give up its other calls.
func (c *simColony) stuck() map[*simWorker]bool {
	stuck := map[*simWorker]bool{}
	for s := range c.services {
		for _, w := range c.workersOf(s) {
			stuck[w] = true
		}
	}
	moves := func(w *simWorker) bool { return !stuck[w] }
	for before := -1; before != len(stuck); {
		before = len(stuck)
		for w := range stuck {
			if len(w.calls) == 0 || slices.ContainsFunc(w.calls, func(call *simCall) bool {
				return call.runner != nil && moves(call.runner) || call.runner == nil && slices.ContainsFunc(c.workersOf(call.service), moves)
			}) {
				delete(stuck, w)
			}
		}
	}
	return stuck
}

func (c *simColony) report(instance uint64) *report {
	r := &report{Pools: []pool{{ContentType: "work", Workers: len(c.workers[instance])}}}
	for s, instances := range c.services {
		if r.Targets = append(r.Targets, target{"work", instances}); slices.Contains(instances, instance) {
			r.Service = fmt.Sprint(s)
		}
	}
	for _, w := range c.workers[instance] {
		listed := worker{Caller: w.caller, Ask: w.serves}
		for _, call := range w.calls {
			listed.Calls = append(listed.Calls, openCall{Ask: call.ask, Targets: []int{call.service}})
		}
		if len(w.calls) > 0 {
			r.Pools[0].Waiting = append(r.Pools[0].Waiting, listed)
		}
	}
	return r
}

func (c *simColony) search(instance, silent uint64) *deadlock {
	g := newWaitGraph()
	g.add(instance, c.report(instance))
	for {
		found, missing := g.find(vertex{instance, 0, wholePool})
		if len(missing) == 0 {
			return found
		}
		for other := range missing {
			if g.add(other, nil); other != silent {
				g.add(other, c.report(other))
			}
		}
	}
}

func TestADeadlockIsFoundExactlyWhereWorkersCanNeverGoOn(t *testing.T) {
	deadlocks, hash := 0, maphash.MakeSeed()
	for seed := range uint64(3000) {
		c := newSimColony(rand.New(rand.NewPCG(seed, 0)))
		stuck, broken := c.stuck(), map[uint64]bool{}
		for instance, workers := range c.workers {
			found := c.search(instance, 0)
			if found == nil {
				continue
			}
			for i, w := range workers {
				require.True(t, stuck[w], "seed %d: a worker that can go on is in a deadlock", seed)
				name := c.report(instance).Service + "/work"
				require.Regexp(t, "^"+name+" → (.* → )?"+name+"$", found.cycle(i), "seed %d", seed)
			}
			require.False(t, broken[found.fingerprint(hash)], "seed %d: two pools break one deadlock", seed)
			broken[found.fingerprint(hash)] = true
			for v := range found.toward {
				if v.instance != instance {
					require.Nil(t, c.search(instance, v.instance), "seed %d: a silent instance may be busy", seed)
					break
				}
			}
		}
		require.Equal(t, len(stuck) > 0, len(broken) > 0, "seed %d", seed)
		deadlocks += len(broken)
	}
	assert.Greater(t, deadlocks, 300)
}

func TestAPoolThatOnlyWaitsForADeadlockDoesNotBreakIt(t *testing.T) {
	c := &simColony{services: [][]uint64{{1}, {2}}, workers: map[uint64][]*simWorker{
		1: {{calls: []*simCall{{ask: 1, service: 1}}}},
		2: {{calls: []*simCall{{ask: 2, service: 1}}}},
	}}

	assert.Nil(t, c.search(1, 0))
	assert.NotNil(t, c.search(2, 0))
}
