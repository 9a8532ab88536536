package window

import (
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/pool"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A Sequence is the numbered bundles that this instance sends to one destination.
type Sequence struct {
	ID       uint64
	Kind     wire.Kind
	Audience *roster.Audience

	blocked atomic.Bool
	sender  sender // guarded by Window.mu
}

// Blocked reports whether those who would add to the sequence must wait first.
func (s *Sequence) Blocked() bool { return s.blocked.Load() }

// Keep takes a bundle that is about to be published, and reports whether any
// instance is to acknowledge it. The bundles of a sequence must come in the order
// of their numbers. Keep fails if the only receiver is no longer taking messages.
func (w *Window) Keep(s *Sequence, r numbers.Range, body []byte) (kept bool, err error) {
	view := w.Roster.View()
	to := targets(view, s.Audience, make([]target, 0, 8))
	if len(to) == 0 || view.Outdated(s.Audience) {
		return false, nil
	}
	body, now := append(pool.Get(len(body))[:0], body...), time.Now()

	w.mu.Lock()
	defer w.mu.Unlock()
	if s.Kind == wire.Messages {
		if w.closing[s.Audience.Instance] {
			return false, roster.ErrGone
		}
		to = slices.DeleteFunc(to, func(t target) bool { return w.closing[t.token] })
	}
	s.sender.keep(r, body, to, now)
	w.update(s)
	return true, nil
}

// targets appends the instances that get their own copy of what goes to an audience.
func targets(view *roster.View, a *roster.Audience, to []target) []target {
	if a.Instance != 0 {
		return append(to, target{a.Instance, presenceIn(view, a.Instance, a)})
	}
	for _, m := range view.Multicast(a.ContentType) {
		if p := presenceIn(view, m.Token, a); p != left && (a.Service == "" || a.Service == m.Name) {
			to = append(to, target{m.Token, p})
		}
	}
	return to
}

func presenceIn(view *roster.View, token uint64, a *roster.Audience) presence {
	// An instance is known for a moment after its goodbye, which can overtake its last
	// acknowledgements.
	if !view.Knows(token) {
		if view.SaidGoodbye(token) {
			return left
		}
		return absent
	}
	switch m := view.Recall(token); {
	case a.Instance != 0 || m.Multicast(a.ContentType):
		return live
	case m.Dormant(a.ContentType) && !m.Leaving:
		return absent
	}
	return left
}

// Withdraw takes back a bundle for which its senders are about to get an error.
func (w *Window) Withdraw(s *Sequence, r numbers.Range) {
	w.mu.Lock()
	defer w.mu.Unlock()
	s.sender.withdraw(r)
	w.update(s)
}

// update follows a change to a sequence's sender. The caller holds mu.
func (w *Window) update(s *Sequence) {
	for _, body := range s.sender.released {
		pool.Put(body)
	}
	clear(s.sender.released)
	s.sender.released = s.sender.released[:0]
	if len(s.sender.receivers) == 0 {
		delete(w.sequences, s.ID)
		s.sender = sender{} // it keeps no bundle, but may have room for thousands
	} else {
		w.sequences[s.ID] = s
		w.schedule()
	}
	blocked := s.sender.blocker() != 0
	if s.blocked.Swap(blocked) && !blocked || w.awaiting {
		w.changed.Broadcast()
	}
}

// AwaitRoom returns once a sequence is not blocked. Its error names the instance
// that is behind.
func (w *Window) AwaitRoom(l wait.Limit, s *Sequence) error {
	var slow uint64
	err := w.changed.Until(l, func() bool {
		w.mu.Lock()
		defer w.mu.Unlock()
		slow = s.sender.blocker()
		return slow == 0 || w.closed
	})
	if err != nil {
		return fmt.Errorf("%w: %s is too far behind with its messages", err, describe(w.Roster.View(), slow))
	}
	return nil
}

func (w *Window) acknowledged(by uint64, c *wire.Control) {
	now := time.Now()
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, l := range c.Numbers {
		if s := w.sequences[l.Sequence]; s != nil {
			s.sender.acknowledge(by, l.Set, c.Busy, now)
			w.update(s)
		}
	}
}

// resend sends again what should have been acknowledged by now.
func (w *Window) resend() {
	view, connected, now := w.Roster.View(), w.Roster.Err() == nil, time.Now()
	var actions []func()
	w.mu.Lock()
	for _, s := range w.sequences {
		// Close waits for NSQ to return only for the sake of events and requests.
		listening := connected || w.awaiting && s.Kind != wire.Messages
		resends, losses := s.sender.tick(now, func(token uint64) presence { return presenceIn(view, token, s.Audience) }, listening)
		w.update(s)
		for _, r := range resends {
			actions = append(actions, func() { w.sendAgain(s, r) })
		}
		for _, l := range losses {
			if !view.Knows(l.to) { // or else it has chosen to unsubscribe
				actions = append(actions, func() { w.logLoss(view, s, l) })
			}
		}
	}
	w.mu.Unlock()
	for _, act := range actions {
		act()
	}
}

func (w *Window) sendAgain(s *Sequence, r resend) {
	w.Roster.PollSoon() // the receiver may have died
	w.Roster.Post(r.to, r.turn, r.bodies...)
	if len(r.missed) > 0 {
		w.post(r.to, inPieces(wire.Control{Verb: wire.Missed, ContentType: s.Audience.ContentType}, s.ID, r.missed)...)
	}
}

func (w *Window) logLoss(view *roster.View, s *Sequence, l loss) {
	if s.Kind == wire.Messages {
		w.Logger.Warn("colony: gave up on messages that an instance has not acknowledged",
			"content_type", s.Audience.ContentType, "receiver", describe(view, l.to), "count", l.count)
	}
}
