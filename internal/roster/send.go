package roster

import (
	"context"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// An outgoing is a note that was composed under Roster.mu, and is to be sent
// after unlocking.
//
// Two goroutines may therefore send their notes out of order, as NSQ itself may
// deliver them. Receivers keep the profile with the highest Version and, for each
// node, the Ready with the highest Seq. That is correct as long as Seq, the
// profile and Ready are all read in one critical section.
type outgoing struct {
	node  *broker.Node
	topic string
	note  wire.Note
}

// composeLocked adds this instance's state to a note, and gives the note the next
// Seq unless it has one.
func (r *Roster) composeLocked(node *broker.Node, topic string, note wire.Note) outgoing {
	if note.Seq == 0 {
		r.seq++
		note.Seq = r.seq
	}
	self := r.table.members[r.config.Token]
	note.Profile, note.Breaks, note.Ready = self.Profile, self.breaks, node.Attachment() != 0
	return outgoing{node, topic, note}
}

// send posts notes without waiting for nsqd. The caller must not hold mu.
func (r *Roster) send(notes ...outgoing) {
	for _, o := range notes {
		cluster := r.config.Cluster.Snapshot()
		o.note.Nodes, o.note.NodeIDs = cluster.Census()
		o.note.Clock, o.note.Named = time.Now().UnixNano(), cluster.Named
		o.node.Post(o.topic, wire.Seal(o.note.Append(r.header.Begin(nil))))
	}
}

// startRoundLocked starts a round on one node, or on all if node is nil. The round
// waits for the tokens that map to true. The caller must send the notes, and then
// call finishRound.
func (r *Roster) startRoundLocked(node *broker.Node, tokens map[uint64]bool) (rd *round[*broker.Node], notes []outgoing) {
	r.seq++
	rd = r.table.newRound(r.seq, node, tokens, r.config.Token, time.Now())
	r.rounds[rd] = struct{}{}
	for n := range r.attachments {
		if rd.uses(n) {
			notes = append(notes, r.composeLocked(n, r.topic, wire.Note{Seq: rd.seq, Ask: true}))
		}
	}
	return rd, notes
}

// finishRound asks silent peers again until the round is over, ctx ends or the
// roster is closed.
func (r *Roster) finishRound(ctx context.Context, rd *round[*broker.Node]) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.ctx, cancel)()
	for next := (step{pause: resendInterval}); next.pause > 0 && wait.Sleep(ctx, next.pause, rd.done); {
		var notes []outgoing
		r.mu.Lock()
		next = rd.next(time.Now())
		for _, token := range next.resend {
			m := r.table.members[token]
			for n := range r.attachments {
				if n == rd.node || rd.node == nil && m != nil && m.readyOn(n) {
					notes = append(notes, r.composeLocked(n, names.Inbox(token), wire.Note{Ask: true}))
				}
			}
		}
		r.mu.Unlock()
		if next.poll {
			r.pollNow.Send()
		}
		r.send(notes...)
	}
	r.mu.Lock()
	delete(r.rounds, rd)
	r.mu.Unlock()
}
