package replica

import (
	"math/rand/v2"
	"runtime"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/wire"
)

func TestOlderWriteNeverReturnsAfterEvictionOrSweep(t *testing.T) {
	t.Parallel()
	random, table := rand.New(rand.NewPCG(1, 2)), newTable(20*entryOverhead)
	latest, hits := map[wire.Key]int64{}, 0
	for now := range int64(20_000) {
		key := wire.Key{Name: strconv.Itoa(random.IntN(60))}
		written := 1 + now + random.Int64N(300) // out of order
		e := entry{stamp: wire.Stamp{Time: written}, value: strconv.AppendInt(nil, written, 10)}
		switch written % 5 {
		case 0:
			e.state = wire.Deleted
		case 1:
			e.expires = now + 20
		}
		table.apply(key, e)
		latest[key] = max(latest[key], written)
		if now%100 == 0 {
			table.sweep(now)
		}
		if value, ok := table.get(key, now); ok {
			hits++
			require.Equal(t, strconv.FormatInt(latest[key], 10), string(value))
		}
	}
	assert.Greater(t, hits, 2000)
}

// It is not parallel, since it measures the heap.
func TestMaxBytesBoundsMemory(t *testing.T) {
	const maxBytes = 4 << 20
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	for name, c := range map[string]struct {
		state        wire.State
		size, writes int
	}{
		"tombstones":   {wire.Deleted, 0, 80_000},
		"small values": {wire.Present, 128, 50_000},
		"large values": {wire.Present, 16 << 10, 1000},
	} {
		before, table := heap(), newTable(maxBytes)
		for i := range c.writes {
			table.apply(wire.Key{Name: strconv.Itoa(i)}, entry{stamp: wire.Stamp{Time: int64(i + 1)}, state: c.state, value: make([]byte, c.size)})
		}
		share := float64(heap()-before) / maxBytes
		runtime.KeepAlive(table)
		t.Logf("%s take %.2f of the limit", name, share)
		assert.InDelta(t, 0.9, share, 0.2, name)
	}
}
