package wait

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"
)

// A Limit says how long one operation may wait: until its context ends or, if
// that has no deadline, until a default timeout. Unlike context.WithTimeout it
// costs neither an allocation nor a timer, which matters once per message.
type Limit struct {
	Deadline time.Time // zero for none

	ctx     context.Context
	expired <-chan struct{}
}

// On returns the Limit that ctx alone sets.
func On(ctx context.Context) Limit {
	deadline, _ := ctx.Deadline()
	return Limit{Deadline: deadline, ctx: ctx}
}

// Instant returns a Limit that does not wait at all. What is started under it may
// go on in the background for d.
func Instant(d time.Duration) Limit {
	expired := make(chan struct{})
	close(expired)
	return Limit{Deadline: time.Now().Add(d), ctx: context.Background(), expired: expired}
}

// For waits until it can receive from c, or returns why it may wait no longer.
func (l Limit) For(c <-chan struct{}) error {
	if l.expired == nil && l.ctx.Done() == nil {
		<-c // much cheaper than a select
		return nil
	}
	select {
	case <-c:
		return nil
	case <-l.ctx.Done():
		return l.ctx.Err()
	case <-l.expired:
		return context.DeadlineExceeded
	}
}

// Within returns a context that ends with the limit, or after d if that is
// sooner.
func (l Limit) Within(d time.Duration) (context.Context, context.CancelFunc) {
	deadline := time.Now().Add(d)
	if !l.Deadline.IsZero() && l.Deadline.Before(deadline) {
		deadline = l.Deadline
	}
	return context.WithDeadline(l.ctx, deadline)
}

// Err returns why the limit has been reached, or nil.
func (l Limit) Err() error {
	if err := l.ctx.Err(); err != nil {
		return err
	}
	if !l.Deadline.IsZero() && time.Until(l.Deadline) <= 0 {
		return context.DeadlineExceeded
	}
	return nil
}

// A Timeout hands out Limits. Those that start at about the same time share
// one timer, so each may last up to 3% (at most 50 ms) longer than Duration.
type Timeout struct {
	Duration time.Duration

	current atomic.Pointer[timer]
}

type timer struct {
	sharedUntil time.Time
	expired     chan struct{}
}

// Limit returns the limit for an operation that starts now.
func (t *Timeout) Limit(ctx context.Context, now time.Time) Limit {
	if deadline, ok := ctx.Deadline(); ok {
		return Limit{Deadline: deadline, ctx: ctx}
	}
	shared := t.current.Load()
	if shared == nil || now.After(shared.sharedUntil) {
		slack := min(t.Duration/32, 50*time.Millisecond)
		expired := make(chan struct{})
		time.AfterFunc(max(t.Duration, t.Duration+slack), func() { close(expired) })
		shared = &timer{now.Add(slack), expired}
		t.current.Store(shared)
	}
	return Limit{now.Add(t.Duration), ctx, shared.expired}
}

// Sleep waits for d or for the wakeup, which may be nil. It reports
// whether ctx is still alive.
func Sleep(ctx context.Context, d time.Duration, wakeup <-chan struct{}) bool {
	t := time.NewTimer(d)
	defer t.Stop()
	select {
	case <-t.C:
	case <-wakeup:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Backoff returns the delay after the given number of earlier failures: base,
// doubled for each of them up to limit, and jittered.
func Backoff(base, limit time.Duration, failures int) time.Duration {
	for ; failures > 0 && base > 0 && base < limit; failures-- {
		base *= 2
	}
	return Jitter(min(base, limit))
}

// Jitter returns d plus up to a quarter, so that instances fall out of step.
func Jitter(d time.Duration) time.Duration {
	return d + rand.N(d/4+1)
}

// gracePeriod is how long the context of [WithGracePeriod] outlives its parent.
const gracePeriod = 250 * time.Millisecond

// WithGracePeriod returns a context that ends 250 ms after ctx does. It is for the
// clean-up that has to follow a missed deadline.
func WithGracePeriod(ctx context.Context) (context.Context, context.CancelFunc) {
	late, cancel := context.WithCancel(context.Background())
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(gracePeriod, cancel) })
	return late, func() { stop(); cancel() }
}
