package roster

import (
	"time"

	"github.com/colonymq/colony/internal/wire"
)

const (
	// resendInterval is how long a round waits before it asks again those who
	// have not answered.
	resendInterval = 750 * time.Millisecond
	// maxResends is how many silent peers a round asks again at a time. When more
	// are silent, the colony is probably overloaded, and a note to each would add
	// to the load.
	maxResends = 8
)

// A round tracks which peers have yet to answer a note that was sent to all. It
// does no I/O, and takes the time as an argument. N identifies an nsqd.
type round[N comparable] struct {
	seq        uint64 // of the note
	node       N      // the only node through which answers count, or zero for any
	sent       time.Time
	lastAnswer time.Time // equal to sent until a peer answers
	waiting    map[uint64]bool
	done       chan struct{} // closed when waiting is empty
}

// newRound returns a round that waits for each of the tokens, except this
// instance's own and those of peers that have said goodbye.
func (t *table[N]) newRound(seq uint64, node N, tokens map[uint64]bool, self uint64, now time.Time) *round[N] {
	r := &round[N]{seq: seq, node: node, sent: now, lastAnswer: now, waiting: map[uint64]bool{}, done: make(chan struct{})}
	for token, wanted := range tokens {
		if wanted && token != self && !t.saidGoodbye(token) {
			r.waiting[token] = true
		}
	}
	if len(r.waiting) == 0 {
		close(r.done)
	}
	return r
}

// uses reports whether the round's note and its answers travel through a node.
func (r *round[N]) uses(node N) bool {
	var anyNode N
	return r.node == anyNode || r.node == node
}

// applyNote stops waiting for a peer whose note is a goodbye or an answer. An
// answer to a later note counts too, because that note carried a profile that
// was at least as new.
func (r *round[N]) applyNote(token uint64, node N, note *wire.Note, now time.Time) {
	switch {
	case note.Gone:
		r.stopWaitingFor(token)
	case r.waiting[token] && note.Answers >= r.seq && r.uses(node):
		r.lastAnswer = now
		r.stopWaitingFor(token)
	}
}

// applyChannelList stops waiting for the peers that have disconnected from the
// round's only node. A list that was requested before the round began is ignored.
func (r *round[N]) applyChannelList(node N, tokens map[uint64]bool, requested time.Time) {
	if r.node != node || !r.sent.Before(requested) {
		return
	}
	for token := range r.waiting {
		if !tokens[token] {
			r.stopWaitingFor(token)
		}
	}
}

func (r *round[N]) stopWaitingFor(token uint64) {
	if r.waiting[token] {
		delete(r.waiting, token)
		if len(r.waiting) == 0 {
			close(r.done)
		}
	}
}

// A step is what the owner of a round must do next.
type step struct {
	pause  time.Duration // until the next step, or 0 if the round is over
	resend []uint64      // the peers to ask again
	poll   bool          // whether to check the channel lists for the silent peers
}

// next ends the round when all peers have answered, or none has for a Lease.
// While answers keep arriving it asks nobody again, because the colony is then
// merely busy.
func (r *round[N]) next(now time.Time) step {
	silence := now.Sub(r.lastAnswer)
	if len(r.waiting) == 0 || silence >= Lease {
		return step{}
	}
	s := step{pause: min(resendInterval, Lease-silence)}
	if silence >= resendInterval/2 {
		s.poll = len(r.waiting) <= maxResends
		for token := range r.waiting {
			if len(s.resend) == maxResends {
				break
			}
			s.resend = append(s.resend, token)
		}
	}
	return s
}

// clockSkew returns how far the time in an answer lies outside the interval in
// which the peer must have written it. It returns 0 for any other note.
func (r *round[N]) clockSkew(note *wire.Note, now time.Time) time.Duration {
	if note.Answers != r.seq {
		return 0
	}
	written := wire.Time(note.Clock)
	return max(0, written.Sub(now), r.sent.Sub(written))
}
