package rpc

import (
	"time"

	"github.com/colonymq/colony/internal/wire"
)

// A collector puts the replies to one request in order, and decides when the
// last has come. It has no lock, clock or I/O of its own.
type collector struct {
	contentType string
	// deadline is zero for a request that does not expire. Such a request may
	// also be answered by a responder that has yet to start, and any number of
	// times by one that uses Consume.
	deadline  time.Time
	notBefore time.Time

	peers  []peer
	unread []Response // from head on, in the order in which they are to be read
	head   int
	done   bool  // nothing more will be added
	err    error // what the reader gets after the responses

	forwarding bool      // a response has been taken, but the reader has no room for it yet
	checked    bool      // it has been open at an earlier check
	quietSince time.Time // zero if there has been news since the last check
	grants     []grant   // for the owner to send
}

// A grant answers a responder's Pause. Without credit it tells it to stop.
type grant struct {
	responder, pause uint64
	credit           int
	stop             bool
}

func (c *collector) openEnded() bool { return c.deadline.IsZero() }

// add takes a reply. e is the envelope that r was made from.
func (c *collector) add(r *Response, e *wire.Envelope) {
	p := c.peerOf(r, e)
	switch {
	case p == nil:
		c.refuse(r)
	case e.Step == wire.Lost:
		c.lose(p, "stopped handling the content type", r.Time)
	case e.Seq < p.next:
		// A responder repeats its Pause until the reader has reached it. It gets
		// whatever room a slow reader has made so far.
		if room := maxCredit - p.unread; e.Step == wire.Pause && room > 0 {
			c.grants = append(c.grants, grant{responder: p.token, pause: r.pause, credit: room})
		}
	case e.Seq > p.next:
		if p.early == nil {
			p.early = map[uint64]Response{}
		}
		p.early[e.Seq] = *r
	default:
		c.accept(p, r)
		for later, ok := p.early[p.next]; ok; later, ok = p.early[p.next] {
			delete(p.early, p.next)
			c.accept(p, &later)
		}
	}
}

// accept takes the reply that is next in its responder's order.
func (c *collector) accept(p *peer, r *Response) {
	p.next++
	p.unread += int(r.cost)
	p.gapSince, c.quietSince = 0, time.Time{}
	if r.step != wire.Done {
		c.unread = append(c.unread, *r)
	}
	if r.step != wire.Pause && (r.step != wire.More || p.endless && !c.openEnded()) {
		c.finish(p)
	}
}

// refuse drops a reply that nobody will read.
func (c *collector) refuse(r *Response) {
	if r.step == wire.Pause {
		c.grants = append(c.grants, grant{responder: r.From.Token, pause: r.pause, stop: true})
	}
}

// pop takes the next unread response, and reports false if there is none. When
// the reader reaches a Pause, the responder is given more credit.
func (c *collector) pop(into *Response) bool {
	for c.head < len(c.unread) {
		r := &c.unread[c.head]
		p := &c.peers[r.peer]
		p.unread -= int(r.cost)
		found := r.step != wire.Pause
		if found {
			*into = *r
		} else {
			c.grants = append(c.grants, grant{responder: p.token, pause: r.pause, credit: max(maxCredit-p.unread, 0)})
		}
		*r = Response{}
		if c.head++; c.head == len(c.unread) || c.head >= 2*maxCredit {
			c.unread, c.head = c.unread[:copy(c.unread, c.unread[c.head:])], 0
		}
		if found {
			return true
		}
	}
	return false
}

// end adds nothing more, and has err follow the unread responses.
func (c *collector) end(err error) {
	if !c.done {
		c.done, c.err = true, err
	}
}

// discard ends the stream, drops what is unread, and stops paused responders.
func (c *collector) discard() {
	for i := c.head; i < len(c.unread); i++ {
		c.refuse(&c.unread[i])
	}
	c.unread, c.peers, c.head, c.done = emptied(c.unread), emptied(c.peers), 0, true
}

// emptied returns s without its elements. It keeps the memory for the next
// request, unless that is much.
func emptied[E any](s []E) []E {
	if clear(s); cap(s) > 16 {
		return nil
	}
	return s[:0]
}
