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

	via     *broker.Node // through which it was last heard
	session int64
	synced  bool
	next    uint64              // the Seq that is due; 0 until it has been heard
	early   map[uint64][][]byte // the entries of beats that overtook it
	acked   uint64              // it has our beats up to this one
	acks    []wire.Frame        // that do not count until its claims are here
}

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
	defer s.mu.Unlock()
	ss, now := s.session.Load(), s.clock.local()
	if b.Token == s.config.Token {
		if ss != nil && link != nil {
			s.echo(ss, link, &f)
		}
		return
	}
	s.clock.observe(f.Clock, now)
	p := s.peer(b.Token)
	p.expires, p.via = now+int64(patience), via
	p.gone = p.gone || f.Purpose == wire.Bye
	if ss == nil {
		return
	}

	switch entries := b.Records[:last]; f.Purpose {
	case wire.Beat:
		s.receiveBeat(ss, b.Token, &f, entries)
	case wire.Ack:
		if f.Session == ss.id {
			p.acks = append(p.acks, f)
		}
	case wire.Want:
		s.donate(ss, b.Token, via, f.Session)
	case wire.Part, wire.LastPart:
		s.receivePart(ss, &f, entries, now)
	case wire.Bye:
	}

	// Of two claims to a key, each claimant must know both before it goes on.
	p.acks = slices.DeleteFunc(p.acks, func(ack wire.Frame) bool {
		counts := ack.Claims == 0 || ack.Claims < p.next
		if counts {
			p.acked = max(p.acked, ack.Seq)
		}
		return counts
	})
	if s.settle(ss, now); !ss.synced || ss.flying != nil && len(ss.flying.echoes) > 0 {
		s.bell.Ring()
	}
}

// receiveBeat applies a peer's beats in order, and acknowledges those with writes.
func (s *Store) receiveBeat(ss *session, token uint64, f *wire.Frame, entries [][]byte) {
	p := s.peers[token]
	first := f.Session > p.session
	if first {
		// What came before is in our copy, or will be.
		p.session, p.next, p.early, p.synced = f.Session, f.Seq, nil, false
		if ss.seq > 0 {
			s.next(ss, 0) // let it hear of us at once
		}
	}
	switch {
	case f.Session < p.session:
		s.accept(ss, entries)
		return
	case f.Seq < p.next:
		return // the same beat through another nsqd
	case f.Seq > p.next:
		if p.early == nil {
			p.early = map[uint64][][]byte{}
		}
		p.early[f.Seq] = entries
		return
	}

	p.synced = f.Synced
	ack := first
	for more := true; more; entries, more = p.early[p.next] {
		delete(p.early, p.next)
		s.accept(ss, entries)
		p.next++
		ack = ack || len(entries) > 0
	}
	if ack {
		p.via.Post(names.Inbox(token), seal(s.header.Begin(nil),
			&wire.Frame{Purpose: wire.Ack, Session: p.session, Seq: p.next - 1, Claims: ss.lastClaim}))
	}
}

// accept applies entries or, until the copy is here, keeps them for later: only
// its floor can tell whether they have been overwritten.
func (s *Store) accept(ss *session, entries [][]byte) {
	if ss.synced {
		s.apply(ss, entries)
		return
	}
	for _, record := range entries {
		ss.backlog = append(ss.backlog, record)
		ss.backlogBytes += int64(len(record))
	}
}
