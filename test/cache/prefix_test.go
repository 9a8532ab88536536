package cache

import (
	"context"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

func deletePrefix(t *testing.T, s *colony.Service, prefix string) {
	t.Helper()
	require.NoError(t, s.Cache().DeletePrefix(t.Context(), prefix))
}

func TestDeletePrefixRemovesJustTheKeysUnderIt(t *testing.T) {
	replicas := newWorld(t).replicas()
	keys := []string{"", "user", "user:", "user:7", "user:7:cart", "user:70", "users", "é", "\xc3"}
	for i, prefix := range []string{"user:7:", "user:7", "user:", "\xc3", "none", ""} {
		for j, key := range keys {
			set(t, replicas[j%3], key, strconv.Itoa(i))
		}
		deletePrefix(t, replicas[i%3], prefix)
		for _, key := range keys {
			if strings.HasPrefix(key, prefix) {
				everywhere(t, replicas, key, miss)
			} else {
				everywhere(t, replicas, key, strconv.Itoa(i))
			}
		}
	}
	assert.ErrorIs(t, replicas[0].Cache().DeletePrefix(t.Context(), strings.Repeat("x", 2<<20)), colony.ErrTooLarge)
}

func TestClearingTheCacheLeavesCachedQueries(t *testing.T) {
	s := newShop(t, handle, func(context.Context, colony.Message) ([]byte, error) { return []byte("v"), nil })
	require.Equal(t, answer{payload: "v"}, s.ask(s.at(0, query("k"))))
	require.Equal(t, answer{payload: "v", hit: true}, s.ask(s.at(1, query("k"))))
	deletePrefix(t, s.replicas[0], "")
	assert.Equal(t, answer{payload: "v", hit: true}, s.ask(s.at(0, query("k"))))
}

func TestDeletePrefixOverridesALoad(t *testing.T) {
	replicas := newWorld(t).replicas()
	for i, other := range replicas {
		unclaimed, reloaded, g := "a"+strconv.Itoa(i), "b"+strconv.Itoa(i), newGate()
		early := []<-chan fetched{startFetch(t.Context(), replicas[0], unclaimed, g.load), startFetch(t.Context(), replicas[0], reloaded, g.load)}
		receive(t, g.entered)
		receive(t, g.entered)

		deletePrefix(t, other, "")
		assert.Equal(t, fetched{value: "new"}, receive(t, startFetch(t.Context(), other, reloaded, constant("new"))))
		g.result <- "old"
		g.result <- "old"
		for _, done := range early {
			assert.Equal(t, fetched{value: "old"}, receive(t, done))
		}
		everywhere(t, replicas, unclaimed, miss)
		everywhere(t, replicas, reloaded, "new")
	}
}

func TestAJoinerHasNoKeyOfADeletedPrefix(t *testing.T) {
	const keys, underEach = 3000, 1111      // of the prefixes "1" and "2"
	w := newWorld(t, "--max-msg-size=4096") // a copy has many parts
	first := w.replica()
	fill(t, first, keys)
	deletePrefix(t, first, "1")

	deleted := make(chan error, 1)
	go func() {
		for len(first.Members()) < 2 && t.Context().Err() == nil {
			time.Sleep(time.Millisecond)
		}
		deleted <- first.Cache().DeletePrefix(t.Context(), "2") // while the other is joining
	}()
	joiner := w.replica()
	require.NoError(t, receive(t, deleted))

	catchesUp(t, []*colony.Service{joiner}, "0", "0")
	assert.Equal(t, keys-2*underEach, held(t, joiner, keys))
	set(t, first, "1", "again")
	everywhere(t, []*colony.Service{first, joiner}, "1", "again")
}
