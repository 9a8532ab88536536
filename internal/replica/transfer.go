package replica

import (
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// transferTimeout is how long a replica waits for the next part of a copy
	// before it asks for a new copy.
	transferTimeout = 1500 * time.Millisecond
	// maxBufferExcess is how far the writes buffered during a transfer may exceed
	// the size of the cache before the replica ends its session and starts again.
	maxBufferExcess = 16 << 20
)

// A transfer tracks a copy of the cache that this replica is receiving.
type transfer struct {
	id         int64
	lastPartAt int64
	parts      map[uint64]bool
	total      int // 0 until the last part has come
	floor      int64
}

// syncCopy asks the most recently heard peer that has a copy to send it. If no
// peer has one, the session starts with an empty copy, once every sibling has
// been heard or peerTimeout has passed. The caller holds mu.
func (s *Store) syncCopy(ss *session, siblings []*roster.Member, now int64) {
	if t := ss.transfer; t != nil && now-t.lastPartAt < int64(transferTimeout) {
		return
	}
	var provider uint64
	for token, p := range s.peers {
		if p.synced && p.holdsLease(now) && (provider == 0 || p.expires > s.peers[provider].expires) {
			provider = token
		}
	}
	if provider != 0 {
		ss.transfer = &transfer{id: s.clock.tick(now), lastPartAt: now, parts: map[uint64]bool{}}
		s.post(s.peers[provider].via, names.Inbox(provider), seal(s.header.Begin(nil), &wire.Frame{Purpose: wire.Want, Session: ss.transfer.id}))
		return
	}
	for _, m := range siblings {
		if p := s.peers[m.Token]; (p == nil || p.next == 0 && !p.saidBye) && time.Since(ss.started) < peerTimeout {
			return
		}
	}
	// No replica has a copy, so the buffered writes cannot be trusted: nsqd may
	// have kept them from before this session, without the writes that replaced
	// them. The floor is raised above them all, since this replica's clock may be
	// behind their stamps.
	floor := ss.id
	for _, record := range ss.buffered {
		var e wire.Entry
		if e.Decode(record) == nil {
			floor = max(floor, e.Stamp.Time)
		}
	}
	s.finishSync(ss, floor)
}

// finishSync applies the buffered writes to the copy, and marks it complete. The
// caller holds mu.
func (s *Store) finishSync(ss *session, floor int64) {
	ss.table.raiseFloors(floor)
	ss.table.merge(ss.buffered, &s.clock)
	ss.synced, ss.transfer, ss.buffered, ss.bufferedBytes = true, nil, nil, 0
	s.queuedHeartbeat(ss, 0) // tells the peers that this replica has a copy
	s.wakeup.Send()
}

// A partTarget says where one part of a copy belongs.
type partTarget struct {
	session  *session
	transfer *transfer
	clock    clock // a copy of the Store's, for use without the lock
}

// storePart stores one part of a copy, and completes the transfer if no other is
// missing. It takes mu only after it has stored the entries, because a large copy
// would otherwise delay the heartbeats until the lease ran out.
func (s *Store) storePart(to *partTarget, f *wire.Frame, entries [][]byte) {
	ss, t := to.session, to.transfer
	ss.table.merge(entries, &to.clock)

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.session.Load() != ss || ss.transfer != t {
		return
	}
	t.lastPartAt, t.parts[f.Seq] = s.clock.local(), true
	if f.Purpose == wire.LastPart {
		t.total, t.floor = int(f.Seq)+1, f.Floor
	}
	if len(t.parts) == t.total {
		s.finishSync(ss, t.floor)
	}
}

// startCopy sends a copy to a peer in the background. It first waits for a new
// heartbeat to come back, so that the copy has every write that was accepted
// before the peer subscribed. The caller holds mu.
func (s *Store) startCopy(ss *session, to uint64, via *broker.Node, id int64) {
	if !ss.synced {
		return
	}
	// The size forces a new heartbeat, rather than one whose writes await the
	// peer.
	barrier := s.queuedHeartbeat(ss, maxHeartbeatBytes+1)
	s.outgoingCopies++
	s.running.Go(func() {
		<-barrier.done
		if barrier.complete {
			_ = s.sendCopy(ss, names.Inbox(to), via, id) // after a failure, the peer asks again
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.outgoingCopies--
	})
}

// sendCopy publishes the session's table to a peer's inbox, in numbered parts.
func (s *Store) sendCopy(ss *session, inbox string, via *broker.Node, id int64) error {
	s.mu.Lock()
	clock := s.clock
	s.mu.Unlock()
	room := min(maxHeartbeatBytes, s.config.Cluster.MaxMessage())
	body, frame := s.header.Begin(nil), wire.Frame{Purpose: wire.Part, Session: id}
	empty := len(body)
	flush := func() error {
		frame.Clock = clock.toShared(clock.local())
		body = seal(body, &frame)
		if _, err := via.Publish(wait.On(s.ctx), inbox, broker.Message{Body: body}); err != nil {
			return err
		}
		body = s.header.Begin(body)
		frame.Seq++
		return nil
	}

	for e := range ss.table.writes(&clock) {
		if len(body) > empty && len(body)+int(weight(e.Key, e.Value)) > room {
			if err := flush(); err != nil {
				return err
			}
		}
		body = e.Append(body)
	}
	frame.Purpose, frame.Floor = wire.LastPart, ss.table.highestFloor()
	return flush()
}
