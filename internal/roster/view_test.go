package roster

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/wire"
)

// ownCopy returns the profile of an instance that wants its own copy of ants.
func ownCopy(version uint64) wire.Profile {
	return wire.Profile{Format: wire.Version, Version: version, Subs: []wire.Sub{{ContentType: "ants"}}}
}

// withProfile returns a table in which the peer has a profile and is on no node.
func withProfile(p wire.Profile) *table[string] {
	tb := newTable[string]()
	tb.updateProfile(&wire.Header{Token: self, Name: "nest"}, wire.Profile{Format: wire.Version, Version: 1}, epoch)
	tb.updateProfile(peerHeader, p, epoch)
	return tb
}

func removePeer(t *testing.T, tb *table[string]) {
	t.Helper()
	tb.expire(self, true, epoch)
	require.False(t, survives(tb, true, absenceTimeout))
}

func TestMulticastLeavesOutSharedOutdatedAndLeavingMembers(t *testing.T) {
	shared, outdated, leaving := ownCopy(1), ownCopy(1), ownCopy(1)
	shared.Subs[0].Shared, outdated.Format, leaving.Leaving = true, 1, true

	assert.Len(t, withProfile(ownCopy(1)).view(self).Multicast("ants"), 1)
	assert.Empty(t, withProfile(ownCopy(1)).view(self).Multicast("bees"))
	for _, p := range []wire.Profile{shared, outdated, leaving} {
		tb := withProfile(p)
		assert.Empty(t, tb.view(self).Multicast("ants"), p)
		removePeer(t, tb)
		assert.Empty(t, tb.view(self).Multicast("ants"), p)
	}
}

func TestALostMemberStaysInMulticastUntilItExpires(t *testing.T) {
	tb := withProfile(ownCopy(1))
	removePeer(t, tb)

	tb.expire(self, false, epoch.Add(LostTTL))
	v := tb.view(self)
	assert.Len(t, v.Multicast("ants"), 1)
	assert.NotNil(t, v.Recall(peer))
	assert.Empty(t, v.Consumers("ants"))

	tb.expire(self, false, epoch.Add(LostTTL+time.Second))
	assert.Empty(t, tb.view(self).Multicast("ants"))
	assert.Nil(t, tb.view(self).Recall(peer))
	assert.NotNil(t, v.Recall(peer), "a view never changes")
}

func TestALostMemberThatReturnsIsListedOnce(t *testing.T) {
	tb := withProfile(ownCopy(1))
	removePeer(t, tb)

	assert.True(t, tb.updateProfile(peerHeader, ownCopy(1), epoch.Add(time.Minute)))
	assert.Len(t, tb.view(self).Multicast("ants"), 1)
}

func TestBreaksChangeWithNewsOfAReplicaOrOfThisInstance(t *testing.T) {
	tb := withProfile(ownCopy(1))
	before := tb.view(self)

	assert.True(t, tb.updateBreaks(peer, 2))
	assert.False(t, tb.updateBreaks(peer, 2), "a repeated note is no news")
	assert.False(t, tb.updateBreaks(peer, 1), "a late note is no news")
	assert.False(t, tb.updateBreaks(99, 1), "a stranger is ignored")
	after := tb.view(self)
	assert.Greater(t, after.Serial, before.Serial)
	assert.NotEqual(t, before.Breaks("hill"), after.Breaks("hill"))
	assert.Equal(t, before.Breaks("hive"), after.Breaks("hive"))
	assert.Equal(t, after.Breaks("hill"), after.Consumers("ants")[0].Breaks)

	removePeer(t, tb)
	assert.Equal(t, after.Breaks("hill"), tb.view(self).Breaks("hill"), "the count outlives the replica")

	tb.updateBreaks(self, 1)
	assert.NotEqual(t, after.Breaks("hive"), tb.view(self).Breaks("hive"))
}

func TestAnAudienceIsOutdatedOnlyIfItIncludesAnOutdatedMember(t *testing.T) {
	old := ownCopy(1)
	old.Format = 1
	tb := withProfile(old)
	for a, want := range map[Audience]bool{
		{ContentType: "ants"}:                  true,
		{ContentType: "ants", Service: "hill"}: true,
		{ContentType: "ants", Service: "nest"}: false,
		{ContentType: "bees"}:                  false,
		{ContentType: "bees", Instance: peer}:  true,
		{ContentType: "ants", Instance: self}:  false,
	} {
		assert.Equal(t, want, tb.view(self).Outdated(&a), a)
	}
	assert.False(t, withProfile(ownCopy(1)).view(self).Outdated(&ants))

	tb.updateProfile(peerHeader, wire.Profile{Format: 1, Version: 2, Leaving: true}, epoch)
	assert.True(t, tb.view(self).Outdated(&ants), "it may still be reading")
	tb.updateProfile(peerHeader, wire.Profile{Format: 1, Version: 3, Leaving: true, Gone: true}, epoch)
	assert.False(t, tb.view(self).Outdated(&ants))
}
