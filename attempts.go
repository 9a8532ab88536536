package colony

import (
	"errors"

	"github.com/colonymq/colony/internal/intake"
)

const (
	// A bundle that was in flight at this many deaths is split into suspects.
	suspectDeaths = 2
	// A suspect that was alone at this many is given up, attempts left or not.
	killerDeaths = 3
)

var errKiller = errors.New("the process died, or lost its connection, each time it handled this message")

// deaths returns how often nsqd delivered a parcel before without hearing back.
// colony publishes a message anew where others would requeue it, so that this
// count means something.
func deaths(p *intake.Parcel) int {
	if p.Message == nil || p.Reason != "" { // listing dead letters requeues them
		return 0
	}
	return max(int(p.Message.Attempts)-1, 0)
}

func attempt(p *intake.Parcel) int { return p.Attempts + deaths(p) + 1 }

// isSuspect reports whether a parcel's envelopes should be tried one at a time.
func (sub *subscription) isSuspect(p *intake.Parcel) bool {
	return deaths(p) >= suspectDeaths && !p.Suspect && !p.Bare && !sub.broadcast && !sub.deadLetters
}

// isKiller reports whether a lone envelope should not be tried again. One death
// is never enough, since another message may have caused it.
func (sub *subscription) isKiller(p *intake.Parcel) bool {
	spent := deaths(p) >= suspectDeaths && attempt(p) > sub.attempts
	if p.Suspect {
		return spent || deaths(p) >= killerDeaths
	}
	return spent && p.Bare && !sub.deadLetters
}
