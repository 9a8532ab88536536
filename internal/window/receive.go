package window

import (
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

// Admit reports whether a bundle is new, in which case the caller must hold it from
// now on. Either way its sender will get an acknowledgement. The credit is nil for
// bundles that are dealt with at once. A bundle without numbers is always new.
func (w *Window) Admit(h *wire.Header, size int, credit *Credit) (fresh bool) {
	if h.Numbers.Sequence == 0 {
		return true
	}
	w.mu.Lock()
	fresh = !w.closed && w.recipient.hold(h.Numbers) > 0
	urgent := w.recipient.arrived(h.Token, h.Numbers, size, credit)
	w.schedule()
	w.mu.Unlock()
	if urgent {
		w.acknowledge(func(r *receipt) bool { return r.sender == h.Token })
	}
	return fresh
}

// Refuse tells the sender of a numbered bundle that there is no room. The sender
// keeps the bundle, and sends it again.
func (w *Window) Refuse(h *wire.Header, credit *Credit) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.recipient.arrived(h.Token, h.Numbers, 0, credit)
	w.schedule()
}

// Release gives back n bytes of a credit. If that makes room, it tells the senders.
func (w *Window) Release(credit *Credit, n int) {
	if used := int(credit.used.Add(int64(-n))); used < MaxHeld && used+n >= MaxHeld {
		w.acknowledge(func(r *receipt) bool { return r.credit == credit })
	}
}

// acknowledge sends the receipts that match.
func (w *Window) acknowledge(match func(*receipt) bool) {
	w.mu.Lock()
	controls := w.recipient.acknowledgements(match)
	w.mu.Unlock()
	for sender, list := range controls {
		w.post(sender, list...)
	}
}

// missed takes the news that a sender no longer has some of what it sent.
func (w *Window) missed(from *wire.Header, c *wire.Control) {
	count := 0
	w.mu.Lock()
	for _, l := range c.Numbers {
		count += w.recipient.hold(l)
		w.recipient.arrived(from.Token, l, 0, nil)
	}
	w.schedule()
	w.mu.Unlock()
	if count > 0 && c.ContentType != "" {
		w.Logger.Error("colony: this instance missed messages while it was out of reach",
			"content_type", c.ContentType, "sender", names.Describe(from.Name, from.ID), "count", count)
		w.Dropped(c.ContentType, count)
	}
}
