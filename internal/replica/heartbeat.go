package replica

import (
	"maps"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wire"
)

const (
	maxHeartbeatBytes   = 256 << 10
	maxQueuedHeartbeats = 32
)

// A heartbeat is one message from this replica to all replicas, itself included.
// Only one is in flight at a time, and the writes made meanwhile go into the
// next.
type heartbeat struct {
	seq    uint64
	body   []byte
	writes int

	sent     int64                         // when it was first sent, in local time
	links    map[*broker.Node]*broker.Link // the links that were up at that time
	echoes   map[*broker.Node]*broker.Link // the links on which it has come back
	returned int64                         // when it had come back through a quorum, in local time

	done     chan struct{}
	complete bool // set before done is closed; false if the session ended
}

// queuedHeartbeat returns the last queued heartbeat if it has room for size more
// bytes, and otherwise queues a new one. The caller holds mu, as for every
// method in this file.
func (s *Store) queuedHeartbeat(ss *session, size int) *heartbeat {
	room := min(maxHeartbeatBytes, s.maxMessage)
	if n := len(ss.queue); n > 0 && len(ss.queue[n-1].body)+size <= room {
		return ss.queue[n-1]
	}
	ss.seq++
	b := &heartbeat{seq: ss.seq, body: s.header.Begin(nil), done: make(chan struct{})}
	ss.queue = append(ss.queue, b)
	s.wakeup.Send()
	return b
}

// enqueue applies a write to this replica's copy, and adds it to a queued
// heartbeat. If the write is a claim, l is its load.
func (s *Store) enqueue(ss *session, e *wire.Entry, l *load) *heartbeat {
	ss.table.store(e, &s.clock, l)
	b := s.queuedHeartbeat(ss, int(weight(e.Key, e.Value)))
	b.body = e.Append(b.body)
	b.writes++
	if e.State == wire.Claimed {
		ss.lastClaim = b.seq
	}
	return b
}

// sendHeartbeat sends the next heartbeat if none is in flight, and either one is
// queued or heartbeatInterval has passed. If one has been in flight for that
// interval, it is sent again to the nodes that have not echoed it.
func (s *Store) sendHeartbeat(ss *session, f *facts, now int64) {
	due := now-ss.lastSent >= int64(heartbeatInterval) || ss.seq == 0
	if ss.inFlight == nil && (due || len(ss.queue) > 0) {
		if len(ss.queue) == 0 {
			s.queuedHeartbeat(ss, 0)
		}
		b := ss.queue[0]
		ss.queue[0], ss.queue, ss.inFlight, due = nil, ss.queue[1:], b, true
		b.body = seal(b.body, &wire.Frame{Session: ss.id, Seq: b.seq, Clock: s.clock.tick(now), Synced: ss.synced})
		b.sent, b.links, b.echoes = now, f.links, map[*broker.Node]*broker.Link{}
	}
	if !due {
		return
	}
	ss.lastSent = now
	for _, n := range f.cluster.Nodes {
		if ss.inFlight.echoes[n.Node] == nil {
			s.post(n.Node, s.config.Topic, ss.inFlight.body)
		}
	}
}

// recordEcho notes that this replica's own heartbeat has come back on a link.
func (s *Store) recordEcho(ss *session, link *broker.Link, f *wire.Frame) {
	if b := ss.inFlight; b != nil && f.Session == ss.id && f.Seq == b.seq {
		b.echoes[link.Node] = link
		s.wakeup.Send()
	}
}

// renewLease extends the lease if the heartbeat in flight has come back through
// a quorum, and there is no gap in the heartbeats of any peer.
func (s *Store) renewLease(ss *session, cluster broker.Snapshot, now int64) {
	b := ss.inFlight
	if b == nil || len(b.echoes) == 0 || !s.hasQuorum(cluster, b.echoes, ss.unbroken) {
		return
	}
	for _, p := range s.peers {
		if len(p.outOfOrder) > 0 {
			return
		}
	}
	for token, p := range s.peers {
		if p.barrier == b.seq {
			p.barrier = 0
			s.acknowledge(ss, token, p)
		}
	}
	// The links that were up when the heartbeat left now count as unbroken.
	// Whatever a new one missed has arrived through the quorum, ahead of the
	// heartbeat.
	maps.Copy(ss.unbroken, b.links)
	ss.inFlight, ss.leased, ss.leaseEnd = nil, true, b.sent+int64(leaseDuration)
	b.body, b.returned = nil, now
	if b.writes > 0 {
		ss.unacked = append(ss.unacked, b)
	} else {
		b.complete = true
		close(b.done)
	}
}

// completeWrites releases the writers of the heartbeats that are confirmed, and
// forgets the peers that have long been silent.
func (s *Store) completeWrites(ss *session, now int64) {
	for len(ss.unacked) > 0 && s.confirmed(ss.unacked[0], now) {
		ss.unacked[0].complete = true
		close(ss.unacked[0].done)
		ss.unacked[0], ss.unacked = nil, ss.unacked[1:]
	}
	for token, p := range s.peers {
		if now > p.expires+int64(peerTimeout) && len(p.outOfOrder) == 0 {
			delete(s.peers, token)
		}
	}
}

// confirmed reports whether every peer that may hold a lease has the writes of
// b.
func (s *Store) confirmed(b *heartbeat, now int64) bool {
	// By now any lease comes from a heartbeat that was sent after b came back, and
	// a peer that got that heartbeat back has received b before it.
	if now > b.returned+int64(peerTimeout) {
		return true
	}
	for _, p := range s.peers {
		if !p.has(b) && p.holdsLease(now) && (p.next > 0 || !p.departed) {
			return false
		}
	}
	return true
}
