package roster

import (
	"slices"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

// Epoch returns the latest pause or resume of a content type that any replica of a
// service has announced.
func (v *View) Epoch(service, contentType string) wire.Epoch {
	return v.epochs[[2]string{service, contentType}]
}

// Paused reports whether a service has a content type paused. It is quick while nothing is.
func (v *View) Paused(service, contentType string) bool {
	return v.anyPaused && v.Epoch(service, contentType).Paused()
}

func (v *View) addEpochs(m *Member) {
	for _, sub := range m.Subs {
		if key := [2]string{m.Name, sub.ContentType}; sub.Pause > v.epochs[key] {
			if v.epochs == nil {
				v.epochs = map[[2]string]wire.Epoch{}
			}
			v.epochs[key], v.anyPaused = sub.Pause, v.anyPaused || sub.Pause.Paused()
		}
	}
}

// Leads reports whether an instance is to look after the pausing of a content type for
// its service. That is the oldest replica with a handler, a unicast one if there is any.
func (v *View) Leads(self names.Instance, contentType string) bool {
	var leader *Member
	var shared bool
	for _, c := range v.consumers[contentType] {
		if c.Members[0].Name != self.Name || shared {
			continue
		}
		for _, m := range c.Members {
			if !m.Outdated() && (leader == nil || c.Shared && !shared || byAge(m, leader) < 0) {
				leader, shared = m, c.Shared
			}
		}
	}
	return leader == nil || leader.Token == self.Token
}

func hasEpoch(p *wire.Profile) bool {
	return slices.ContainsFunc(p.Subs, func(sub wire.Sub) bool { return sub.Pause != 0 })
}
