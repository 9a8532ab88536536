package roster

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/wire"
)

const self, peer = 1, 2

var (
	epoch      = time.Unix(1e9, 0)
	peerHeader = &wire.Header{Token: peer, Name: "hill", ID: "a"}
)

// withPeer returns a table that has heard one peer through the given nodes.
func withPeer(nodes ...string) *table[string] {
	tb := newTable[string]()
	tb.updateProfile(&wire.Header{Token: self}, wire.Profile{Version: 1}, epoch)
	note := wire.Note{Profile: wire.Profile{Version: 1, Subs: []wire.Sub{{ContentType: "ants", Shared: true}}}, Seq: 5, Ready: true}
	tb.updateProfile(peerHeader, note.Profile, epoch)
	for _, node := range nodes {
		tb.updatePresence(peer, node, &note, epoch)
	}
	return tb
}

// survives reports whether the peer is still known after d.
func survives(tb *table[string], polled bool, d time.Duration) bool {
	tb.expire(self, polled, epoch.Add(d))
	return tb.view(self).Knows(peer)
}

func TestOldNewsChangesNothing(t *testing.T) {
	tb := withPeer("east")

	assert.False(t, tb.updateProfile(peerHeader, wire.Profile{Version: 1}, epoch))
	tb.updatePresence(peer, "east", &wire.Note{Seq: 4}, epoch)
	_, vanished := tb.applyChannelList("east", nil, epoch.Add(-time.Second))

	assert.False(t, vanished, "the list is older than the note")
	assert.True(t, tb.members[peer].readyOn("east"))
	assert.Len(t, tb.view(self).Consumers("ants"), 1)
}

func TestAMemberIsLostAfterTheGraceOnNoNode(t *testing.T) {
	tb := withPeer("east", "west")
	_, vanished := tb.applyChannelList("east", nil, epoch.Add(time.Second))
	assert.True(t, vanished)
	assert.True(t, survives(tb, true, time.Second))
	assert.True(t, survives(tb, true, time.Hour), "one node is enough")

	tb.applyChannelList("west", nil, epoch.Add(time.Hour))

	assert.True(t, survives(tb, true, time.Hour))
	assert.True(t, survives(tb, true, time.Hour+absenceTimeout-1))
	assert.False(t, survives(tb, true, time.Hour+absenceTimeout))
	assert.True(t, tb.view(self).Knows(self))
}

func TestNobodyIsBlamedWhileWeCannotSee(t *testing.T) {
	tb := withPeer("east")
	tb.dropNode("east")

	assert.True(t, survives(tb, false, 0))
	assert.True(t, survives(tb, false, time.Hour))
	assert.True(t, survives(tb, true, time.Hour), "the grace starts now")
}

func TestAGoodbyeIsFinal(t *testing.T) {
	tb := withPeer("east")
	tb.updateProfile(peerHeader, wire.Profile{Version: 3, Leaving: true, Gone: true}, epoch)

	assert.Empty(t, tb.view(self).Consumers("ants"))
	assert.True(t, tb.view(self).MayAnswer("hill", "ants"), "its last responses may be on their way")
	assert.True(t, survives(tb, false, removalDelay-1))
	assert.False(t, survives(tb, false, removalDelay))
	assert.False(t, tb.updateProfile(peerHeader, wire.Profile{Version: 2}, epoch.Add(removalDelay)), "a late note does not revive it")
}

func TestStrangersAndOutdatedMembersAreInDoubt(t *testing.T) {
	const stranger = 3
	tb, tokens := withPeer("east"), map[uint64]bool{peer: true, stranger: true}
	unconfirmed, _ := tb.applyChannelList("east", tokens, epoch)
	assert.Equal(t, []uint64{stranger}, unconfirmed)

	tb.updateProfile(peerHeader, wire.Profile{Version: 2}, epoch) // through another node

	unconfirmed, _ = tb.applyChannelList("east", tokens, epoch)
	assert.ElementsMatch(t, []uint64{peer, stranger}, unconfirmed)
}

func TestAViewGroupsReplicasThatShareAChannel(t *testing.T) {
	tb := newTable[string]()
	for i, m := range []struct {
		name, id        string
		shared, endless bool
	}{{"uni", "a", true, false}, {"uni", "b", true, true}, {"multi", "twin", false, false}, {"multi", "twin", false, false}} {
		profile := wire.Profile{Born: int64(10 - i), Version: 1, Subs: []wire.Sub{{ContentType: "ants", Shared: m.shared, Endless: m.endless}}}
		tb.updateProfile(&wire.Header{Token: uint64(i), Name: m.name, ID: m.id}, profile, epoch)
	}

	v := tb.view(self)

	require.Len(t, v.Consumers("ants"), 3)
	assert.True(t, v.Consumers("ants")[2].Endless)
	assert.Equal(t, 2, v.Replicas("uni", "ants"))
	assert.EqualValues(t, 2, v.Instance("multi", "twin").Token, "the one born later")
	assert.True(t, v.IsOldest(3))
}

func TestNotesHaveTheSameEffectInAnyOrder(t *testing.T) {
	notes := []wire.Note{
		{Profile: wire.Profile{Version: 2}, Seq: 6, Ready: true},
		{Profile: wire.Profile{Version: 3}, Seq: 7, Ready: false},
		{Profile: wire.Profile{Version: 3}, Seq: 8, Ready: true},
	}
	for _, order := range [][]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
		tb := withPeer("east")
		for _, i := range order {
			tb.updateProfile(peerHeader, notes[i].Profile, epoch)
			tb.updatePresence(peer, "east", &notes[i], epoch)
		}
		assert.EqualValues(t, 3, tb.members[peer].Version, order)
		assert.True(t, tb.members[peer].readyOn("east"), order)
	}
}

func TestAMemberThatIsNotReadyIsNotCounted(t *testing.T) {
	tb := withPeer("east")
	tb.updatePresence(peer, "east", &wire.Note{Profile: wire.Profile{Version: 1}, Seq: 6, Ready: false}, epoch)
	assert.False(t, tb.members[peer].readyOn("east"))
}

func TestAMemberThatLeavesInOrderCausesNoPoll(t *testing.T) {
	tb := withPeer("east")
	tb.updateProfile(peerHeader, wire.Profile{Version: 2, Leaving: true}, epoch)
	_, vanished := tb.applyChannelList("east", nil, epoch.Add(time.Second))
	tb.updateProfile(peerHeader, wire.Profile{Version: 3, Leaving: true, Gone: true}, epoch.Add(time.Second))
	_, next := tb.expire(self, true, epoch.Add(time.Second))

	assert.False(t, vanished)
	assert.Zero(t, next)
}
