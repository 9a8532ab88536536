package roster

import (
	"cmp"
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/wire"
)

// A Member is one instance at one moment. It never changes.
type Member struct {
	Token    uint64 // random, and new with each start
	Name, ID string
	wire.Profile

	everConsumed map[string]bool
	dormant      map[string]time.Time // its multicast subscriptions that have ended, and when
}

// Sub returns the member's subscription to a content type.
func (m *Member) Sub(contentType string) (wire.Sub, bool) {
	i := slices.IndexFunc(m.Subs, func(s wire.Sub) bool { return s.ContentType == contentType })
	if i < 0 {
		return wire.Sub{}, false
	}
	return m.Subs[i], true
}

// Multicast reports whether the member wants its own copy of a content type.
func (m *Member) Multicast(contentType string) bool {
	sub, ok := m.Sub(contentType)
	return ok && !sub.Shared
}

// Dormant reports whether the member has ended a multicast subscription within
// DormantTTL, and so may be between two calls of Consume.
func (m *Member) Dormant(contentType string) bool {
	return time.Since(m.dormant[contentType]) < DormantTTL
}

// HasConsumed reports whether the member has, or has ever had, a handler for a content type.
func (m *Member) HasConsumed(contentType string) bool { return m.everConsumed[contentType] }

// Outdated reports whether the member reads only version 1 of the wire format.
func (m *Member) Outdated() bool { return m.Format < 2 }

// A Consumer gets one copy of each message of a content type: it is a service
// whose replicas share a channel, or one instance with a channel of its own.
type Consumer struct {
	Members []*Member
	Shared  bool
	Endless bool   // some member reads with Consume
	Workers int    // the least [wire.Sub.Workers] among the members
	Breaks  uint64 // see [View.Breaks]
}

// A View is the roster at one moment. It never changes.
type View struct {
	// Members are those that are not leaving, by name, ID and age.
	Members []*Member
	// Serial is higher in a later view.
	Serial uint64

	known     map[uint64]*Member   // with those that are leaving
	lost      map[uint64]*Member   // who has lately gone without a goodbye
	left      map[uint64]time.Time // who has said goodbye
	newest    map[[2]string]*Member
	consumers map[string][]Consumer
	multicast map[string][]*Member // by content type, with those that are lost
	outdated  []*Member            // those that read only version 1 of the wire format
	breaks    map[string]uint64
	ownBreaks uint64
	epochs    map[[2]string]wire.Epoch // by service and content type; nil if nothing was ever paused
	anyPaused bool
}

func (t *table[N]) view(self uint64) *View {
	v := &View{known: map[uint64]*Member{}, newest: map[[2]string]*Member{}, consumers: map[string][]Consumer{}}
	t.views++
	v.Serial, v.left, v.breaks, v.multicast = t.views, maps.Clone(t.tombstones), maps.Clone(t.breaks), map[string][]*Member{}
	for token, r := range t.members {
		v.known[token] = r.Member
		v.addEpochs(r.Member)
		if !r.Leaving {
			v.Members = append(v.Members, r.Member)
			v.addMulticast(r.Member)
		}
		if r.Outdated() && !r.Gone {
			v.outdated = append(v.outdated, r.Member)
		}
		if token == self {
			v.ownBreaks = r.breaks
		}
	}
	v.lost = make(map[uint64]*Member, len(t.lost))
	for token, r := range t.lost {
		v.lost[token] = r.Member
		v.addMulticast(r.Member)
	}
	slices.SortFunc(v.Members, func(a, b *Member) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID, b.ID), byAge(a, b))
	})
	for _, m := range v.Members {
		v.newest[[2]string{m.Name, m.ID}] = m
		for _, sub := range m.Subs {
			list := v.consumers[sub.ContentType]
			i := slices.IndexFunc(list, func(c Consumer) bool { return sub.Shared && c.Shared && c.Members[0].Name == m.Name })
			if i < 0 {
				i, list = len(list), append(list, Consumer{Shared: sub.Shared, Workers: sub.Workers, Breaks: v.Breaks(m.Name)})
			}
			list[i].Members = append(list[i].Members, m)
			list[i].Workers = min(list[i].Workers, sub.Workers)
			list[i].Endless = list[i].Endless || sub.Endless
			v.consumers[sub.ContentType] = list
		}
	}
	return v
}

func (v *View) addMulticast(m *Member) {
	for contentType := range m.dormant {
		if !m.Outdated() {
			v.multicast[contentType] = append(v.multicast[contentType], m)
		}
	}
	for _, sub := range m.Subs {
		if !sub.Shared && !m.Outdated() {
			v.multicast[sub.ContentType] = append(v.multicast[sub.ContentType], m)
		}
	}
}

func byAge(a, b *Member) int {
	return cmp.Or(cmp.Compare(a.Born, b.Born), cmp.Compare(a.Token, b.Token))
}

// Consumers returns who receives a content type. The caller must not change
// the slice.
func (v *View) Consumers(contentType string) []Consumer { return v.consumers[contentType] }

// Multicast returns the instances that each want their own copy of a content type.
// Among them are those that may return: the lost and the [Member.Dormant].
// The caller must not change the slice.
func (v *View) Multicast(contentType string) []*Member { return v.multicast[contentType] }

// Outdated reports whether some member of an audience is [Member.Outdated].
func (v *View) Outdated(a *Audience) bool {
	return slices.ContainsFunc(v.outdated, func(m *Member) bool {
		if a.Instance != 0 {
			return m.Token == a.Instance
		}
		return m.everConsumed[a.ContentType] && (a.Service == "" || a.Service == m.Name)
	})
}

// Breaks returns a number that changes when this instance, or a replica of a
// service, has lost a connection to an nsqd.
func (v *View) Breaks(service string) uint64 { return v.ownBreaks + v.breaks[service] }

// All yields the members, and those that are leaving.
func (v *View) All() iter.Seq[*Member] { return maps.Values(v.known) }

// Recall returns the instance with a token, even if it is leaving or lost, or nil.
func (v *View) Recall(token uint64) *Member { return cmp.Or(v.known[token], v.lost[token]) }

// Subscribed reports whether some instance of a service has a handler for a content
// type, even if it is leaving. A token that is not 0 narrows that to one instance.
func (v *View) Subscribed(service string, token uint64, contentType string) bool {
	for _, m := range v.known {
		if m.Name == service && (token == 0 || m.Token == token) {
			if _, ok := m.Sub(contentType); ok {
				return true
			}
		}
	}
	return false
}

// Instance returns the newest member with a name and ID, or nil.
func (v *View) Instance(name, id string) *Member { return v.newest[[2]string{name, id}] }

// Knows reports whether an instance is in the roster, even if it is leaving.
func (v *View) Knows(token uint64) bool { return v.known[token] != nil }

// SaidGoodbye reports whether an instance has lately finished shutting down.
func (v *View) SaidGoodbye(token uint64) bool {
	_, left := v.left[token]
	return left
}

// MayAnswer reports whether some replica of a service may yet answer a request
// of the content type.
func (v *View) MayAnswer(service, contentType string) bool {
	for _, m := range v.known {
		if m.Name == service && m.everConsumed[contentType] {
			return true
		}
	}
	return false
}

// Replicas returns how many members share a service's channel for a content type.
func (v *View) Replicas(service, contentType string) int {
	for _, c := range v.consumers[contentType] {
		if c.Shared && c.Members[0].Name == service {
			return len(c.Members)
		}
	}
	return 0
}

// Siblings returns the other instances of a service, even those that are
// leaving, as long as they have not said goodbye.
func (v *View) Siblings(service string, self uint64) (siblings []*Member) {
	for token, m := range v.known {
		if m.Name == service && token != self && !m.Gone {
			siblings = append(siblings, m)
		}
	}
	return siblings
}

// IsOldest reports whether no member is older than the given one.
func (v *View) IsOldest(token uint64) bool {
	return len(v.Members) > 0 && slices.MinFunc(v.Members, byAge).Token == token
}
