package replica

import (
	"maps"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wire"
)

const (
	maxBeatBytes   = 256 << 10
	maxQueuedBeats = 32
)

// A beat is one message of this replica to all. Only one is on its way at a
// time; the writes that gather meanwhile make up the next.
type beat struct {
	seq    uint64
	body   []byte
	writes int

	sent     int64                         // local time of the first try
	links    map[*broker.Node]*broker.Link // those that were up then
	echoes   map[*broker.Node]*broker.Link // those on which it has come back
	returned int64

	done     chan struct{}
	complete bool // set before done is closed; false if the session ended
}

// next returns a queued beat with room for size more bytes.
func (s *Store) next(ss *session, size int) *beat {
	room := min(maxBeatBytes, s.maxMessage)
	if n := len(ss.queue); n > 0 && len(ss.queue[n-1].body)+size <= room {
		return ss.queue[n-1]
	}
	ss.seq++
	b := &beat{seq: ss.seq, body: s.header.Begin(nil), done: make(chan struct{})}
	ss.queue = append(ss.queue, b)
	s.wakeup.Send()
	return b
}

// enqueue applies a write here, and adds it to the next beat.
func (s *Store) enqueue(ss *session, e *wire.Entry, f *flight) *beat {
	ss.table.store(e, &s.clock, f)
	b := s.next(ss, int(weight(e.Key, e.Value)))
	b.body = e.Append(b.body)
	b.writes++
	if e.State == wire.Claimed {
		ss.lastClaim = b.seq
	}
	return b
}

// send publishes the next beat if the last is back, or the last again if it is
// long in coming.
func (s *Store) send(ss *session, f *facts, now int64) {
	due := now-ss.lastSent >= int64(beatInterval) || ss.seq == 0
	if ss.flying == nil && (due || len(ss.queue) > 0) {
		if len(ss.queue) == 0 {
			s.next(ss, 0)
		}
		b := ss.queue[0]
		ss.queue[0], ss.queue, ss.flying, due = nil, ss.queue[1:], b, true
		b.body = seal(b.body, &wire.Frame{Session: ss.id, Seq: b.seq, Clock: s.clock.tick(now), Synced: ss.synced})
		b.sent, b.links, b.echoes = now, f.links, map[*broker.Node]*broker.Link{}
	}
	if !due {
		return
	}
	ss.lastSent = now
	for _, n := range f.cluster.Nodes {
		if ss.flying.echoes[n.Node] == nil {
			s.post(n.Node, s.config.Topic, ss.flying.body)
		}
	}
}

// echo notes that a beat of our own has come back on a link.
func (s *Store) echo(ss *session, link *broker.Link, f *wire.Frame) {
	if b := ss.flying; b != nil && f.Session == ss.id && f.Seq == b.seq {
		b.echoes[link.Node] = link
		s.wakeup.Send()
	}
}

// land renews the lease once the flying beat is back through a quorum, and no
// peer's beat is missing.
func (s *Store) land(ss *session, cluster broker.Snapshot, now int64) {
	b := ss.flying
	if b == nil || len(b.echoes) == 0 || !s.hasQuorum(cluster, b.echoes, ss.links) {
		return
	}
	for _, p := range s.peers {
		if len(p.early) > 0 {
			return
		}
	}
	for token, p := range s.peers {
		if p.barrier == b.seq {
			p.barrier = 0
			s.acknowledge(ss, token, p)
		}
	}
	// What a newer link missed came through the others, before this beat.
	maps.Copy(ss.links, b.links)
	ss.flying, ss.proven, ss.lease = nil, true, b.sent+int64(lease)
	b.body, b.returned = nil, now
	if b.writes > 0 {
		ss.unacked = append(ss.unacked, b)
	} else {
		b.complete = true
		close(b.done)
	}
}

// settle completes the beats that no peer can still be ignorant of while it
// holds a lease.
func (s *Store) settle(ss *session, now int64) {
	for len(ss.unacked) > 0 && s.confirmed(ss.unacked[0], now) {
		ss.unacked[0].complete = true
		close(ss.unacked[0].done)
		ss.unacked[0], ss.unacked = nil, ss.unacked[1:]
	}
	for token, p := range s.peers {
		if now > p.expires+int64(patience) && len(p.early) == 0 {
			delete(s.peers, token)
		}
	}
}

func (s *Store) confirmed(b *beat, now int64) bool {
	// A lease from a beat that followed ours proves that its holder has ours.
	if now > b.returned+int64(patience) {
		return true
	}
	for _, p := range s.peers {
		if !p.has(b) && p.holdsLease(now) && (p.next > 0 || !p.departed) {
			return false
		}
	}
	return true
}
