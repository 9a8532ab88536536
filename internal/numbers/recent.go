package numbers

import (
	"iter"
	"slices"
)

// Recent is a set of numbers of any sequences, with bounded memory. It forgets
// the sequences that have gone longest without an addition, and the lowest
// numbers of a sequence that has too many ranges.
type Recent struct {
	limit int
	// When young has more than limit ranges, it takes the place of old.
	young, old map[uint64]Set
	ranges     int // in young
}

// NewRecent returns a set that holds at most three times limit ranges.
func NewRecent(limit int) *Recent { return &Recent{limit: limit, young: map[uint64]Set{}} }

// Of returns the numbers of a sequence. The result is valid until the next Add.
func (r *Recent) Of(sequence uint64) Set {
	if set, ok := r.young[sequence]; ok {
		return set
	}
	return r.old[sequence]
}

// Add adds the numbers of a list.
func (r *Recent) Add(l List) {
	if len(l.Set) == 0 {
		return
	}
	set, young := r.young[l.Sequence]
	r.ranges -= len(set)
	if !young {
		set = r.old[l.Sequence]
		delete(r.old, l.Sequence)
	}
	if set.Add(l.Set...); len(set) > r.limit/2 {
		set = slices.Clone(set[len(set)-r.limit/4:])
	}
	r.young[l.Sequence] = set
	if r.ranges += len(set); r.ranges > r.limit {
		r.young, r.old, r.ranges = map[uint64]Set{}, r.young, 0
	}
}

// All yields a copy of each sequence's numbers, those with a recent addition first.
func (r *Recent) All() iter.Seq[List] {
	return func(yield func(List) bool) {
		for _, generation := range []map[uint64]Set{r.young, r.old} {
			for sequence, set := range generation {
				if !yield(List{sequence, slices.Clone(set)}) {
					return
				}
			}
		}
	}
}
