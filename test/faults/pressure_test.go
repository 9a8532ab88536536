package faults

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
	"github.com/colonymq/colony/internal/window"
)

const (
	// Each memory test offers 96 MiB, of which colony may hold a third.
	chunkSize, chunks = 128 << 10, 768
	maxGrowth         = 32 << 20
)

func heap() int {
	runtime.GC()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func assertBounded(t *testing.T, before int) {
	t.Helper()
	assert.Less(t, heap()-before, maxGrowth, "growth of the heap")
}

func TestAStalledConsumerHoldsLittleAndLosesNothing(t *testing.T) {
	type load struct {
		cast
		chunks, held int // held is what the instance may keep for itself
	}
	each(t, map[string]load{
		"unicast":   {chunks: chunks},
		"multicast": {multicast, 2 * chunks, window.MaxHeld},
		"direct":    {cast{direct: true}, 2 * chunks, window.MaxHeld},
	}, func(t *testing.T, c load) {
		inOwnProcess(t, func() {
			w := newWorld(t, 1)
			app, sender := w.open("app"), w.open("sender")
			var handled atomic.Int64
			stalled, resume := gated(t, echo)
			require.NoError(t, app.Handle("job", func(ctx context.Context, m colony.Message) ([]byte, error) {
				defer handled.Add(1)
				if len(m.Payload) < chunkSize {
					return nil, nil
				}
				return stalled(ctx, m)
			}, c.with(colony.Concurrency(4))...))
			// A fast start makes the subscription ask for a lot.
			const warmUp = 200
			for _, m := range numbered("job", warmUp) {
				sender.publish(m)
			}

			before, accepted := heap(), int64(warmUp)
			m := c.to(app, colony.Message{ContentType: "job", Payload: make([]byte, chunkSize)})[0]
			for range c.chunks {
				if err := sender.Publish(within(t, slack), m); err != nil {
					require.ErrorIs(t, err, context.DeadlineExceeded) // a sender may be made to wait
					break
				}
				accepted++
			}
			require.Greater(t, accepted, int64(warmUp))
			assertBounded(t, before+c.held)
			resume()
			eventually(t, func(t *assert.CollectT) { assert.GreaterOrEqual(t, handled.Load(), accepted) })
		})
	})
}

func TestAStalledReaderHoldsUpItsResponderAlone(t *testing.T) {
	t.Parallel()
	inOwnProcess(t, func() {
		w := newWorld(t, 1)
		app, caller := w.open("app"), w.open("caller")
		var sent atomic.Int64
		app.handle("ping", echo)
		app.handle("download", func(ctx context.Context, m colony.Message) ([]byte, error) {
			for chunk := make([]byte, chunkSize); sent.Load() < chunks; sent.Add(1) {
				if err := app.Publish(ctx, app.NewResponse(m, "chunk", chunk)); err != nil {
					return nil, err
				}
			}
			return nil, nil
		})

		before, got := heap(), 0
		for _, err := range caller.Gather(within(t, patience), event("download", "")) {
			require.NoError(t, err)
			if got++; got == 1 {
				time.Sleep(2 * time.Second) // the stall
				assert.Less(t, sent.Load()*chunkSize, int64(maxGrowth))
				assertBounded(t, before)
				_, err := caller.Call(t.Context(), event("ping", ""))
				require.NoError(t, err)
			}
		}
		assert.Equal(t, chunks, got)
	})
}

func TestPublishesToAnUnreachableBrokerFailAndDoNotPileUp(t *testing.T) {
	each(t, map[string]func(*testbed.Link, ...string){
		"cut": (*testbed.Link).Cut, "frozen": (*testbed.Link).Freeze,
	}, func(t *testing.T, fault func(*testbed.Link, ...string)) {
		inOwnProcess(t, func() {
			w, link := newWorld(t, 1), testbed.NewLink(t)
			sender := w.open("sender", through(link))
			m := colony.Message{ContentType: "job", Payload: make([]byte, chunkSize)}
			sender.publish(m)
			fault(link)

			before := heap()
			for range chunks {
				require.ErrorIs(t, sender.Publish(within(t, 2*time.Millisecond), m), context.DeadlineExceeded)
			}
			assertBounded(t, before)
			link.Heal()
			sender.publish(m)
		})
	})
}

func TestALongStreamReachesASlowReaderWhateverTheMemoryQueue(t *testing.T) {
	each(t, map[string]int{"100": 100, "0": 0}, func(t *testing.T, size int) {
		const total = 5000
		w := newWorld(t, 2, fmt.Sprint("--mem-queue-size=", size))
		app := w.open("app")
		app.handle("count", counter(app, total))
		next := 0
		for m, err := range w.open("caller").Gather(within(t, 2*patience), event("count", "")) {
			require.NoError(t, err)
			require.Equal(t, fmt.Sprint(next), string(m.Payload))
			if next++; next%500 == 1 {
				time.Sleep(200 * time.Millisecond)
			}
		}
		assert.Equal(t, total, next)
	})
}

func TestAMulticastGapIsLogged(t *testing.T) {
	t.Parallel()
	const queue = 1000 // the least at which colony uses ephemeral channels
	w := newWorld(t, 1, fmt.Sprint("--mem-queue-size=", queue))
	app := w.open("app")
	stalled, resume := gated(t, echo)
	runs := app.handle("news", stalled, colony.Broadcast(), colony.Concurrency(1))
	sender := w.open("sender")
	for range 15 {
		require.NoError(t, sender.PublishBare(t.Context(), "news", slices.Repeat([][]byte{[]byte("x")}, 100)...))
	}
	resume()
	runs.await(queue)
	eventually(t, func(t *assert.CollectT) {
		lines := app.log.lines("dropped")
		require.NotEmpty(t, lines)
		assert.Contains(t, lines[0], "content_type=news")
	})
	assert.Less(t, len(runs.all()), 1500)
}
