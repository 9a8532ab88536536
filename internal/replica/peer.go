package replica

import (
	"slices"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

// A peer is what this replica knows of another.
type peer struct {
	expires int64 // the local time by which any lease of its has ended
	gone    bool

	// The rest is forgotten when our session ends.

	via      *broker.Node // through which it was last heard
	session  int64
	synced   bool
	departed bool            // it has said goodbye to the roster; looked up only while next is 0
	first    uint64          // the Seq of the first beat that we heard
	next     uint64          // the Seq that is due; 0 until it has been heard
	early    map[uint64]bool // the beats that overtook it
	barrier  uint64          // if not 0, our beat that must return before we acknowledge
	acked    wire.Frame      // its latest acknowledgement that counts
	acks     []wire.Frame    // that do not count until its claims are here
}

// has reports whether the peer has one of our beats. What it acknowledged in an
// earlier session went with that session's copy.
func (p *peer) has(b *beat) bool { return p.acked.Seq >= b.seq && p.acked.Clock >= p.session }

func (p *peer) holdsLease(now int64) bool { return !p.gone && now < p.expires }

func (s *Store) peer(token uint64) *peer {
	if s.peers[token] == nil {
		s.peers[token] = new(peer)
	}
	return s.peers[token]
}

// Receive takes a cache bundle that came to this instance's inbox.
func (s *Store) Receive(via *broker.Node, b wire.Bundle) { s.receive(via, nil, b) }

func (s *Store) receive(via *broker.Node, link *broker.Link, b wire.Bundle) {
	var f wire.Frame
	last := len(b.Records) - 1
	if b.Kind != wire.Cache || last < 0 || f.Decode(b.Records[last]) != nil {
		return
	}
	s.mu.Lock()
	part := s.dispatch(via, link, &b, &f)
	s.unlockAndFlush()
	if part != nil {
		s.storePart(part, &f, b.Records[:last])
	}
}

// dispatch handles a bundle whose frame is f. If the bundle is part of the copy that
// this replica is waiting for, it leaves the entries to storePart, and returns
// what that needs. The caller holds mu.
func (s *Store) dispatch(via *broker.Node, link *broker.Link, b *wire.Bundle, f *wire.Frame) *partTarget {
	ss, now := s.session.Load(), s.clock.local()
	if b.Token == s.config.Token {
		if ss != nil && link != nil {
			s.echo(ss, link, f)
		}
		return nil
	}
	s.clock.observe(f.Clock, now)
	p := s.peer(b.Token)
	p.expires, p.via = now+int64(patience), via
	p.gone = p.gone || f.Purpose == wire.Bye
	if ss == nil {
		return nil
	}

	switch entries := b.Records[:len(b.Records)-1]; f.Purpose {
	case wire.Beat:
		s.receiveBeat(ss, b.Token, f, entries)
	case wire.Ack:
		if f.Session == ss.id {
			p.acks = append(p.acks, *f)
		}
	case wire.Want:
		s.donate(ss, b.Token, via, f.Session)
	case wire.Part, wire.LastPart:
		if t := ss.transfer; t != nil && t.id == f.Session {
			return &partTarget{session: ss, transfer: t, clock: s.clock}
		}
		return nil
	case wire.Bye:
	}

	// Of two claims to a key, each claimant must know both before it goes on.
	p.acks = slices.DeleteFunc(p.acks, func(ack wire.Frame) bool {
		counts := ack.Claims == 0 || ack.Claims < p.next
		if counts && ack.Clock > p.acked.Clock {
			p.acked = ack
		}
		return counts
	})
	s.settle(ss, now)
	if !ss.synced || ss.flying != nil && len(ss.flying.echoes) > 0 {
		s.wakeup.Send()
	}
	return nil
}

// receiveBeat applies a peer's beat, and acknowledges its writes unless an
// earlier beat may be missing.
func (s *Store) receiveBeat(ss *session, token uint64, f *wire.Frame, entries [][]byte) {
	p := s.peers[token]
	if f.Session > p.session {
		p.session, p.first, p.next, p.early = f.Session, f.Seq, f.Seq, map[uint64]bool{}
		// Its earlier beats are in our copy, or on their way through a slower nsqd
		// and then ahead of our next. That also lets it hear of us at once.
		p.barrier = s.next(ss, 0).seq
	}
	switch {
	case f.Session < p.session || f.Seq < p.first:
		s.accept(ss, entries)
		return
	case f.Seq < p.next || p.early[f.Seq]:
		return // the same beat through another nsqd
	}
	s.accept(ss, entries)
	if f.Seq > p.next {
		p.early[f.Seq] = true
		return
	}

	p.synced = f.Synced
	for p.next++; p.early[p.next]; p.next++ {
		delete(p.early, p.next)
	}
	if p.barrier == 0 && (len(entries) > 0 || p.next > f.Seq+1) {
		s.acknowledge(ss, token, p)
	}
}

func (s *Store) acknowledge(ss *session, token uint64, p *peer) {
	ack := wire.Frame{Purpose: wire.Ack, Session: p.session, Seq: p.next - 1, Clock: s.clock.tick(s.clock.local()), Claims: ss.lastClaim}
	s.post(p.via, names.Inbox(token), seal(s.header.Begin(nil), &ack))
}

// accept applies entries or, until the copy is here, keeps them for later: only
// its floor can tell whether they have been overwritten.
func (s *Store) accept(ss *session, entries [][]byte) {
	if ss.synced {
		ss.table.merge(entries, &s.clock)
		return
	}
	for _, record := range entries {
		ss.backlog = append(ss.backlog, record)
		ss.backlogBytes += int64(len(record))
	}
}
