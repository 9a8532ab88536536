package roster

import (
	"context"
	"maps"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// resendInterval is how long a round waits before it asks those who have not answered.
	resendInterval = 750 * time.Millisecond
	// maxResends is how many of them it asks singly. When more are silent, the colony is
	// most likely overloaded, and a question to each would add to that.
	maxResends = 8
)

// A round is a note to everyone, and the wait for their answers.
type round struct {
	seq     uint64
	node    *broker.Node // the only one to be used, or nil for any
	sent    time.Time
	heard   time.Time // of the last answer
	waiting map[uint64]bool
	done    chan struct{}
}

// ask starts a round that waits for the tokens that map to true. The caller
// holds mu.
func (r *Roster) ask(node *broker.Node, waiting map[uint64]bool) *round {
	maps.DeleteFunc(waiting, func(token uint64, waits bool) bool {
		_, left := r.table.tombstones[token]
		return !waits || left || token == r.config.Token
	})
	r.seq++
	round := &round{seq: r.seq, node: node, sent: time.Now(), heard: time.Now(), waiting: waiting, done: make(chan struct{})}
	if len(waiting) == 0 {
		close(round.done)
	}
	r.rounds[round] = struct{}{}
	for n := range r.attachments {
		if node == nil || n == node {
			r.tell(n, r.topic, wire.Note{Seq: round.seq, Ask: true})
		}
	}
	return round
}

// await returns when all have answered, or nobody has for a Lease. While answers
// keep coming, the colony is merely busy, and asking again would add to that.
func (r *Roster) await(ctx context.Context, round *round) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.ctx, cancel)()
	for pause := resendInterval; pause > 0; {
		alive := wait.Sleep(ctx, pause, round.done)
		r.mu.Lock()
		silence := time.Since(round.heard)
		if pause = min(resendInterval, Lease-silence); !alive || len(round.waiting) == 0 || pause <= 0 {
			pause = 0
			delete(r.rounds, round)
		} else if silence >= resendInterval/2 {
			r.remind(round)
		}
		r.mu.Unlock()
	}
}

// remind asks the silent again, and has the channel lists checked for them.
func (r *Roster) remind(round *round) {
	if len(round.waiting) <= maxResends {
		r.pollNow.Send()
	}
	asked := 0
	for token := range round.waiting {
		asked++
		if asked > maxResends {
			return
		}
		for n := range r.attachments {
			if m := r.table.members[token]; n == round.node || round.node == nil && m != nil && m.readyOn(n) {
				r.tell(n, names.Inbox(token), wire.Note{Ask: true})
			}
		}
	}
}

// answered counts a note towards the rounds that wait for its sender. The
// answer to a later note will do, since that carried the same news.
func (r *Roster) answered(token uint64, node *broker.Node, note *wire.Note, now time.Time) {
	for round := range r.rounds {
		if note.Answers == round.seq {
			r.checkClock(token, note.Clock, round.sent, now)
		}
		if note.Gone || note.Answers >= round.seq && (round.node == nil || round.node == node) {
			if round.waiting[token] && !note.Gone {
				round.heard = now
			}
			round.stopWaitingFor(token)
		}
	}
}

func (round *round) stopWaitingFor(token uint64) {
	if round.waiting[token] {
		delete(round.waiting, token)
		if len(round.waiting) == 0 {
			close(round.done)
		}
	}
}

// checkClock logs a peer whose answer bears a time well outside the interval
// in which it must have been written.
func (r *Roster) checkClock(token uint64, clock int64, sent, received time.Time) {
	written := wire.Time(clock)
	off := max(written.Sub(received), sent.Sub(written))
	if m := r.table.members[token]; m != nil && !m.skewed && off > maxSkew {
		m.skewed = true
		r.config.Logger.Warn("colony: a peer's clock disagrees with ours, so deadlines and NotBefore will be off",
			"peer", m.Name, "peer_id", m.ID, "by", off.Round(time.Millisecond))
	}
}
