package numbers

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func one(sequence, n uint64) List { return List{sequence, Set{{n, n + 1}}} }

func TestRecentStaysBoundedAndInventsNothing(t *testing.T) {
	for seed := range uint64(50) {
		rng := rand.New(rand.NewPCG(seed, 0))
		limit, sequences := 4+rng.IntN(30), 1+rng.Uint64N(60)
		r, added := NewRecent(limit), make([]Set, sequences)
		for range 300 {
			l := one(rng.Uint64N(sequences), rng.Uint64N(500))
			r.Add(l)
			added[l.Sequence].Add(l.Set...)

			ranges, invented, seen := 0, 0, map[uint64]bool{}
			for l := range r.All() {
				if seen[l.Sequence] {
					require.Fail(t, "a sequence came twice", "seed %d", seed)
				}
				seen[l.Sequence] = true
				ranges, invented = ranges+len(l.Set), invented+l.Set.Subtract(added[l.Sequence]).Len()
			}
			require.LessOrEqual(t, ranges, 3*limit, "seed %d", seed)
			require.Zero(t, invented, "seed %d", seed)
		}
	}
}

func TestRecentForgetsNothingWithinItsLimit(t *testing.T) {
	r := NewRecent(8)
	r.Add(one(1, 1))
	for n := range uint64(1000) {
		r.Add(one(2, n))
	}

	assert.Equal(t, Set{{1, 2}}, r.Of(1))
	assert.Equal(t, Set{{0, 1000}}, r.Of(2))
}

func TestRecentForgetsIdleSequencesAndKeepsBusyOnes(t *testing.T) {
	const idle, busy = 1000, 1001
	r := NewRecent(8)
	r.Add(one(idle, 1))
	for n := range uint64(100) {
		r.Add(one(n, 1))
		r.Add(one(busy, n))
		r.Add(List{Sequence: idle}) // An empty list is no addition.
		require.True(t, r.Of(n).Contains(1))
	}

	assert.Empty(t, r.Of(idle))
	assert.Equal(t, Set{{0, 100}}, r.Of(busy))
}

func TestRecentForgetsTheLowestNumbersOfAScatteredSequence(t *testing.T) {
	r := NewRecent(8)
	for n := range uint64(5) {
		r.Add(one(1, 2*n))
	}

	assert.Equal(t, Set{{6, 7}, {8, 9}}, r.Of(1))
}

func TestRecentYieldsCopiesWithTheLatestFirst(t *testing.T) {
	r := NewRecent(4)
	for sequence := range uint64(6) {
		r.Add(one(sequence, 1))
	}

	require.Len(t, slices.Collect(r.All()), 6)
	for l := range r.All() {
		assert.Equal(t, one(5, 1), l)
		l.Set[0].End = 99
		break
	}
	assert.Equal(t, Set{{1, 2}}, r.Of(5))
}
