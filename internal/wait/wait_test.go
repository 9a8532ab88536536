package wait_test

import (
	"context"
	"math"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony/internal/wait"
)

func TestALimitEndsAtItsContextsDeadlineOrElseAtTheTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		timeout, start := wait.Timeout{Duration: time.Second}, time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		own, fallback := timeout.Limit(ctx, start), timeout.Limit(context.Background(), start)
		assert.NoError(t, fallback.Err())

		assert.ErrorIs(t, fallback.For(nil), context.DeadlineExceeded)
		assert.ErrorIs(t, fallback.Err(), context.DeadlineExceeded)
		assert.WithinRange(t, time.Now(), start.Add(time.Second), start.Add(1050*time.Millisecond))

		assert.ErrorIs(t, own.For(nil), context.DeadlineExceeded)
		assert.Equal(t, time.Hour, time.Since(start))
	})
}

func TestLimitsThatShareATimerNeverEndEarly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		timeout := wait.Timeout{Duration: 30 * time.Second}
		for range 40 {
			l := timeout.Limit(t.Context(), time.Now())
			go func() {
				assert.ErrorIs(t, l.For(nil), context.DeadlineExceeded)
				assert.WithinRange(t, time.Now(), l.Deadline, l.Deadline.Add(50*time.Millisecond))
			}()
			time.Sleep(7 * time.Millisecond)
		}
		time.Sleep(time.Minute)
	})
}

func TestWithinKeepsTheEarlierDeadline(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := wait.Instant(time.Minute)
		assert.ErrorIs(t, l.For(nil), context.DeadlineExceeded)
		for asked, want := range map[time.Duration]time.Duration{time.Second: time.Second, time.Hour: time.Minute} {
			ctx, cancel := l.Within(asked)
			deadline, _ := ctx.Deadline()
			cancel()
			assert.Equal(t, want, time.Until(deadline))
		}
	})
}

func TestUntilMissesNoBroadcast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var signal wait.Signal
		checks := 0
		err := signal.Until(wait.On(t.Context()), func() bool {
			signal.Broadcast() // between the look at the state and the wait
			checks++
			return checks == 3
		})
		assert.NoError(t, err)
	})
}

func TestAWakeupIsKeptOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		wakeup, start := wait.NewWakeup(), time.Now()
		wakeup.Send()
		wakeup.Send()
		for _, want := range []time.Duration{0, time.Second} {
			assert.True(t, wait.Sleep(t.Context(), time.Second, wakeup))
			assert.Equal(t, want, time.Since(start))
		}
	})
}

func TestAGroupWaitsWithinItsLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var group wait.Group
		var done atomic.Int32
		for _, d := range []time.Duration{time.Second, time.Hour} {
			group.Go(func() { time.Sleep(d); done.Add(1) })
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()

		assert.ErrorIs(t, group.Wait(wait.On(ctx)), context.DeadlineExceeded)
		assert.NoError(t, group.Wait(wait.On(t.Context())))
		assert.EqualValues(t, 2, done.Load())
	})
}

func TestBackoffDoublesUpToItsLimit(t *testing.T) {
	for failures, want := range map[int]time.Duration{0: time.Second, 3: 8 * time.Second, 6: time.Minute, math.MaxInt: time.Minute} {
		got := wait.Backoff(time.Second, time.Minute, failures)
		assert.GreaterOrEqual(t, got, want)
		assert.LessOrEqual(t, got, want+want/4)
	}
	assert.Zero(t, wait.Backoff(0, time.Minute, math.MaxInt))
}

func TestAPoolRunsAllAtOnceAndLeavesNoGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // it fails if a goroutine is left
		pool, start := wait.NewPool(), time.Now()
		var ran atomic.Int32
		for range 2 {
			for range 10 {
				pool.Go(func() { time.Sleep(time.Millisecond); ran.Add(1) })
			}
			time.Sleep(2 * time.Millisecond)
		}
		assert.EqualValues(t, 20, ran.Load())

		pool.Go(func() { time.Sleep(time.Minute) })
		assert.NoError(t, pool.Close(wait.On(t.Context())))
		assert.Equal(t, time.Minute+4*time.Millisecond, time.Since(start))
	})
}
