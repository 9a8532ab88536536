package numbers

import (
	"hash/fnv"
	"math/rand/v2"
	"sync/atomic"
)

// derivedBit is set in the ID of a sequence that [Derive] has made up.
const derivedBit = 1 << 63

// A List names some envelopes of one sequence. The zero value names none.
type List struct {
	Sequence uint64
	Set      Set
}

// NewSequence returns the ID of a new sequence. Its numbers start at 1.
func NewSequence() uint64 { return 1 + rand.Uint64N(derivedBit-1) }

// Derive returns numbers for the n envelopes of a message that has none. name
// must identify the message, and be the same at each delivery.
func Derive(name []byte, n int) List {
	hash := fnv.New64a()
	_, _ = hash.Write(name) // never fails
	return List{hash.Sum64() | derivedBit, Set{{1, 1 + uint64(n)}}}
}

// IsDerived reports whether [Derive] has made the list.
func (l List) IsDerived() bool { return l.Sequence&derivedBit != 0 }

// A Counter hands out the numbers of one sequence. It is safe for concurrent use.
type Counter struct {
	sequence uint64
	used     atomic.Uint64
}

// NewCounter returns the Counter of a new sequence.
func NewCounter() *Counter { return &Counter{sequence: NewSequence()} }

// Next returns the next n numbers.
func (c *Counter) Next(n int) List {
	end := c.used.Add(uint64(n)) + 1
	return List{c.sequence, Set{{end - uint64(n), end}}}
}
