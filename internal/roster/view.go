package roster

import (
	"cmp"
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
}

// Sub returns the member's subscription to a content type.
func (m *Member) Sub(contentType string) (wire.Sub, bool) {
	i := slices.IndexFunc(m.Subs, func(s wire.Sub) bool { return s.ContentType == contentType })
	if i < 0 {
		return wire.Sub{}, false
	}
	return m.Subs[i], true
}

// A Consumer gets one copy of each message of a content type: it is a service
// whose replicas share a channel, or one instance with a channel of its own.
type Consumer struct {
	Members []*Member
	Shared  bool
	Endless bool // some member reads with Consume
}

// A View is the roster at one moment. It never changes.
type View struct {
	// Members are those that are not leaving, by name, ID and age.
	Members []*Member

	known     map[uint64]*Member   // with those that are leaving
	left      map[uint64]time.Time // who has said goodbye
	newest    map[[2]string]*Member
	consumers map[string][]Consumer
}

func (t *table[N]) view() *View {
	v := &View{known: map[uint64]*Member{}, newest: map[[2]string]*Member{}, consumers: map[string][]Consumer{}}
	v.left = maps.Clone(t.tombstones)
	for token, r := range t.members {
		v.known[token] = r.Member
		if !r.Leaving {
			v.Members = append(v.Members, r.Member)
		}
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
				i, list = len(list), append(list, Consumer{Shared: sub.Shared})
			}
			list[i].Members = append(list[i].Members, m)
			list[i].Endless = list[i].Endless || sub.Endless
			v.consumers[sub.ContentType] = list
		}
	}
	return v
}

func byAge(a, b *Member) int {
	return cmp.Or(cmp.Compare(a.Born, b.Born), cmp.Compare(a.Token, b.Token))
}

// Consumers returns who receives a content type. The caller must not change
// the slice.
func (v *View) Consumers(contentType string) []Consumer { return v.consumers[contentType] }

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
