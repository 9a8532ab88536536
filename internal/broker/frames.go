package broker

import (
	"math/bits"
	"sync"
)

// smallFrame is the size up to which allocating beats pooling.
const smallFrame = 1024

// frames holds buffers for incoming messages, by their size class. Receivers copy
// out what they keep, so without it every byte would be allocated twice.
var frames [8 * 33]sync.Pool

// sizeClass rounds a size up by at most an eighth, so that a receiver which counts
// the bytes of the messages that it holds is not far wrong about their memory.
func sizeClass(size int) (class, capacity int) {
	shift := bits.Len(uint(size-1)) - 4
	steps := (size-1)>>shift + 1 // from 9 to 16
	return 8*shift + steps - 9, steps << shift
}

// newFrame returns a buffer of the given size, and what to give to freeFrame.
func newFrame(size int) (frame []byte, pooled *[]byte) {
	if size <= smallFrame {
		return make([]byte, size), nil
	}
	class, capacity := sizeClass(size)
	pooled, _ = frames[class].Get().(*[]byte)
	if pooled == nil {
		pooled = new(make([]byte, capacity))
	}
	return (*pooled)[:size], pooled
}

func freeFrame(pooled *[]byte) {
	if pooled != nil {
		class, _ := sizeClass(len(*pooled))
		frames[class].Put(pooled)
	}
}
