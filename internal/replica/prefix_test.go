package replica

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/wire"
)

func TestNoWriteReturnsFromUnderADeletedPrefix(t *testing.T) {
	t.Parallel()
	const keys, maxBytes = 64, 48 * entryOverhead
	random, c, table := rand.New(rand.NewPCG(3, 4)), newClock(time.Now()), newTable(maxBytes)
	name := func(i int) string { return fmt.Sprintf("%06b", i) }
	latest, hits := map[string]int64{}, 0
	for now := range int64(20_000) {
		key := wire.Key{Name: name(random.IntN(keys))}
		written := 1 + now + random.Int64N(100) // out of order
		e := wire.Entry{Key: key, Stamp: wire.Stamp{Time: written, Token: random.Uint64()}, Value: strconv.AppendInt(nil, written, 10)}
		if random.IntN(20) == 0 {
			e.State, e.Key.Name = wire.PrefixDeleted, key.Name[:random.IntN(7)]
		}
		table.store(&e, &c, nil)
		for i := range keys {
			if strings.HasPrefix(name(i), e.Key.Name) {
				latest[name(i)] = max(latest[name(i)], written)
			}
		}

		switch random.IntN(100) {
		case 0:
			table.sweep(c.local())
		case 1, 2:
			table.forgetPrefixes(c.local() + random.Int64N(2*int64(sweepInterval)))
		case 3: // a joiner takes over
			joiner := newTable(maxBytes)
			for e := range table.writes(&c) {
				joiner.store(&e, &c, nil)
			}
			joiner.raiseFloors(table.highestFloor())
			table = joiner
		}
		key.Name = name(random.IntN(keys))
		if value, ok := table.get(key, 0); ok {
			hits++
			require.Equal(t, strconv.FormatInt(latest[key.Name], 10), string(value))
		}
	}
	assert.Greater(t, hits, 1000)
}

func TestTombstonesAndWhatTheyHideAreFreed(t *testing.T) {
	t.Parallel()
	table, kept := newTable(1<<20), wire.Key{Space: "query", Name: "a"}
	table.apply(wire.Key{Name: "a"}, entry{stamp: wire.Stamp{Time: 1}})
	table.apply(kept, entry{stamp: wire.Stamp{Time: 1}})
	table.deletePrefix(wire.Key{}, wire.Stamp{Time: 2}, 0)
	table.forgetPrefixes(int64(settleTime))
	require.Len(t, table.prefixes.byPrefix, 1)

	table.forgetPrefixes(int64(sweepInterval))
	assert.Empty(t, table.prefixes.byPrefix)
	assert.Equal(t, 1, table.entries.EstimatedSize())
	_, ok := table.get(kept, 0)
	assert.True(t, ok)

	for i := range 1000 { // more than their share
		table.deletePrefix(wire.Key{Name: strconv.Itoa(i)}, wire.Stamp{Time: 3}, 0)
	}
	table.forgetPrefixes(0)
	assert.Empty(t, table.prefixes.byPrefix)
}
