package roster

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony/internal/wire"
)

const roundSeq = 10

// waitingFor returns a round that began at the epoch and waits for count peers,
// whose tokens start at peer.
func waitingFor(node string, count uint64) *round[string] {
	tokens := map[uint64]bool{}
	for i := range count {
		tokens[peer+i] = true
	}
	return newTable[string]().newRound(roundSeq, node, tokens, self, epoch)
}

func isDone(r *round[string]) bool {
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

func TestARoundWaitsOnlyForPeersThatCanAnswer(t *testing.T) {
	tb := withPeer()
	tb.updateProfile(peerHeader, wire.Profile{Version: 2, Gone: true}, epoch)

	r := tb.newRound(roundSeq, "", map[uint64]bool{self: true, peer: true, 3: false}, self, epoch)

	assert.True(t, isDone(r))
	assert.Zero(t, r.next(epoch))
}

func TestWhichNotesCountAsAnAnswer(t *testing.T) {
	for name, c := range map[string]struct {
		roundNode string
		note      wire.Note
		counts    bool
	}{
		"an answer":                      {"east", wire.Note{Answers: roundSeq}, true},
		"an answer to a later note":      {"east", wire.Note{Answers: roundSeq + 1}, true},
		"an answer to an earlier note":   {"east", wire.Note{Answers: roundSeq - 1}, false},
		"an answer through another node": {"west", wire.Note{Answers: roundSeq}, false},
		"an answer when any node counts": {"", wire.Note{Answers: roundSeq}, true},
		"a goodbye through another node": {"west", wire.Note{Profile: wire.Profile{Gone: true}}, true},
	} {
		r := waitingFor(c.roundNode, 1)
		r.applyNote(peer, "east", &c.note, epoch)
		r.applyNote(peer, "east", &c.note, epoch) // a duplicate is harmless
		assert.Equal(t, c.counts, isDone(r), name)
	}
}

func TestOnlyANewListFromItsOwnNodeShortensARound(t *testing.T) {
	r, anyNode, later := waitingFor("east", 2), waitingFor("", 2), epoch.Add(1)
	r.applyChannelList("east", nil, epoch)
	r.applyChannelList("west", nil, later)
	anyNode.applyChannelList("east", nil, later)
	assert.Len(t, r.waiting, 2)
	assert.Len(t, anyNode.waiting, 2)

	r.applyChannelList("east", map[uint64]bool{peer: true}, later)

	assert.Equal(t, map[uint64]bool{peer: true}, r.waiting)
	assert.False(t, isDone(r))
}

func TestARoundEndsALeaseAfterTheLastNewAnswer(t *testing.T) {
	r, answered := waitingFor("", 3), epoch.Add(time.Second)
	r.applyNote(peer, "east", &wire.Note{Answers: roundSeq}, answered)
	// Neither a duplicate nor a goodbye prolongs the wait.
	r.applyNote(peer, "east", &wire.Note{Answers: roundSeq}, answered.Add(time.Second))
	r.applyNote(peer+1, "east", &wire.Note{Profile: wire.Profile{Gone: true}}, answered.Add(time.Second))

	assert.EqualValues(t, 1, r.next(answered.Add(Lease-1)).pause)
	assert.Zero(t, r.next(answered.Add(Lease)))
}

func TestARoundAsksAgainOnlyAfterSilenceAndOnlyAFewPeers(t *testing.T) {
	silent := epoch.Add(resendInterval / 2)
	assert.Equal(t, step{pause: resendInterval}, waitingFor("", 1).next(silent.Add(-1)))
	assert.Equal(t, step{pause: resendInterval, resend: []uint64{peer}, poll: true}, waitingFor("", 1).next(silent))
	assert.True(t, waitingFor("", maxResends).next(silent).poll)

	overloaded := waitingFor("", maxResends+1).next(silent)
	assert.Len(t, overloaded.resend, maxResends)
	assert.False(t, overloaded.poll)
}

func TestClockSkewLeavesOutTheRoundTrip(t *testing.T) {
	skew := func(answers uint64, written time.Duration) time.Duration {
		return waitingFor("", 1).clockSkew(&wire.Note{Answers: answers, Clock: epoch.Add(written).UnixNano()}, epoch.Add(time.Minute))
	}
	assert.Zero(t, skew(roundSeq, time.Second))
	assert.Equal(t, time.Second, skew(roundSeq, -time.Second))
	assert.Equal(t, time.Second, skew(roundSeq, time.Minute+time.Second))
	assert.Zero(t, skew(roundSeq+1, time.Hour))
}
