package window

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// The pause between two Closing controls is at least askPerInstance for each instance asked.
	askPerInstance = 10 * time.Millisecond
	// If at most few instances are silent, the roster checks whether they have died.
	few = 8
)

var errSilent = errors.New("it does not answer")

// Collect waits until this instance has every multicast and direct message that
// the others have sent it, or for a lease. They must know that it is leaving.
func (w *Window) Collect(l wait.Limit) {
	unflushed := map[uint64]bool{}
	for m := range w.Roster.View().All() {
		unflushed[m.Token] = !m.Outdated()
	}
	w.mu.Lock()
	w.unflushed = unflushed
	w.mu.Unlock()

	ctx, cancel := l.Within(roster.Lease)
	defer cancel()
	w.askUntil(ctx, func(view *roster.View) []uint64 {
		maps.DeleteFunc(w.unflushed, func(token uint64, waiting bool) bool {
			return !waiting || !view.Knows(token) || view.SaidGoodbye(token)
		})
		return slices.Collect(maps.Keys(w.unflushed))
	})
}

// askUntil sends Closing, again and again, to the instances that pending returns,
// until there are none or ctx ends. It calls pending under mu.
func (w *Window) askUntil(ctx context.Context, pending func(*roster.View) []uint64) {
	var tokens []uint64
	done := func() bool {
		view := w.Roster.View()
		w.mu.Lock()
		defer w.mu.Unlock()
		tokens = pending(view)
		return len(tokens) == 0
	}
	for tries := 0; !done() && ctx.Err() == nil; tries++ {
		w.acknowledge(func(*receipt) bool { return true })
		for _, token := range tokens {
			w.post(token, wire.Control{Verb: wire.Closing})
		}
		if tries > 2 && len(tokens) <= few {
			w.Roster.PollSoon() // one of them may have died
		}
		for asked := time.Now(); len(tokens) > 0 && ctx.Err() == nil; {
			// When many are silent the colony is overloaded, and asking often would add to that.
			least := time.Duration(1+len(tokens)) * askPerInstance
			left := wait.Backoff(least, max(least, 2*tick), tries) - time.Since(asked)
			if left <= 0 {
				break
			}
			pause, cancel := context.WithTimeout(ctx, min(left, tick/2)) // a goodbye does not fire changed
			_ = w.changed.Until(wait.On(pause), done)
			cancel()
		}
	}
}

// answerClosing acknowledges what has come from an instance that is shutting down.
// Once that has acknowledged all its messages, it is told so, and sent no more.
func (w *Window) answerClosing(token uint64) {
	w.acknowledge(func(r *receipt) bool { return r.sender == token })
	w.mu.Lock()
	flushed := true
	for _, s := range w.sequences {
		flushed = flushed && (s.Kind != wire.Messages || s.sender.owes(token) == 0)
	}
	if flushed {
		w.closing[token] = true
		w.schedule()
	}
	w.mu.Unlock()
	if flushed {
		w.post(token, wire.Control{Verb: wire.Flushed})
	}
}

func (w *Window) flushed(token uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.unflushed, token)
	w.changed.Broadcast()
}

// Close waits until the live receivers have acknowledged all that is kept, and then
// stops. It fails if one of them may still lack an event or a request.
func (w *Window) Close(ctx context.Context) (err error) {
	w.mu.Lock()
	w.awaiting = true
	w.mu.Unlock()
	w.askUntil(ctx, func(view *roster.View) (tokens []uint64) {
		for _, s := range w.sequences {
			for token, r := range s.sender.receivers {
				if len(r.owed) > 0 && r.waitedFor() && !view.SaidGoodbye(token) {
					tokens = append(tokens, token)
				}
			}
		}
		slices.Sort(tokens)
		return slices.Compact(tokens)
	})

	view := w.Roster.View()
	var reports []func()
	w.mu.Lock()
	for _, s := range w.sequences {
		for token, r := range s.sender.receivers {
			p, l := presenceIn(view, token, s.Audience), loss{token, r.owed.Len()}
			if l.count == 0 || r.expired || s.Kind != wire.Messages || view.SaidGoodbye(token) || p != live && view.Knows(token) {
				continue
			}
			reports = append(reports, func() { w.logLoss(view, s, l); w.Dropped(s.Audience.ContentType, l.count) })
			if p == live {
				err = fmt.Errorf("%s has not acknowledged its messages: %w", describe(view, token), cmp.Or(ctx.Err(), errSilent))
			}
		}
	}
	if w.closed = true; w.timer != nil {
		w.timer.Stop()
	}
	w.mu.Unlock()
	w.changed.Broadcast()
	w.acknowledge(func(*receipt) bool { return true })
	for _, report := range reports {
		report()
	}
	return err
}
