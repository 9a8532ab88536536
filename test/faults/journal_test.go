package faults

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony"
)

// A journal lists the runs of a handler.
type journal struct {
	t *testing.T

	mu   sync.Mutex
	runs []run
}

type run struct {
	colony.Message
	at time.Time
}

// record notes each run as it starts. A nil f succeeds.
func (j *journal) record(f colony.Func) colony.Func {
	return func(ctx context.Context, m colony.Message) ([]byte, error) {
		j.mu.Lock()
		j.runs = append(j.runs, run{m, time.Now()})
		j.mu.Unlock()
		if f == nil {
			return nil, nil
		}
		return f(ctx, m)
	}
}

func (j *journal) all() []run {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.runs)
}

// await returns the runs once there are at least n.
func (j *journal) await(n int) []run {
	j.t.Helper()
	eventually(j.t, func(t *assert.CollectT) { assert.GreaterOrEqual(t, len(j.all()), n, "runs") })
	return j.all()
}

// awaitDistinct waits until n different payloads have run.
func (j *journal) awaitDistinct(n int) {
	j.t.Helper()
	eventually(j.t, func(t *assert.CollectT) { assert.Equal(t, n, len(j.attempts()), "distinct payloads") })
}

// attempts returns the Attempt of each run, by payload.
func (j *journal) attempts() map[string][]int {
	attempts := map[string][]int{}
	for _, r := range j.all() {
		attempts[string(r.Payload)] = append(attempts[string(r.Payload)], r.Attempt)
	}
	return attempts
}

// once is what [journal.attempts] returns if each message ran once.
func once(ms ...colony.Message) map[string][]int {
	attempts := map[string][]int{}
	for _, m := range ms {
		attempts[string(m.Payload)] = []int{1}
	}
	return attempts
}

var errFlaky = errors.New("the database is away")

func alwaysFail(context.Context, colony.Message) ([]byte, error) { return nil, errFlaky }

func echo(_ context.Context, m colony.Message) ([]byte, error) { return m.Payload, nil }

// failUntil returns a handler that succeeds from the given attempt on.
func failUntil(attempt int) colony.Func {
	return func(_ context.Context, m colony.Message) ([]byte, error) {
		if m.Attempt < attempt {
			return nil, errFlaky
		}
		return nil, nil
	}
}

// untilCancelled is a handler that needs more time than it gets.
func untilCancelled(ctx context.Context, _ colony.Message) ([]byte, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

// gated returns a handler that runs f once open has been called, whatever
// becomes of its context. The end of the test opens it too.
func gated(t *testing.T, f colony.Func) (_ colony.Func, open func()) {
	gate, open := context.WithCancel(t.Context())
	return func(ctx context.Context, m colony.Message) ([]byte, error) {
		<-gate.Done()
		return f(ctx, m)
	}, open
}
