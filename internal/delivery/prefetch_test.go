package delivery

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestPrefetchDoublesOnlyWhileItIsUsed(t *testing.T) {
	p := prefetch{ready: 1}
	var counts []int
	for range 10 {
		p.arrived(p.ready, false)
		p.inFlight = 0
		p.grow()
		counts = append(counts, p.ready)
	}
	assert.Equal(t, []int{2, 4, 8, 16, 32, 64, 128, 256, 256, 256}, counts)

	p = prefetch{ready: 8}
	p.arrived(4, false)
	p.grow()
	assert.Equal(t, 8, p.ready, "half of it was enough")
}

func TestOnlyRunningHandlersJustifyALargePrefetch(t *testing.T) {
	p := prefetch{ready: 300, inFlight: 300}
	p.grow()
	assert.Equal(t, 600, p.ready)
}

func TestPrefetchFallsWhenBundlesWait(t *testing.T) {
	p := prefetch{ready: 64, inFlight: 10}
	p.shrink(7)
	assert.Equal(t, 3, p.ready)
	p.shrink(10)
	assert.Equal(t, 1, p.ready)

	p = prefetch{ready: 64}
	p.arrived(20, true)
	assert.Equal(t, 10, p.ready, "the queue is full")
}

func TestAnIsolatedMessageHasItsLinkToItself(t *testing.T) {
	p := prefetch{ready: 64, inFlight: 1, tight: true}
	p.isolate()
	p.grow()
	assert.Equal(t, 1, p.ready)
	p.endIsolation(false)
	assert.Equal(t, 1, p.ready)
	p.endIsolation(true)
	assert.Equal(t, 2, p.ready)
}

func TestWorkStopsMovingWhenAllReplicasAreBusy(t *testing.T) {
	const hold = 15 * time.Minute
	assert.Equal(t, 100*time.Millisecond, maxWait(0, false, hold))
	assert.Equal(t, 400*time.Millisecond, maxWait(2, false, hold))
	assert.Equal(t, 3*time.Second, maxWait(1000, false, hold))
	assert.Equal(t, time.Minute, maxWait(0, true, hold))
	assert.Equal(t, time.Second, maxWait(0, true, 4*time.Second))
}

func TestAHandBackIsCutIntoPiecesThatCanSoonStart(t *testing.T) {
	assert.Equal(t, 1, pieceSize(100, 0))
	assert.Equal(t, 20, pieceSize(1000, 20))
	assert.Equal(t, 8, pieceSize(1024, 2))
}
