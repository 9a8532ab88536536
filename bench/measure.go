package main

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A result is what one trial found.
type result struct {
	value    float64 // operations per second, or a cost in its row's unit
	p50, p99 float64 // in nanoseconds
	allocs   float64 // per operation, in this process

	peakMemory float64 // in bytes; 0 if it was not watched
	copiesFor  float64 // nanoseconds from the last event until its standby copies were gone; likewise
}

// maxOps bounds a trial whatever -time says, and keeps a sequence number within 32 bits.
const maxOps = 1 << 30

// A step does a caller's next operations, from number seq on, and says how many it did.
type step func(seq int) (n int, err error)

// load warms up and then measures. Each caller has its own step and its own count, so that callers share nothing
// that is written. settle waits for whatever the steps left in flight, and is part of the measured time.
func (t *trial) load(newStep func(caller int) step, settle func()) result {
	steps, seqs := make([]step, t.callers), make([]int, t.callers)
	for i := range steps {
		steps[i] = newStep(i)
	}
	runFor := func(d time.Duration) int {
		var stop atomic.Bool
		ctx, cancel := context.WithTimeout(t.ctx, d)
		defer cancel()
		context.AfterFunc(ctx, func() { stop.Store(true) })

		var ops atomic.Int64
		var wg sync.WaitGroup
		for i, step := range steps {
			wg.Go(func() {
				seq, limit := seqs[i], maxOps/len(steps)
				for seq < limit && !stop.Load() {
					n, err := step(seq)
					if err != nil {
						t.fail(err)
						return
					}
					seq += n
				}
				ops.Add(int64(seq - seqs[i]))
				seqs[i] = seq
			})
		}
		wg.Wait()
		t.check(nil)
		settle()
		return int(ops.Load())
	}
	t.latency.start(4 * runFor(*duration/4))
	return t.measure(func() int { return runFor(*duration) })
}

// closedLoop measures operations that are over when they return.
func (t *trial) closedLoop(newOp func(caller int) func(seq int) error) result {
	return t.load(func(caller int) step {
		op := newOp(caller)
		return func(seq int) (int, error) {
			if t.latency.wants(caller, seq) {
				defer t.latency.record(now())
			}
			return 1, op(seq)
		}
	}, func() {})
}

// measure times run, which returns the number of operations that it did.
func (t *trial) measure(run func() int) result {
	var before, after runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&before)
	start := time.Now()
	ops := float64(run())
	elapsed := time.Since(start)
	runtime.ReadMemStats(&after)

	samples := t.latency.sorted()
	return result{
		value:  ops / elapsed.Seconds(),
		p50:    quantile(samples, 0.5),
		p99:    quantile(samples, 0.99),
		allocs: float64(after.Mallocs-before.Mallocs) / ops,
	}
}

// A sampler times about the same number of operations whatever their rate, so that reading the clock costs a
// fast side no more than a slow one. The zero value times none.
type sampler struct {
	stride uint32

	_       [64]byte // keeps stride, which every operation reads, off the cache line that is written
	mu      sync.Mutex
	samples []float64
}

func (s *sampler) start(expectedOps int) {
	const samples = 10_000
	s.stride = uint32(expectedOps/samples) | 1 // odd, so that it does not fall in step with batches
	s.samples = make([]float64, 0, 2*samples)
}

func (s *sampler) wants(caller, seq int) bool {
	return s.stride != 0 && uint32(caller+seq)%s.stride == 0
}

func (s *sampler) record(start int64) {
	d := float64(now() - start)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.samples = append(s.samples, d)
}

func (s *sampler) sorted() []float64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Sorted(slices.Values(s.samples))
}

var epoch = time.Now()

// now reads only the monotonic clock, at half the cost of time.Now.
func now() int64 { return int64(time.Since(epoch)) }

// quantile interpolates between neighbours, and is 0 for no values.
func quantile(sorted []float64, q float64) float64 {
	if len(sorted) == 0 {
		return 0
	}
	at := q * float64(len(sorted)-1)
	i := int(at)
	return sorted[i] + (at-float64(i))*(sorted[min(i+1, len(sorted)-1)]-sorted[i])
}
