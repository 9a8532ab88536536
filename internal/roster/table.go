package roster

import (
	"time"

	"github.com/colonymq/colony/internal/wire"
)

const (
	// absenceTimeout is how long a member may be on no nsqd before it counts as lost. It
	// is longer than the longest pause between attempts to reconnect.
	absenceTimeout = 1500 * time.Millisecond
	// removalDelay is how long a member is kept after its goodbye, which travels on
	// another connection than its last responses and may overtake them.
	removalDelay = 500 * time.Millisecond
	// tombstoneTTL is how long a goodbye guards against late notes.
	tombstoneTTL = time.Minute
)

// A table is what one instance knows of all, itself included. It does no I/O,
// and takes the time as an argument. N identifies an nsqd.
type table[N comparable] struct {
	members    map[uint64]*record[N]
	tombstones map[uint64]time.Time // who said goodbye, and when
	// services holds, per content type, every service ever seen to share a channel.
	services map[string]map[string]bool
}

type record[N comparable] struct {
	*Member
	on          map[N]presence
	changed     time.Time // when Version last rose
	absent      time.Time // since when it has been on no nsqd
	answeredSeq uint64    // the Seq of its last note that we answered
	skewLogged  bool      // its clock has been reported
}

// A presence is the last note that came from a member through one nsqd.
type presence struct {
	seq, version uint64
	ready        bool
	at           time.Time
}

func newTable[N comparable]() *table[N] {
	return &table[N]{members: map[uint64]*record[N]{}, tombstones: map[uint64]time.Time{}, services: map[string]map[string]bool{}}
}

// updateProfile takes in a profile, and reports whether it was news.
func (t *table[N]) updateProfile(h *wire.Header, p wire.Profile, now time.Time) bool {
	r := t.members[h.Token]
	if _, left := t.tombstones[h.Token]; left || r != nil && r.Version >= p.Version {
		return false
	}
	m := &Member{Token: h.Token, Name: h.Name, ID: h.ID, Profile: p, everConsumed: map[string]bool{}}
	if r == nil {
		r = &record[N]{on: map[N]presence{}}
		t.members[h.Token] = r
	} else {
		for contentType := range r.everConsumed {
			m.everConsumed[contentType] = true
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

// updatePresence notes that a member spoke through an nsqd.
func (t *table[N]) updatePresence(token uint64, node N, n *wire.Note, now time.Time) {
	if r := t.members[token]; r != nil && n.Seq >= r.on[node].seq {
		r.on[node] = presence{n.Seq, n.Version, n.Ready, now}
		r.absent = time.Time{}
	}
}

// readyOn reports whether all that the member subscribes to is live on the nsqd.
func (r *record[N]) readyOn(node N) bool {
	p := r.on[node]
	return p.ready && p.version == r.Version
}

// applyChannelList takes in who was connected to an nsqd at some time after asked. It
// returns those whose state there is in doubt, and whether anyone has vanished.
func (t *table[N]) applyChannelList(node N, tokens map[uint64]bool, asked time.Time) (unconfirmed []uint64, vanished bool) {
	for token, r := range t.members {
		if p, ok := r.on[node]; ok && !tokens[token] && p.at.Before(asked) {
			delete(r.on, node)
			vanished = vanished || !r.Gone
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

// dropNode drops what was learned through an nsqd. Nobody is blamed for the time
// in which we could not see.
func (t *table[N]) dropNode(node N) {
	for _, r := range t.members {
		delete(r.on, node)
		r.absent = time.Time{}
	}
}

// expire removes the members whose time is up, and returns them and the time
// at which the next one's will be. Absence counts only if looked is true.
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
		} else if next.IsZero() || due.Before(next) {
			next = due
		}
	}
	for token, at := range t.tombstones {
		if now.Sub(at) > tombstoneTTL {
			delete(t.tombstones, token)
		}
	}
	return removed, next
}
