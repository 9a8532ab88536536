package broker

import (
	"math/bits"
	"sync"
)

// smallFrame is the size up to which allocating beats pooling.
const smallFrame = 1024

// frames holds buffers for incoming messages, by the logarithm of their
// capacity. Receivers copy out what they keep, so without it every byte would
// be allocated twice.
var frames [33]sync.Pool

// newFrame returns a buffer of the given size, and what to give to freeFrame.
func newFrame(size int) (frame []byte, pooled *[]byte) {
	if size <= smallFrame {
		return make([]byte, size), nil
	}
	class := bits.Len(uint(size - 1))
	pooled, _ = frames[class].Get().(*[]byte)
	if pooled == nil {
		pooled = new(make([]byte, 1<<class))
	}
	return (*pooled)[:size], pooled
}

func freeFrame(pooled *[]byte) {
	if pooled != nil {
		frames[bits.Len(uint(len(*pooled)-1))].Put(pooled)
	}
}
