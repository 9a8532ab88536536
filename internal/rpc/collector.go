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

	forwarding    bool      // a response has been taken, but the reader has no room for it yet
	checked       bool      // it has been open at an earlier check
	quietSince    time.Time // zero if there has been news since the last check
	replica       uint64    // if not 0, nobody but that instance has the request
	straightSince time.Time // when a check first found that
	resend        bool      // the owner is to send the request again
	grants        []grant   // for the owner to send

	assemblies map[transferID]*assembly // the payloads whose responses have yet to come
}

// A grant answers a blocked responder. Without credit it tells it to stop.
type grant struct {
	responder, run uint64
	credit         int
}

func (c *collector) openEnded() bool { return c.deadline.IsZero() }

// add takes a reply. e is the envelope that r was made from.
func (c *collector) add(r *Response, e *wire.Envelope) {
	if e.Transfer != 0 {
		c.attach(r, e)
	}
	p := c.peerOf(r, e)
	switch {
	case p == nil:
		c.refuse(r)
	case e.Step == wire.Lost:
		c.lose(p, "stopped handling the content type", r.Time)
	case e.Seq < p.next: // a repeat
	case e.Seq > p.next:
		if p.early == nil {
			p.early = map[uint64]Response{}
		}
		p.early[e.Seq] = *r
	default:
		c.accept(p, r)
		for len(p.early) > 0 {
			later, ok := p.early[p.next]
			if !ok {
				break
			}
			delete(p.early, p.next)
			c.accept(p, &later)
		}
	}
}

// accept takes the reply that is next in its responder's order.
func (c *collector) accept(p *peer, r *Response) {
	p.next++
	p.unread += int(r.cost)
	p.blocked, c.quietSince = r.blocked, time.Time{}
	if r.step != wire.Done {
		c.unread = append(c.unread, *r)
	}
	if r.step != wire.More || p.endless && !c.openEnded() {
		c.finish(p)
	}
}

// refuse drops a reply that nobody will read.
func (c *collector) refuse(r *Response) {
	if r.blocked {
		c.grants = append(c.grants, grant{responder: r.From.Token, run: r.run})
	}
}

// unblock gives a blocked responder all the room that the reader has made, if that
// is at least the given amount.
func (c *collector) unblock(p *peer, least int) {
	if room := maxCredit - p.unread; p.blocked && room >= least {
		p.blocked, c.grants = false, append(c.grants, grant{p.token, p.run, room})
	}
}

// release tells a responder that waits for credit that it will get none.
func (c *collector) release(p *peer) {
	if p.blocked {
		c.grants = append(c.grants, grant{responder: p.token, run: p.run})
	}
	if p.early != nil { // even a loop over nothing takes time
		for _, r := range p.early {
			c.refuse(&r)
		}
	}
	p.blocked, p.early = false, nil
}

// pop takes the next unread response, and reports false if there is none.
func (c *collector) pop(into *Response) bool {
	if c.head == len(c.unread) {
		return false
	}
	*into, c.unread[c.head] = c.unread[c.head], Response{}
	p := &c.peers[into.peer]
	p.unread -= int(into.cost)
	c.unblock(p, maxCredit/2)
	if c.head++; c.head == len(c.unread) || c.head >= 2*maxCredit {
		c.unread, c.head = c.unread[:copy(c.unread, c.unread[c.head:])], 0
	}
	return true
}

// end adds nothing more, and has err follow the unread responses.
func (c *collector) end(err error) {
	if !c.done {
		c.done, c.err = true, err
	}
}

// discard ends the stream, drops what is unread, and stops blocked responders.
func (c *collector) discard() {
	for i := range c.peers {
		c.release(&c.peers[i])
	}
	c.unread, c.peers, c.head, c.done = emptied(c.unread), emptied(c.peers), 0, true
	c.assemblies = nil
}

// emptied returns s without its elements. It keeps the memory for the next
// request, unless that is much.
func emptied[E any](s []E) []E {
	if clear(s); cap(s) > 16 {
		return nil
	}
	return s[:0]
}
