package roster

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony/internal/wire"
)

var (
	ants    = Audience{ContentType: "ants"}
	settled = epoch.Add(subscribeTimeout)
	// east has the better rank, so west wins only for some other reason.
	east = candidate[string]{node: "east", rank: 1}
	west = candidate[string]{node: "west", rank: 2}
)

// chosen returns the node that the table chooses, or "wait".
func chosen(tb *table[string], a Audience, now time.Time, candidates ...candidate[string]) string {
	if node, ok := tb.choose(candidates, &a, tb.view(self).Consumers(a.ContentType), self, now); ok {
		return node
	}
	return "wait"
}

// addConsumer adds a replica that consumes ants and is ready on the given nodes.
func addConsumer(tb *table[string], token uint64, service string, nodes ...string) {
	note := wire.Note{Profile: wire.Profile{Version: 2, Subs: []wire.Sub{{ContentType: "ants", Shared: true}}}, Ready: true}
	tb.updateProfile(&wire.Header{Token: token, Name: service}, note.Profile, epoch)
	for _, node := range nodes {
		tb.updatePresence(token, node, &note, epoch)
	}
}

func TestReachOutweighsLagAndLagOutweighsRank(t *testing.T) {
	stalled := east
	stalled.lag = time.Second

	assert.Equal(t, "east", chosen(withPeer("east", "west"), ants, settled, west, east))
	assert.Equal(t, "west", chosen(withPeer("east", "west"), ants, settled, stalled, west))
	assert.Equal(t, "east", chosen(withPeer("east"), ants, settled, stalled, west))
	assert.Equal(t, "west", chosen(withPeer("west"), ants, epoch, east, west))
	assert.Equal(t, "wait", chosen(withPeer("east"), ants, settled))
}

func TestAPublisherWaitsBrieflyForAConsumerThatHasJustChanged(t *testing.T) {
	assert.Equal(t, "wait", chosen(withPeer("west"), ants, settled.Add(-1), east))
	assert.Equal(t, "east", chosen(withPeer("west"), ants, settled, east))
	assert.Equal(t, "east", chosen(withPeer(), ants, epoch, east), "a consumer that is on no node is not waited for")
}

func TestAPublisherWaitsBrieflyForConsumersOnANewlyAttachedNode(t *testing.T) {
	fresh := east
	fresh.attached = settled

	assert.Equal(t, "wait", chosen(withPeer("west"), ants, settled.Add(subscribeTimeout-1), fresh))
	assert.Equal(t, "east", chosen(withPeer("west"), ants, settled.Add(subscribeTimeout), fresh))
	assert.Equal(t, "west", chosen(withPeer("north"), ants, settled, fresh, west), "pending outweighs missing")
}

func TestOneReplicaOfEachAddressedServiceMustBeReady(t *testing.T) {
	tb := withPeer("east")
	addConsumer(tb, 3, "hill", "west")
	assert.Equal(t, "east", chosen(tb, ants, epoch, east))
	assert.Equal(t, "west", chosen(tb, ants, epoch, west))

	addConsumer(tb, 4, "nest", "west")
	assert.Equal(t, "wait", chosen(tb, ants, epoch, east))
	assert.Equal(t, "east", chosen(tb, Audience{ContentType: "ants", Service: "hill"}, epoch, east))
}

func TestAnInstanceIsReachedWhereverItWasHeard(t *testing.T) {
	tb := withPeer()
	tb.updatePresence(peer, "west", &wire.Note{Seq: 6, Ready: false}, epoch)

	assert.Equal(t, "west", chosen(tb, Audience{Instance: peer}, settled, east, west))
	assert.Equal(t, "wait", chosen(tb, Audience{Instance: peer}, settled, east))
}

func TestAPublisherNeverWaitsForItself(t *testing.T) {
	tb, fresh := newTable[string](), east
	fresh.attached = epoch
	addConsumer(tb, self, "hill")

	assert.Equal(t, "east", chosen(tb, ants, epoch, fresh))
	assert.Equal(t, "east", chosen(tb, Audience{Instance: self}, epoch, fresh))
}

func TestAnInstanceIsReachedWhereItIsReadyIfThatIsPossible(t *testing.T) {
	tb, stalled := withPeer("east", "west"), west
	stalled.lag = time.Second
	tb.updatePresence(peer, "east", &wire.Note{Seq: 6, Ready: false}, epoch)

	assert.Equal(t, "west", chosen(tb, Audience{Instance: peer}, settled, east, stalled))
	assert.Equal(t, "east", chosen(tb, Audience{Instance: peer}, settled, east))
}
