package roster

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// The pause between two polls is pollPerMember times the number of members, so
	// that the colony as a whole asks each nsqd at a steady rate. An instance that
	// sees a member vanish sends an alarm, which makes the others poll at once.
	pollPerMember    = 200 * time.Millisecond
	minPoll, maxPoll = 500 * time.Millisecond, 20 * time.Second
)

// PollSoon starts a poll of the channel lists, unless one began very recently. An
// instance calls it repeatedly while it waits for a peer that may have died.
func (r *Roster) PollSoon() {
	if time.Since(*r.lastPoll.Load()) >= minPoll {
		r.pollNow.Send()
	}
}

// pollLoop polls until the roster is closed, to find the members that left without
// a goodbye. Only a scheduled poll raises the alarm, so that one alarm does not
// cause others.
func (r *Roster) pollLoop() {
	for pause := minPoll; ; {
		due := time.Now().Add(pause)
		if !wait.Sleep(r.ctx, pause, r.pollNow) {
			return
		}
		r.lastPoll.Store(new(time.Now()))
		next := r.expire(r.poll(!time.Now().Before(due)))

		r.mu.Lock()
		members := len(r.table.members)
		r.mu.Unlock()
		pause = wait.Jitter(min(max(minPoll, time.Duration(members)*pollPerMember), maxPoll) * 4 / 5)
		if !next.IsZero() {
			pause = min(pause, time.Until(next))
		}
	}
}

// poll reads the channel list of every attached node, and reports whether it got
// any. If raiseAlarm is set and a member has vanished, it has the peers poll too.
func (r *Roster) poll(raiseAlarm bool) bool {
	r.mu.Lock()
	nodes := slices.Collect(maps.Keys(r.attachments))
	r.mu.Unlock()

	ctx, cancel := context.WithTimeout(r.ctx, time.Second)
	defer cancel()
	var polls sync.WaitGroup
	var polled atomic.Bool
	for _, n := range nodes {
		polls.Go(func() {
			requested := time.Now()
			// A list that lacks this instance is no evidence that others are gone.
			if tokens, err := n.Owners(ctx, r.topic); err == nil && tokens[r.config.Token] {
				delete(tokens, r.config.Token)
				polled.Store(true)
				r.send(r.applyChannelList(n, tokens, requested, raiseAlarm)...)
			}
		})
	}
	polls.Wait()
	return polled.Load()
}

// applyChannelList updates the table and the rounds with the peers that are
// connected to a node, and returns the notes to send.
func (r *Roster) applyChannelList(n *broker.Node, tokens map[uint64]bool, requested time.Time, raiseAlarm bool) (notes []outgoing) {
	r.mu.Lock()
	defer r.mu.Unlock()
	unconfirmed, vanished := r.table.applyChannelList(n, tokens, requested)
	if vanished && raiseAlarm {
		notes = append(notes, r.composeLocked(n, r.topic, wire.Note{Alarm: true}))
	}
	if len(r.rounds) == 0 { // otherwise a round is asking them already
		for _, token := range unconfirmed {
			notes = append(notes, r.composeLocked(n, names.Inbox(token), wire.Note{Ask: true}))
		}
	}
	for rd := range r.rounds {
		rd.applyChannelList(n, tokens, requested)
	}
	return notes
}

// expire removes the members that have left or are lost, and returns when the next
// poll is due for that, or zero.
func (r *Roster) expire(polled bool) (next time.Time) {
	r.mu.Lock()
	lost := len(r.table.lost)
	removed, next := r.table.expire(r.config.Token, polled, time.Now())
	if len(removed) > 0 || len(r.table.lost) != lost {
		r.view.Store(nil)
	}
	for _, m := range removed {
		for rd := range r.rounds {
			rd.stopWaitingFor(m.Token)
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
