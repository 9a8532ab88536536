package roster

import (
	"context"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// Each instance reads the channel lists once per pollPerMember and member,
	// so that the colony as a whole asks each nsqd at a steady rate. Whoever
	// sees a member vanish has the others look too.
	pollPerMember    = 200 * time.Millisecond
	minPoll, maxPoll = 500 * time.Millisecond, 20 * time.Second
)

// Hurry has the channel lists read at the fastest rate. It is for an instance
// that is waiting for somebody who may have died.
func (r *Roster) Hurry() {
	if time.Since(*r.lastPoll.Load()) >= minPoll {
		r.pollNow.Send()
	}
}

// pollLoop finds the members that went without a goodbye.
func (r *Roster) pollLoop() {
	for pause := minPoll; ; {
		due := time.Now().Add(pause)
		if !wait.Sleep(r.ctx, pause, r.pollNow) {
			return
		}
		r.lastPoll.Store(new(time.Now()))
		next := r.expire(r.poll(!time.Now().Before(due)))

		r.mu.Lock()
		pause = wait.Jitter(min(max(minPoll, time.Duration(len(r.table.members))*pollPerMember), maxPoll) * 4 / 5)
		r.mu.Unlock()
		if !next.IsZero() {
			pause = min(pause, time.Until(next))
		}
	}
}

// poll reads the channel list of every path, and reports whether it got any.
func (r *Roster) poll(raiseAlarm bool) (polled bool) {
	ctx, cancel := context.WithTimeout(r.ctx, time.Second)
	defer cancel()
	var polls sync.WaitGroup
	r.mu.Lock()
	for n := range r.attachments {
		polls.Go(func() {
			asked := time.Now()
			tokens, err := n.Owners(ctx, r.topic)
			if err != nil || !tokens[r.config.Token] {
				return
			}
			delete(tokens, r.config.Token)
			r.mu.Lock()
			defer r.mu.Unlock()
			polled = true
			unconfirmed, vanished := r.table.applyChannelList(n, tokens, asked)
			if vanished && raiseAlarm {
				r.tell(n, r.topic, wire.Note{Alarm: true})
			}
			if len(r.rounds) > 0 {
				unconfirmed = nil // they are being asked already
			}
			for _, token := range unconfirmed {
				r.tell(n, names.Inbox(token), wire.Note{Ask: true})
			}
			for round := range r.rounds {
				for token := range round.waiting {
					if round.node == n && !tokens[token] && round.sent.Before(asked) {
						round.stopWaitingFor(token)
					}
				}
			}
		})
	}
	r.mu.Unlock()
	polls.Wait()
	return polled
}

// expire removes those whose time is up, and returns when to look again.
func (r *Roster) expire(polled bool) (next time.Time) {
	r.mu.Lock()
	removed, next := r.table.expire(r.config.Token, polled, time.Now())
	for _, m := range removed {
		r.view.Store(nil)
		for round := range r.rounds {
			round.stopWaitingFor(m.Token)
		}
	}
	r.mu.Unlock()
	for _, m := range removed {
		if !m.Gone {
			r.config.Logger.Info("colony: an instance went without a goodbye", "peer", m.Name, "peer_id", m.ID)
		}
	}
	return next
}
