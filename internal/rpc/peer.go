package rpc

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

// gapTimeout is how long a missing response may take once a later one is here.
// It covers a publisher's failover to another nsqd.
const gapTimeout = 5 * time.Second

// A peer is one responder as the caller sees it: an instance or, if shared is
// set, a service.
type peer struct {
	name, id string
	token    uint64 // of a shared peer: 0 until one of its replicas answers
	shared   bool
	endless  bool // it uses Consume, and so never says that it has finished
	done     bool

	next     uint64              // the Seq that is due
	early    map[uint64]Response // replies that have overtaken that one
	gapSince int64               // when a check first found it missing, in Unix nanoseconds
	unread   int                 // in units of credit

	// The node by which its last streamed response came, and its attachment then.
	via        *broker.Node
	attachment uint64
}

// members is what a collector needs to know of the roster.
type members interface {
	Knows(token uint64) bool
	SaidGoodbye(token uint64) bool
	MayAnswer(service, contentType string) bool
}

// peerOf returns the responder of a reply, or nil if the reply is not wanted. A
// responder that has started since the request was sent is added.
func (c *collector) peerOf(r *Response, e *wire.Envelope) *peer {
	if c.done {
		return nil
	}
	from := r.From
	i := slices.IndexFunc(c.peers, func(p peer) bool {
		return p.shared == e.Shared && (p.token == from.Token || p.shared && p.name == from.Name)
	})
	if i < 0 {
		i, c.peers = len(c.peers), append(c.peers, peer{name: from.Name, shared: e.Shared})
	}
	p := &c.peers[i]
	if p.token == 0 {
		p.token, p.id = from.Token, from.ID
	}
	// If a request has run twice, only the replica that answered first is heard.
	if p.done || p.token != from.Token {
		return nil
	}
	r.peer, p.endless = int32(i), e.Endless
	if (e.Step == wire.More || e.Step == wire.Pause) && !e.Endless && from.Via != nil {
		p.via, p.attachment = from.Via, from.Via.Attachment()
	}
	return p
}

func (c *collector) finish(p *peer) {
	p.done, p.early = true, nil
	if !slices.ContainsFunc(c.peers, func(p peer) bool { return !p.done }) {
		c.done = true
	}
}

// lose ends a responder's part of the stream with ErrResponderLost.
func (c *collector) lose(p *peer, why string, at int64) {
	c.unread = append(c.unread, Response{
		From: &delivery.Origin{Name: p.name, ID: p.id}, Time: at, step: wire.Failed,
		Err: fmt.Errorf("%w: %s %s", ErrResponderLost, names.Describe(p.name, p.id), why),
	})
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
	}
	return waiting
}

func (c *collector) checkPeer(p *peer, m members, now time.Time) {
	switch {
	case p.done:
	case p.missing(now):
		c.lose(p, "sent a response that never arrived, or fell silent when a connection broke", now.UnixNano())
	case p.token == 0:
		// The request waits in the service's channel. Without a deadline it can
		// wait for a replica that has yet to start.
		if !c.openEnded() && !m.MayAnswer(p.name, c.contentType) {
			c.lose(p, "has no replica left", now.UnixNano())
		}
	case m.Knows(p.token):
	case !m.SaidGoodbye(p.token):
		c.lose(p, "died", now.UnixNano())
	case p.next == 0 && len(c.peers) > 1, p.next > 0 && p.endless:
		c.finish(p) // it left before the request reached it, or after it had answered
	default:
		c.lose(p, "left before it had finished", now.UnixNano())
	}
}

// missing reports whether a response has been missing for too long. No later one
// shows the loss of a stream's end, so silence after a broken connection counts.
func (p *peer) missing(now time.Time) bool {
	if len(p.early) == 0 && (p.via == nil || p.via.Attachment() == p.attachment) {
		p.gapSince = 0
		return false
	}
	if p.gapSince == 0 {
		p.gapSince = now.UnixNano()
	}
	return now.Sub(wire.Time(p.gapSince)) > gapTimeout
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
