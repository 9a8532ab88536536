// Package pool lets large byte buffers be used again. Bundles pass through several
// on their way, and allocating each would keep the garbage collector busy.
package pool

import (
	"math/bits"
	"sync"
)

// small is the size up to which allocating beats pooling.
const small = 1024

var classes [8 * 64]sync.Pool

// sizeClass rounds a size up by at most an eighth, so that whoever counts the bytes
// of the messages that it holds is not far wrong about their memory.
func sizeClass(size int) (class, capacity int) {
	shift := bits.Len(uint(size-1)) - 4
	steps := (size-1)>>shift + 1 // from 9 to 16
	return 8*shift + steps - 9, steps << shift
}

// Get returns a buffer of the given length, with any contents.
func Get(size int) []byte {
	if size <= small {
		return make([]byte, size)
	}
	class, capacity := sizeClass(size)
	if b, ok := classes[class].Get().(*[]byte); ok {
		return (*b)[:size]
	}
	return make([]byte, size, capacity)
}

// Put takes back a buffer from Get. Nothing may use it afterwards.
func Put(b []byte) {
	if cap(b) > small {
		class, _ := sizeClass(cap(b))
		classes[class].Put(new(b))
	}
}
