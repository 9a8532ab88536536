package rpc

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wire"
)

// maxUnsubscribed is how long a call waits for a responder that has no handler any
// more, as between two calls of Consume.
const maxUnsubscribed = 2 * time.Second

// A peer is one responder as the caller sees it: an instance or, if shared is
// set, a service.
type peer struct {
	name, id   string
	token      uint64 // of a shared peer: 0 until one of its replicas answers
	shared     bool
	endless    bool // it uses Consume, and so never says that it has finished
	done       bool
	conversing bool // the request is a response to it, and so needs no handler

	breaks       uint64 // of a shared peer: its roster.View.Breaks when the request was last sent
	unsubscribed int64  // since when it has had no handler, in Unix nanoseconds

	run     uint64              // as in wire.Envelope
	next    uint64              // the Seq that is due
	early   map[uint64]Response // replies that have overtaken that one
	unread  int                 // in units of credit
	blocked bool                // it waits for credit
}

// started reports whether some reply of the peer has come.
func (p *peer) started() bool { return p.next > 0 || len(p.early) > 0 }

// members is what a collector needs to know of the roster.
type members interface {
	Knows(token uint64) bool
	SaidGoodbye(token uint64) bool
	MayAnswer(service, contentType string) bool
	Subscribed(service string, token uint64, contentType string) bool
	Breaks(service string) uint64
}

// peerOf returns the responder of a reply, or nil if the reply is not wanted. A
// responder that has started since the request was sent is added.
func (c *collector) peerOf(r *Response, e *wire.Envelope) *peer {
	if c.done {
		return nil
	}
	from := r.From
	i, known := 0, false
	for ; i < len(c.peers); i++ {
		if p := &c.peers[i]; p.shared == e.Shared && (p.token == from.Token || p.shared && p.name == from.Name) {
			if known = true; !p.started() || p.token == from.Token && (p.run == e.Run || e.Step == wire.Lost) {
				break
			}
		}
	}
	if i == len(c.peers) {
		// If a request runs twice, only the run that answered first is heard. But Consume
		// retries a request, and each of its responses says which attempt made it.
		if retried := e.Endless && c.openEnded(); !retried && known {
			return nil
		}
		c.peers = append(c.peers, peer{name: from.Name, shared: e.Shared})
	}
	p := &c.peers[i]
	if p.done {
		return nil
	}
	p.token, p.id, p.run, p.endless, r.peer = from.Token, from.ID, e.Run, e.Endless, int32(i)
	return p
}

func (c *collector) finish(p *peer) {
	p.done = true
	c.release(p)
	if !slices.ContainsFunc(c.peers, func(p peer) bool { return !p.done }) {
		c.done = true
	}
}

// lose ends a responder's part of the stream with ErrResponderLost.
func (c *collector) lose(p *peer, why string, at int64) {
	c.fail(p, fmt.Errorf("%w: %s %s", ErrResponderLost, names.Describe(p.name, p.id), why), at)
}

// fail ends a responder's part of the stream with an error that it has not sent.
func (c *collector) fail(p *peer, err error, at int64) {
	c.unread = append(c.unread, Response{From: &delivery.Origin{Name: p.name, ID: p.id}, Time: at, step: wire.Failed, Err: err})
	c.quietSince = time.Time{}
	c.finish(p)
}

// check ends what has run out of time or will never finish. It reports whether
// the stream has been waiting for a responder since the check before.
func (c *collector) check(m members, now time.Time, maxSilence time.Duration) (waiting bool) {
	if c.done {
		return false
	}
	waiting, c.checked = c.checked, true
	for i := 0; waiting && i < len(c.peers) && !c.done; i++ {
		c.checkPeer(&c.peers[i], m, now)
	}
	if c.openEnded() {
		c.checkSilence(now, maxSilence)
	} else if now.After(c.deadline) {
		c.end(context.DeadlineExceeded)
	} else {
		c.checkBreaks(m, now)
	}
	return waiting
}

func (c *collector) checkPeer(p *peer, m members, now time.Time) {
	c.unblock(p, 1) // or a slow reader would make its responder time out
	switch {
	case p.done:
	case p.token == 0 && c.openEnded(): // the request can wait for a replica that has yet to start
	case p.token == 0 && !m.MayAnswer(p.name, c.contentType):
		c.lose(p, "has no replica left", now.UnixNano())
	case p.token == 0:
		c.checkHandler(p, m, now)
	case m.Knows(p.token):
		if !p.started() && !c.openEnded() && !p.conversing {
			c.checkHandler(p, m, now)
		}
	case !m.SaidGoodbye(p.token):
		c.lose(p, "died", now.UnixNano())
	case p.next == 0 && len(c.peers) > 1, p.next > 0 && p.endless:
		c.finish(p) // it left before the request reached it, or after it had answered
	default:
		c.lose(p, "left before it had finished", now.UnixNano())
	}
}

// checkHandler ends the wait for a responder that has had no handler for too long.
func (c *collector) checkHandler(p *peer, m members, now time.Time) {
	switch {
	case m.Subscribed(p.name, p.token, c.contentType):
		p.unsubscribed = 0
	case p.unsubscribed == 0:
		p.unsubscribed = now.UnixNano()
	case now.Sub(wire.Time(p.unsubscribed)) >= maxUnsubscribed:
		c.lose(p, "stopped handling the content type", now.UnixNano())
	}
}

// checkBreaks has a call sent again if a connection has broken that its request may
// have been on, or if the replica that it went to is gone or has long been silent.
func (c *collector) checkBreaks(m members, now time.Time) {
	if c.replica != 0 && c.straightSince.IsZero() {
		c.straightSince = now
	}
	// Nothing shows whether a replica's inbox has overflowed, or its hand-back has failed.
	lost := c.replica != 0 && (!m.Knows(c.replica) || m.SaidGoodbye(c.replica) || now.Sub(c.straightSince) >= roster.Lease)
	for i := range c.peers {
		if p := &c.peers[i]; p.token == 0 && !p.done {
			breaks := m.Breaks(p.name)
			p.breaks, c.resend = breaks, c.resend || breaks != p.breaks || lost
		}
	}
}

// checkSilence ends a stream without a deadline that has had no news for too
// long. The time does not run while the reader is behind.
func (c *collector) checkSilence(now time.Time, limit time.Duration) {
	if c.quietSince.IsZero() || c.head < len(c.unread) || c.forwarding || now.Before(c.notBefore) {
		c.quietSince = now
	}
	if now.Sub(c.quietSince) < limit {
		return
	}
	for i := range c.peers {
		if p := &c.peers[i]; !p.done && (!p.endless || len(p.early) > 0) {
			c.lose(p, "had not finished after "+limit.String()+" of silence", now.UnixNano())
		}
	}
	c.end(nil)
}
