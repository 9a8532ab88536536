package replica

import (
	"slices"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

// A peer is what this replica knows of another.
type peer struct {
	expires int64 // the local time by which any lease that it holds has ended
	saidBye bool  // it has given up its lease for good

	// The other fields are reset when this replica begins a session.

	via        *broker.Node    // the node through which it was last heard
	session    int64           // the ID of its latest session
	synced     bool            // it has a copy to give
	departed   bool            // it has said goodbye to the roster; looked up only while next is 0
	first      uint64          // the Seq of the first heartbeat heard from that session
	next       uint64          // the Seq expected next; 0 until a heartbeat has been heard
	outOfOrder map[uint64]bool // the heartbeats that arrived ahead of next
	barrier    uint64          // if not 0, the Seq of our heartbeat that must come back before we acknowledge
	acked      wire.Frame      // its latest acknowledgement that counts
	acks       []wire.Frame    // acknowledgements that wait for its claims to arrive
}

// has reports whether the peer has acknowledged b in its current session. An
// acknowledgement from an earlier session does not count, because the peer
// dropped its copy when that session ended.
func (p *peer) has(b *heartbeat) bool { return p.acked.Seq >= b.seq && p.acked.Clock >= p.session }

func (p *peer) holdsLease(now int64) bool { return !p.saidBye && now < p.expires }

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
			s.recordEcho(ss, link, f)
		}
		return nil
	}
	s.clock.observe(f.Clock, now)
	p := s.peer(b.Token)
	p.expires, p.via = now+int64(peerTimeout), via
	p.saidBye = p.saidBye || f.Purpose == wire.Bye
	if ss == nil {
		return nil
	}

	switch entries := b.Records[:len(b.Records)-1]; f.Purpose {
	case wire.Heartbeat:
		s.receiveHeartbeat(ss, b.Token, f, entries)
	case wire.Ack:
		if f.Session == ss.id {
			p.acks = append(p.acks, *f)
		}
	case wire.Want:
		s.startCopy(ss, b.Token, via, f.Session)
	case wire.Part, wire.LastPart:
		if t := ss.transfer; t != nil && t.id == f.Session {
			return &partTarget{session: ss, transfer: t, clock: s.clock}
		}
		return nil
	case wire.Bye:
	}

	// An acknowledgement counts only once every claim that its sender had made has
	// arrived here. When two replicas claim one key, each then knows of both
	// claims before it decides whether to load.
	p.acks = slices.DeleteFunc(p.acks, func(ack wire.Frame) bool {
		counts := ack.Claims == 0 || ack.Claims < p.next
		if counts && ack.Clock > p.acked.Clock {
			p.acked = ack
		}
		return counts
	})
	s.completeWrites(ss, now)
	if !ss.synced || ss.inFlight != nil && len(ss.inFlight.echoes) > 0 {
		s.wakeup.Send()
	}
	return nil
}

// receiveHeartbeat applies the writes in a peer's heartbeat, and acknowledges
// them unless an earlier heartbeat of that peer may be missing.
func (s *Store) receiveHeartbeat(ss *session, token uint64, f *wire.Frame, entries [][]byte) {
	p := s.peers[token]
	if f.Session > p.session {
		p.session, p.first, p.next, p.outOfOrder = f.Session, f.Seq, f.Seq, map[uint64]bool{}
		// This is the first heartbeat heard from the peer's session. Any earlier
		// ones are either in this replica's copy, or still on their way through a
		// slower nsqd and so ahead of this replica's next heartbeat.
		// Acknowledgements wait until that has come back. Sending it now also tells
		// the peer about this replica.
		p.barrier = s.queuedHeartbeat(ss, 0).seq
	}
	switch {
	case f.Session < p.session || f.Seq < p.first:
		s.accept(ss, entries)
		return
	case f.Seq < p.next || p.outOfOrder[f.Seq]:
		return // a duplicate, through another nsqd
	}
	s.accept(ss, entries)
	if f.Seq > p.next {
		p.outOfOrder[f.Seq] = true
		return
	}

	p.synced = f.Synced
	for p.next++; p.outOfOrder[p.next]; p.next++ {
		delete(p.outOfOrder, p.next)
	}
	if p.barrier == 0 && (len(entries) > 0 || p.next > f.Seq+1) {
		s.acknowledge(ss, token, p)
	}
}

// acknowledge tells a peer that its heartbeats before p.next have arrived.
func (s *Store) acknowledge(ss *session, token uint64, p *peer) {
	ack := wire.Frame{Purpose: wire.Ack, Session: p.session, Seq: p.next - 1, Clock: s.clock.tick(s.clock.local()), Claims: ss.lastClaim}
	s.post(p.via, names.Inbox(token), seal(s.header.Begin(nil), &ack))
}

// accept applies a peer's entries. Until the copy has arrived it buffers them
// instead, because only the copy's floor can tell whether they were overwritten.
func (s *Store) accept(ss *session, entries [][]byte) {
	if ss.synced {
		ss.table.merge(entries, &s.clock)
		return
	}
	for _, record := range entries {
		ss.buffered = append(ss.buffered, record)
		ss.bufferedBytes += int64(len(record))
	}
}
