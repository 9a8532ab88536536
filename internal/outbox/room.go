package outbox

import "github.com/colonymq/colony/internal/wire"

// replyOverhead is more than the numbers, flags and lengths of a bundle with one reply take.
const replyOverhead = 192

// ReplyRoom returns how many bytes of payload and text surely fit in one reply.
func (o *Outbox) ReplyRoom() int {
	return o.transport.MaxMessage() - wire.Headroom - replyOverhead - len(o.self.Name) - len(o.self.ID)
}
