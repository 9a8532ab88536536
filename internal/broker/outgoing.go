package broker

import (
	"encoding/binary"
	"io"
	"net"
	"strconv"

	"github.com/colonymq/colony/internal/wire"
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

// publish adds the command for a message. If that is a bundle, it is padded to a size.
func (o *outgoing) publish(topic string, m Message, size int) {
	b := o.small
	if m.Delay > 0 {
		b = strconv.AppendInt(append(append(append(b, "DPUB "...), topic...), ' '), m.Delay.Milliseconds(), 10)
	} else {
		b = append(append(b, "PUB "...), topic...)
	}
	b = append(b, '\n', 0, 0, 0, 0)
	start := len(b)
	if size < largeBody {
		b = wire.Pad(b, m.Body, size)
		size = len(b) - start
	} else {
		o.pieces, o.cut = append(o.pieces, b[o.cut:], m.Body), start
	}
	binary.BigEndian.PutUint32(b[start-4:], uint32(size))
	o.small, o.size = b, o.size+start-len(o.small)+size
}

func (o *outgoing) nop() { o.small, o.size = append(o.small, "NOP\n"...), o.size+4 }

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
