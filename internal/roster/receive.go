package roster

import (
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

// maxSkew is how far a peer's clock may differ from ours without a warning.
const maxSkew = time.Second

// Receive applies a roster bundle that a node delivered, and answers it if the
// sender asks for that. It ignores bundles of other kinds.
func (r *Roster) Receive(node *broker.Node, b wire.Bundle) {
	var note wire.Note
	if b.Kind != wire.Roster || b.Token == r.config.Token || len(b.Records) != 1 || note.Decode(b.Records[0]) != nil {
		return
	}
	r.mu.Lock()
	late := r.table.saidGoodbye(b.Token)
	r.mu.Unlock()
	if !late {
		r.config.NodesHeard(&b.Header, &note)
	}

	var answer []outgoing
	var skew time.Duration
	now := time.Now()
	r.mu.Lock()
	if changed := r.table.updateProfile(&b.Header, note.Profile, now); r.table.updateBreaks(b.Token, note.Breaks) || changed {
		r.view.Store(nil)
	}
	r.table.updatePresence(b.Token, node, &note, now)
	for rd := range r.rounds {
		skew = max(skew, rd.clockSkew(&note, now))
		rd.applyNote(b.Token, node, &note, now)
	}
	m := r.table.members[b.Token]
	warn := skew > maxSkew && m != nil && !m.skewLogged
	if warn {
		m.skewLogged = true
	}
	// A peer sends a change through every node with the same Seq, and needs only
	// one answer.
	if note.Ask && m != nil && m.answeredSeq != note.Seq && r.ctx.Err() == nil {
		m.answeredSeq = note.Seq
		answer = append(answer, r.composeLocked(node, names.Inbox(b.Token), wire.Note{Answers: note.Seq}))
	}
	r.mu.Unlock()

	if b.Name == r.config.Name && hasEpoch(&note.Profile) {
		r.PauseNews.Send()
	}
	r.send(answer...)
	if warn {
		r.config.Logger.Warn("colony: a peer's clock disagrees with ours, so deadlines and NotBefore will be off",
			"peer", b.Name, "peer_id", b.ID, "by", skew.Round(time.Millisecond))
	}
	switch {
	case note.Alarm:
		r.pollNow.Send()
	case note.Gone:
		time.AfterFunc(removalDelay, func() { r.expire(false) })
	case note.Cache && b.Name == r.config.Name:
		r.config.CacheUsed()
	}
}
