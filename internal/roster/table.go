package roster

import (
	"maps"
	"time"

	"github.com/colonymq/colony/internal/wire"
)

const (
	// absenceTimeout is how long a member may be on no nsqd before it counts as
	// lost. It is longer than the longest pause between attempts to reconnect.
	absenceTimeout = 1500 * time.Millisecond
	// removalDelay is how long a member stays in the table after its goodbye. The
	// goodbye can overtake its last responses, which use another connection.
	removalDelay = 500 * time.Millisecond
	// tombstoneTTL is how long the table ignores an instance's profile after its
	// goodbye, so that a late note cannot add the instance again.
	tombstoneTTL = time.Minute
	// LostTTL is how long the table remembers a member that went without a goodbye,
	// so that it can be told what it has missed if it returns.
	LostTTL = 10 * time.Minute
	// DormantTTL is how long a multicast subscription that has ended may be resumed.
	DormantTTL = 30 * time.Second
)

// A table is what one instance knows about every member, itself included. It
// does no I/O, and takes the time as an argument. N identifies an nsqd.
type table[N comparable] struct {
	members    map[uint64]*record[N]
	tombstones map[uint64]time.Time  // who said goodbye, and when
	lost       map[uint64]*record[N] // who went without one
	// breaks counts, per service, the lost connections that its replicas have reported.
	breaks map[string]uint64
	views  uint64 // how many have been made
	// services holds, per content type, every service ever seen to share a channel.
	services map[string]map[string]bool
}

// A record is a member's latest profile and what is known of its connections.
type record[N comparable] struct {
	*Member
	on          map[N]presence
	changed     time.Time // when Version last rose
	absent      time.Time // since when it has been on no nsqd
	answeredSeq uint64    // the Seq of its last note that we answered
	breaks      uint64    // the highest Breaks in its notes
	skewLogged  bool      // whether we have warned about its clock
}

// A presence is the last note that came from a member through one nsqd.
type presence struct {
	seq, version uint64
	ready        bool
	at           time.Time
}

func newTable[N comparable]() *table[N] {
	return &table[N]{
		members: map[uint64]*record[N]{}, tombstones: map[uint64]time.Time{}, lost: map[uint64]*record[N]{},
		breaks: map[string]uint64{}, services: map[string]map[string]bool{},
	}
}

// updateProfile stores a profile and reports true, unless the table has that
// Version or a later one, or the instance has said goodbye.
func (t *table[N]) updateProfile(h *wire.Header, p wire.Profile, now time.Time) bool {
	r := t.members[h.Token]
	if _, left := t.tombstones[h.Token]; left || r != nil && r.Version >= p.Version {
		return false
	}
	m := &Member{Token: h.Token, Name: h.Name, ID: h.ID, Profile: p, everConsumed: map[string]bool{}, dormant: map[string]time.Time{}}
	if r == nil {
		r = &record[N]{on: map[N]presence{}}
		t.members[h.Token] = r
		delete(t.lost, h.Token)
	} else {
		for contentType := range r.everConsumed {
			m.everConsumed[contentType] = true
			since := r.dormant[contentType]
			if r.Multicast(contentType) {
				since = now
			}
			if _, subscribed := m.Sub(contentType); !subscribed && now.Sub(since) < DormantTTL {
				m.dormant[contentType] = since
			}
		}
	}
	for _, sub := range p.Subs {
		m.everConsumed[sub.ContentType] = true
		if sub.Shared {
			if t.services[sub.ContentType] == nil {
				t.services[sub.ContentType] = map[string]bool{}
			}
			t.services[sub.ContentType][h.Name] = true
		}
	}
	r.Member, r.changed = m, now
	if p.Gone {
		t.tombstones[h.Token] = now
	}
	return true
}

// saidGoodbye reports whether an instance said goodbye within about tombstoneTTL.
func (t *table[N]) saidGoodbye(token uint64) bool {
	_, ok := t.tombstones[token]
	return ok
}

// updatePresence records that a member's note came through an nsqd, unless a note
// with a higher Seq has come through it before.
func (t *table[N]) updatePresence(token uint64, node N, n *wire.Note, now time.Time) {
	if r := t.members[token]; r != nil && n.Seq >= r.on[node].seq {
		r.on[node] = presence{n.Seq, n.Version, n.Ready, now}
		r.absent = time.Time{}
	}
}

// updateBreaks stores how many connections a member has lost, and reports whether
// that is news.
func (t *table[N]) updateBreaks(token, breaks uint64) bool {
	r := t.members[token]
	if r == nil || breaks <= r.breaks {
		return false
	}
	r.breaks = breaks
	t.breaks[r.Name]++
	return true
}

// readyOn reports whether every subscription in the member's latest profile is
// live on the nsqd.
func (r *record[N]) readyOn(node N) bool {
	p := r.on[node]
	return p.ready && p.version == r.Version
}

// applyChannelList takes the tokens that were connected to an nsqd at some time
// after requested. A member that is not among them is no longer on that nsqd,
// unless a note from it has arrived there since. The results are the tokens that
// are not known to be ready there, and whether a member left without warning.
func (t *table[N]) applyChannelList(node N, tokens map[uint64]bool, requested time.Time) (unconfirmed []uint64, vanished bool) {
	for token, r := range t.members {
		if p, ok := r.on[node]; ok && !tokens[token] && p.at.Before(requested) {
			delete(r.on, node)
			vanished = vanished || !r.Leaving // a leaving member's goodbye may be on its way
		}
	}
	for token := range tokens {
		_, left := t.tombstones[token]
		r := t.members[token]
		if r != nil {
			r.absent = time.Time{}
		}
		if !left && (r == nil || !r.readyOn(node)) {
			unconfirmed = append(unconfirmed, token)
		}
	}
	return unconfirmed, vanished
}

// dropNode discards what was learned through an nsqd from which this instance has
// detached. It restarts every member's absenceTimeout, because the members may
// have been connected while this instance could not observe them.
func (t *table[N]) dropNode(node N) {
	for _, r := range t.members {
		delete(r.on, node)
		r.absent = time.Time{}
	}
}

// expire removes and returns the members whose removalDelay or absenceTimeout has
// passed. It considers absent members only if polled is true, that is, if a channel
// list has just been read. It also returns when the next of those is due, or zero.
func (t *table[N]) expire(self uint64, polled bool, now time.Time) (removed []*Member, next time.Time) {
	for token, r := range t.members {
		var due time.Time
		switch {
		case token == self:
			continue
		case r.Gone:
			due = r.changed.Add(removalDelay)
		case len(r.on) > 0 || !polled:
			continue
		default:
			if r.absent.IsZero() {
				r.absent = now
			}
			due = r.absent.Add(absenceTimeout)
		}
		if !now.Before(due) {
			delete(t.members, token)
			removed = append(removed, r.Member)
			if !r.Leaving {
				t.lost[token] = r
			}
		} else if !r.Gone && (next.IsZero() || due.Before(next)) {
			next = due
		}
	}
	maps.DeleteFunc(t.lost, func(_ uint64, r *record[N]) bool { return now.Sub(r.absent) > LostTTL })
	for token, at := range t.tombstones {
		if now.Sub(at) > tombstoneTTL {
			delete(t.tombstones, token)
		}
	}
	return removed, next
}
