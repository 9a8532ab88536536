package main

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"time"
)

// waitLimit is how long anything may take before it counts as lost.
const waitLimit = 20 * time.Second

// A side sets up one contestant, measures it once, and reports trouble to the trial.
type side func(*trial) result

// A trial is one run of one side, on brokers of its own: nothing that an earlier trial left behind can slow it.
type trial struct {
	work
	brokers
	latency sampler

	// ctx ends at the first failure. It is for setting up: measured operations get context.Background, because
	// hundreds of callers that select on one Done channel contend for its lock.
	ctx      context.Context
	fail     context.CancelCauseFunc // for any goroutine; the first error counts
	cleanups []func()
}

func runTrial(s side, w work) (res result, err error) {
	t := &trial{work: w.withDefaults()}
	t.ctx, t.fail = context.WithCancelCause(context.Background())
	defer t.fail(nil)

	done := make(chan struct{})
	go func() {
		defer close(done)
		res = s(t)
	}()
	<-done
	for _, f := range slices.Backward(t.cleanups) {
		f()
	}
	return res, context.Cause(t.ctx)
}

// check ends the side if err is not nil or the trial has failed. Like testing.T's FailNow, it is for the side's
// own goroutine.
func (t *trial) check(err error) {
	t.note(err)
	if t.ctx.Err() != nil {
		runtime.Goexit()
	}
}

// note fails the trial if err is not nil.
func (t *trial) note(err error) {
	if err != nil {
		t.fail(err)
	}
}

func (t *trial) cleanup(f func()) { t.cleanups = append(t.cleanups, f) }

// await polls until ready is true.
func (t *trial) await(what string, ready func() bool) error {
	if ready() {
		return nil // without reading the clock
	}
	for start := time.Now(); !ready(); time.Sleep(200 * time.Microsecond) {
		if t.ctx.Err() != nil {
			return context.Cause(t.ctx)
		}
		if time.Since(start) > waitLimit {
			return fmt.Errorf("waited %v for %s", waitLimit, what)
		}
	}
	return nil
}
