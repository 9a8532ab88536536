package broker

import (
	"io"
	"net"
)

const (
	// largeBody is the size from which a body is written from where it is.
	largeBody = 32 << 10
	// maxIdle is the largest buffer that is kept after a burst.
	maxIdle = 256 << 10
)

// outgoing collects commands for one write. It copies what is small, and keeps
// a reference to what is large.
type outgoing struct {
	pieces net.Buffers
	small  []byte
	cut    int // how much of small is among the pieces
	size   int
}

func (o *outgoing) Write(p []byte) (int, error) {
	o.size += len(p)
	if len(p) < largeBody {
		o.small = append(o.small, p...)
	} else {
		o.pieces, o.cut = append(o.pieces, o.small[o.cut:], p), len(o.small)
	}
	return len(p), nil
}

// flush writes everything, and leaves o empty.
func (o *outgoing) flush(w io.Writer) (err error) {
	if len(o.pieces) == 0 {
		_, err = w.Write(o.small)
	} else {
		pieces := append(o.pieces, o.small[o.cut:])
		_, err = pieces.WriteTo(w)
	}
	if cap(o.small) > maxIdle {
		o.small = nil
	}
	*o = outgoing{small: o.small[:0]}
	return err
}
