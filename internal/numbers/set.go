// Package numbers holds sets of envelope numbers.
//
// Every envelope has a number within a sequence, and a sequence has a random ID.
// Envelopes travel and finish in runs, so a set of them is a few ranges.
package numbers

import (
	"slices"
	"sort"
)

// A Range is the numbers from First up to, but not including, End.
type Range struct{ First, End uint64 }

// A Set is a list of ranges in ascending order. None is empty, and no two touch.
type Set []Range

// search returns the index of the first range that ends after n.
func (s Set) search(n uint64) int {
	return sort.Search(len(s), func(i int) bool { return s[i].End > n })
}

// Touching returns the ranges that have a number in common with r. The result
// shares its memory with s.
func (s Set) Touching(r Range) Set {
	i := s.search(r.First)
	j := i
	for j < len(s) && s[j].First < r.End {
		j++
	}
	return s[i:j]
}

// Add adds the numbers of the ranges.
func (s *Set) Add(ranges ...Range) {
	for _, r := range ranges {
		if r.First >= r.End {
			continue
		}
		i := s.search(max(r.First, 1) - 1)
		j := i
		for ; j < len(*s) && (*s)[j].First <= r.End; j++ {
			r = Range{min(r.First, (*s)[j].First), max(r.End, (*s)[j].End)}
		}
		*s = slices.Replace(*s, i, j, r)
	}
}

// Remove removes the numbers of the ranges.
func (s *Set) Remove(ranges ...Range) {
	for _, r := range ranges {
		touched := s.Touching(r)
		if len(touched) == 0 || r.First >= r.End {
			continue
		}
		rest := make(Set, 0, 2)
		if first := touched[0].First; first < r.First {
			rest = append(rest, Range{first, r.First})
		}
		if end := touched[len(touched)-1].End; end > r.End {
			rest = append(rest, Range{r.End, end})
		}
		i := s.search(r.First)
		*s = slices.Replace(*s, i, i+len(touched), rest...)
	}
}

// Intersect returns the numbers of s that are in other too.
func (s Set) Intersect(other Set) (both Set) {
	for _, r := range s {
		for _, o := range other.Touching(r) {
			both = append(both, Range{max(r.First, o.First), min(r.End, o.End)})
		}
	}
	return both
}

// Subtract returns the numbers of s that are not in other.
func (s Set) Subtract(other Set) Set {
	rest := slices.Clone(s)
	rest.Remove(s.Intersect(other)...)
	return rest
}

// Overlaps reports whether the two sets have a number in common.
func (s Set) Overlaps(other Set) bool {
	return slices.ContainsFunc(s, func(r Range) bool { return len(other.Touching(r)) > 0 })
}

// Covers reports whether s has every number of other.
func (s Set) Covers(other Set) bool {
	return !slices.ContainsFunc(other, func(r Range) bool {
		i := s.search(r.First)
		return i == len(s) || s[i].First > r.First || s[i].End < r.End
	})
}

// Contains reports whether n is in the set.
func (s Set) Contains(n uint64) bool { return len(s.Touching(Range{n, n + 1})) > 0 }

// Len returns how many numbers the set has.
func (s Set) Len() (n int) {
	for _, r := range s {
		n += int(r.End - r.First)
	}
	return n
}

// At returns the set's number with an index, which must be less than Len.
func (s Set) At(index int) uint64 {
	n := uint64(index)
	for ; n >= s[0].End-s[0].First; s = s[1:] {
		n -= s[0].End - s[0].First
	}
	return s[0].First + n
}
