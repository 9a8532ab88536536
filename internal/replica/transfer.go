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
	// transferStall is the silence after which a copy is asked for again.
	transferStall = 1500 * time.Millisecond
	// maxBacklog is how far the writes that wait for the copy may exceed the
	// size of the cache before the replica starts over.
	maxBacklog = 16 << 20
)

// A transfer is a copy of the cache on its way here.
type transfer struct {
	id    int64
	heard int64
	parts map[uint64]bool
	total int // 0 until the last part has come
	floor int64
}

// join gets the session its copy: from a peer that has one or, when all have
// been heard and none has, an empty one.
func (s *Store) join(ss *session, siblings []*roster.Member, now int64) {
	if t := ss.transfer; t != nil && now-t.heard < int64(transferStall) {
		return
	}
	var donor uint64
	for token, p := range s.peers {
		if p.synced && p.holdsLease(now) && (donor == 0 || p.expires > s.peers[donor].expires) {
			donor = token
		}
	}
	if donor != 0 {
		ss.transfer = &transfer{id: s.clock.tick(now), heard: now, parts: map[uint64]bool{}}
		s.post(s.peers[donor].via, names.Inbox(donor), seal(s.header.Begin(nil), &wire.Frame{Purpose: wire.Want, Session: ss.transfer.id}))
		return
	}
	for _, m := range siblings {
		if p := s.peers[m.Token]; (p == nil || p.next == 0 && !p.gone) && time.Since(ss.started) < patience {
			return
		}
	}
	// The writers of the backlog are gone. nsqd may have kept it from before our
	// time, without what overwrote it, and a clock that is behind could not tell.
	floor := ss.id
	for _, record := range ss.backlog {
		var e wire.Entry
		if e.Decode(record) == nil {
			floor = max(floor, e.Stamp.Time)
		}
	}
	s.finishJoin(ss, floor)
}

func (s *Store) finishJoin(ss *session, floor int64) {
	ss.table.raiseFloors(floor)
	ss.table.merge(ss.backlog, &s.clock)
	ss.synced, ss.transfer, ss.backlog, ss.backlogBytes = true, nil, nil, 0
	s.next(ss, 0) // tell the others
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
	t.heard, t.parts[f.Seq] = s.clock.local(), true
	if f.Purpose == wire.LastPart {
		t.total, t.floor = int(f.Seq)+1, f.Floor
	}
	if len(t.parts) == t.total {
		s.finishJoin(ss, t.floor)
	}
}

// donate starts to send a copy. It first waits for a beat of its own, and so
// has every write that was accepted before the receiver subscribed.
func (s *Store) donate(ss *session, to uint64, via *broker.Node, id int64) {
	if !ss.synced {
		return
	}
	barrier := s.next(ss, maxBeatBytes+1) // a beat of its own, which waits for no peer
	s.donations++
	s.running.Go(func() {
		<-barrier.done
		if barrier.complete {
			_ = s.sendCopy(ss, names.Inbox(to), via, id) // the receiver asks again
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.donations--
	})
}

func (s *Store) sendCopy(ss *session, inbox string, via *broker.Node, id int64) error {
	s.mu.Lock()
	clock := s.clock
	s.mu.Unlock()
	room := min(maxBeatBytes, s.config.Cluster.MaxMessage())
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

	for key, e := range ss.table.entries.All() {
		if len(body) > empty && len(body)+int(weight(key, e.value)) > room {
			if err := flush(); err != nil {
				return err
			}
		}
		body = (&wire.Entry{Key: key, Stamp: e.stamp, State: e.state, Expires: clock.toShared(e.expires), Value: e.value}).Append(body)
	}
	frame.Purpose, frame.Floor = wire.LastPart, ss.table.highestFloor()
	return flush()
}
