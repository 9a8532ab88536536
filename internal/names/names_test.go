package names_test

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/nsqio/go-nsq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/names"
)

const none, prod names.Space = "", "prod"

// Messages wait under these names across upgrades. A change would strand them.
func TestNamesNeverChange(t *testing.T) {
	assert.Equal(t, "ants", none.Topic("ants"))
	assert.Equal(t, "ants#ephemeral", none.Topic("ants#ephemeral"))
	assert.Equal(t, "application_json.colony-6302a69f0b6374d0", none.Topic("application/json"))
	assert.Equal(t, "gr_e.colony-ad24d7141a9582b9", none.Topic("größe"))
	assert.Equal(t, "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa.colony-1d9fe97d1ce62101", none.Topic(strings.Repeat("a", 65)))
	assert.Equal(t, "prod.ants.colony-f5353c5b3bf04a68", prod.Topic("ants"))
	assert.Equal(t, "ants.eater.private.colony-2fd1e8155182aea3", none.Private("eater", "ants"))
	assert.Equal(t, "ants.eater.dead.colony-4d84907c2299c8c2", none.Topic(names.DeadLetters("eater", "ants")))
	assert.Equal(t, "roster.colony-009c2f63d0512210#ephemeral", none.Roster())
	assert.Equal(t, "prod.eater.cache.colony-000a84766144040d#ephemeral", prod.Cache("eater"))
	assert.Equal(t, "eater", names.Shared("eater", "ants"))
	assert.Equal(t, "Honey_Badger.colony-eb84ad7333d5f225", names.Shared("Honey Badger", "ants"))
	assert.Equal(t, "dead-letters", names.Shared("eater", names.DeadLetters("hill", "ants")))
	assert.Equal(t, "inbox.colony-00000000000000ab#ephemeral", names.Inbox(0xab))
	assert.Equal(t, "eater.colony-00000000000000ab#ephemeral", names.Own("eater", 0xab))
	assert.Equal(t, "inbox.colony-00000000000000ab.transient", names.StandIn(names.Inbox(0xab)))
	assert.Equal(t, "colony:dead-letters:\"eater\":ants", names.DeadLetters("eater", "ants"))
}

// awkward are texts that look alike once they are made readable, joined or cut
// short, and texts that imitate colony's own names.
var awkward = []string{
	"a", "b", "A", "a.b", "a.b.c", "b.c", "a b", "a_b", "a/b", ".", " ", "é", "è", "\xff", "a\n", "1:a", `"a":b`,
	"a#ephemeral", "#ephemeral", "a.transient", "roster", "a.private",
	strings.Repeat("x", 64), strings.Repeat("x", 65), strings.Repeat("x", 66),
	none.Topic("a b"), none.Private("a", "b"), none.Roster(), names.Inbox(1), names.StandIn(names.Inbox(1)),
}

// distinct returns a function that requires a name to be valid and new.
func distinct(t *testing.T) func(name string, meaning ...any) {
	seen := map[string]string{}
	return func(name string, meaning ...any) {
		what := fmt.Sprintf("%q", meaning)
		require.True(t, nsq.IsValidTopicName(name), "%q for %s", name, what)
		require.Empty(t, seen[name], "%q also stands for %s", name, what)
		seen[name] = what
	}
}

func TestTopicsAreValidAndNeverCollide(t *testing.T) {
	add := distinct(t)
	add(names.Inbox(1), "inbox")
	add(names.StandIn(names.Inbox(1)), "stand-in")
	for _, space := range []names.Space{none, "a", "a.b", "é", names.Space(strings.Repeat("x", 64))} {
		add(space.Roster(), space, "roster")
		for _, text := range awkward {
			add(space.Topic(text), space, "topic", text)
			add(space.Cache(text), space, "cache", text)
			add(names.StandIn(space.Cache(text)), space, "stand-in", text)
			for _, service := range awkward {
				add(space.Private(service, text), space, "private", service, text)
				add(space.Topic(names.DeadLetters(service, text)), space, "dead", service, text)
			}
		}
	}
}

func TestSharedChannelsAreDistinctAndDurable(t *testing.T) {
	add := distinct(t)
	for _, service := range awkward {
		channel := names.Shared(service, "ants")
		add(channel, service)
		assert.True(t, names.IsDurable(channel), channel)
		assert.Equal(t, channel, names.StandIn(channel))
	}
}

func TestAnInstancesChannelTellsItsOwner(t *testing.T) {
	for _, label := range awkward {
		for _, token := range []uint64{0, 1, math.MaxUint64} {
			own := names.Own(label, token)
			for _, channel := range []string{own, names.StandIn(own)} {
				owner, ok := names.Owner(channel)
				assert.True(t, ok && nsq.IsValidChannelName(channel) && !names.IsDurable(channel), channel)
				assert.Equal(t, token, owner)
			}
		}
	}
}

// What is transient gets deleted once its clients are gone.
func TestUsersTextNeverPassesForTransient(t *testing.T) {
	for _, text := range awkward {
		assert.False(t, names.IsTransient(none.Topic(text)), text)
	}
}

func TestDeadLettersParseBack(t *testing.T) {
	for _, service := range awkward {
		assert.False(t, names.IsDeadLetters(service))
		assert.False(t, names.IsDeadLetters("colony:dead-letters:'"+service))
		for _, contentType := range awkward {
			s, c, ok := names.ParseDeadLetters(names.DeadLetters(service, contentType))
			require.True(t, ok)
			require.Equal(t, []string{service, contentType}, []string{s, c})
		}
	}
}
