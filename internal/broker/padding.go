package broker

import (
	"io"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

// nsqd writes to a client through a buffer, and leaves there what does not overflow it
// until a timer fires. Bundles are padded so that none ever waits for that.
//
// A frame of more than twice the buffer's size always leaves at once, in two writes.
// Most links have the smallest buffer, for which wire.MinSize is enough.
//
// The second write slows a lone call, so an inbox does without it.
// It has a larger buffer, and a short bundle is padded to just over that size. nsqd then
// sends it in one write, except for the last few bytes. Those are padding, and the link
// does not wait for them. They go out with the next frame, which leaves a few more
// behind. Before that could be more than padding, the link sends itself a long frame.

const (
	smallestBuffer, inboxBuffer = 64, 1024
	// frameHeader is what nsqd puts before a message's body.
	frameHeader = 34
	// A body in an inbox is short, or else at least long. Padding comes in steps, so
	// a short one has up to wire.PadStep-1 bytes more than this.
	shortBody, longBody = inboxBuffer + 1 - frameHeader, 2*inboxBuffer + 1 - frameHeader
	// tail is how many of a short body's last bytes are always padding.
	tail = 128
)

// outputBuffer returns the size of the buffer that the reader of a topic asks for.
func (l *limits) outputBuffer(topic string) int {
	if l.maxMessage < longBody+wire.PadStep || l.maxBuffer < inboxBuffer || !names.IsInbox(topic) {
		return smallestBuffer
	}
	return inboxBuffer
}

// paddedSize returns the least size of a body for a reader with the given buffer.
func paddedSize(size, buffer int) int {
	switch {
	case buffer != inboxBuffer:
		return size
	case size <= shortBody-tail:
		return shortBody
	}
	return max(size, longBody)
}

// A leftover follows what nsqd's buffer may still hold of the frames of one inbox. It has
// no lock, clock or I/O of its own.
type leftover struct {
	most  int  // bytes, unless a long frame is on its way
	flush bool // the owner is to have a long frame sent
}

// arrived counts a frame, and reports whether it has the size of a short one.
func (l *leftover) arrived(frame int) (short bool) {
	switch over := frame - inboxBuffer; {
	case over > inboxBuffer:
		l.most = 0
	case over > 0 && over <= wire.PadStep:
		if l.most += over; l.most+wire.PadStep > tail {
			l.most, l.flush = 0, true
		}
		return true
	}
	return false
}

// fill reads a frame. It does not wait for the tail of a padded one.
func (c *conn) fill(frame []byte) error {
	if c.buffer == inboxBuffer && c.leftover.arrived(len(frame)) {
		head, padding := frame[:len(frame)-tail], frame[len(frame)-tail:]
		if _, err := io.ReadFull(c.r, head); err != nil {
			return err
		}
		// Some other publisher may have sent a message of just this size.
		if clear(padding); wire.IsIntact(frame[frameHeader:]) {
			c.skip = tail
			return nil
		}
		frame = padding
	}
	_, err := io.ReadFull(c.r, frame)
	return err
}

// flushLeftover has nsqd empty its buffer, if that is due.
func (l *Link) flushLeftover() {
	if l.leftover.flush {
		l.leftover.flush = false
		l.Node.Post(l.feed.Topic, flushBody())
	}
}

// flushBody returns a long bundle that says nothing.
func flushBody() []byte {
	return wire.Pad(nil, wire.Bundle{Header: wire.Header{Kind: wire.Window}}.Encode(), longBody)
}
