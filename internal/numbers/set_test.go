package numbers

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// universe is small, so that random ranges often touch and overlap.
const universe = 48

// A model is the obvious form of a Set.
type model map[uint64]bool

func (m model) mark(r Range, in bool) {
	for n := r.First; n < r.End; n++ {
		if m[n] = in; !in {
			delete(m, n)
		}
	}
}

// where returns the only valid Set of the model's numbers that meet a condition.
func (m model) where(keep func(uint64) bool) (s Set) {
	for _, n := range slices.Sorted(maps.Keys(m)) {
		switch {
		case !keep(n):
		case len(s) > 0 && s[len(s)-1].End == n:
			s[len(s)-1].End++
		default:
			s = append(s, Range{n, n + 1})
		}
	}
	return s
}

func (m model) set() Set { return m.where(func(uint64) bool { return true }) }

func requireSame(t *testing.T, want, got Set, seed uint64) {
	t.Helper()
	if !slices.Equal(want, got) {
		require.Equal(t, want, got, "seed %d", seed)
	}
}

// randomSet adds and removes ranges, some empty or backwards, and compares the set
// with its model after each change.
func randomSet(t *testing.T, rng *rand.Rand, seed uint64) (Set, model) {
	var s Set
	m := model{}
	for range rng.IntN(20) {
		ranges, add := make([]Range, rng.IntN(3)), rng.IntN(3) > 0
		for i := range ranges {
			first := rng.Uint64N(universe)
			ranges[i] = Range{first, max(first+rng.Uint64N(10), 2) - 2}
			m.mark(ranges[i], add)
		}
		if add {
			s.Add(ranges...)
		} else {
			s.Remove(ranges...)
		}
		requireSame(t, m.set(), s, seed)
	}
	return s, m
}

func TestASetHoldsWhatWasAddedAndNotRemoved(t *testing.T) {
	for seed := range uint64(500) {
		s, m := randomSet(t, rand.New(rand.NewPCG(seed, 0)), seed)

		require.Equal(t, len(m), s.Len(), "seed %d", seed)
		for n := range uint64(universe + 10) {
			require.Equal(t, m[n], s.Contains(n), "seed %d, number %d", seed, n)
		}
		for i, n := range slices.Sorted(maps.Keys(m)) {
			require.Equal(t, n, s.At(i), "seed %d", seed)
		}
	}
}

func TestSetsCombineAsTheirModelsDoAndStayUnchanged(t *testing.T) {
	for seed := range uint64(500) {
		rng := rand.New(rand.NewPCG(seed, 1))
		a, inA := randomSet(t, rng, seed)
		b, inB := randomSet(t, rng, seed)
		both := inA.where(func(n uint64) bool { return inB[n] })

		requireSame(t, both, a.Intersect(b), seed)
		requireSame(t, inA.where(func(n uint64) bool { return !inB[n] }), a.Subtract(b), seed)
		require.Equal(t, len(both) > 0, a.Overlaps(b), "seed %d", seed)
		requireSame(t, inA.set(), a, seed)
		requireSame(t, inB.set(), b, seed)
	}
}

func TestTouchingReturnsWholeRangesAndNoMereNeighbours(t *testing.T) {
	s := Set{{1, 3}, {5, 8}, {10, 12}, {14, 15}}

	assert.Equal(t, Set{{5, 8}, {10, 12}}, s.Touching(Range{7, 11}))
	assert.Equal(t, Set{{5, 8}}, s.Touching(Range{3, 10}))
	assert.Empty(t, s.Touching(Range{8, 10}))
}
