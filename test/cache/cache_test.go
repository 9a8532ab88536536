package cache

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

func TestNoMissesWhenNothingGoesWrong(t *testing.T) {
	t.Parallel()
	for _, size := range []string{"10000", "0"} {
		t.Run("mem-queue-size="+size, func(t *testing.T) {
			w := newWorld(t, "--mem-queue-size="+size)
			replicas := w.replicas()
			// Long enough for the leases to be renewed several times.
			end := time.Now().Add(lease + time.Second)
			together(6, func(writer int) {
				key := strconv.Itoa(writer)
				for i := 0; time.Now().Before(end) && !t.Failed(); i++ {
					cache, want := replicas[(writer+i)%3].Cache(), strconv.Itoa(i)
					if i%5 == 4 {
						want = miss
						assert.NoError(t, cache.Delete(t.Context(), key))
					} else {
						assert.NoError(t, cache.Set(t.Context(), key, []byte(want), 0))
					}
					for _, s := range replicas {
						assert.Equal(t, want, get(t, s, key))
					}
					time.Sleep(tick)
				}
			})
			fill(t, replicas[0], 2000)
			assert.Equal(t, 2000, held(t, w.replica(), 2000), "at a joiner")
		})
	}
}

func TestOtherServicesAndNamespacesSeeNothing(t *testing.T) {
	w := newWorld(t)
	replicas := w.replicas()
	others := []*colony.Service{w.service("bank"), w.replica(func(c *colony.Config) { c.Namespace = "staging" })}
	set(t, replicas[0], "k", "ours")
	everywhere(t, others, "k", miss)
	for _, s := range others {
		set(t, s, "k", "theirs")
	}
	everywhere(t, replicas, "k", "ours")
}

func TestGetSendsNothing(t *testing.T) {
	w := newWorld(t)
	link := testbed.NewLink(t)
	writer, _, reader := w.replica(), w.replica(), w.replica(via(link))
	set(t, writer, "k", "v")
	require.Equal(t, "v", get(t, reader, "k"))
	link.Freeze()
	assert.Equal(t, "v", get(t, reader, "k"))
	link.Heal()
}

func TestConcurrentWritesSettleOnOneValue(t *testing.T) {
	replicas := newWorld(t).replicas()
	for round := range 50 {
		together(9, func(i int) {
			if cache := replicas[i%3].Cache(); i == round%20 {
				assert.NoError(t, cache.Delete(t.Context(), "k"))
			} else {
				assert.NoError(t, cache.Set(t.Context(), "k", fmt.Appendf(nil, "%d/%d", round, i), 0))
			}
		})
		winner := get(t, replicas[0], "k")
		if winner != miss || round%20 >= 9 {
			require.Regexp(t, fmt.Sprintf("^%d/", round), winner)
		}
		everywhere(t, replicas, "k", winner)
	}
}

func TestTTLIsPerKeyAndNotExtendedByReadsOrCopies(t *testing.T) {
	const ttl = 3 * time.Second
	w := newWorld(t)
	replicas := w.replicas()
	set(t, replicas[0], "forever", "v")
	require.NoError(t, replicas[0].Cache().Set(t.Context(), "long", []byte("v"), time.Hour))
	began := time.Now()
	require.NoError(t, replicas[0].Cache().Set(t.Context(), "short", []byte("v"), ttl))
	returned := time.Now()
	time.Sleep(ttl / 3) // so that a TTL which starts again with the copy would show
	replicas = append(replicas, w.replica())

	const margin = 400 * time.Millisecond
	together(len(replicas), func(i int) {
		for {
			asked := time.Since(returned)
			if get(t, replicas[i], "short") == miss {
				assert.Greater(t, time.Since(began), ttl-margin, "replica %d", i)
				return
			}
			if !assert.Less(t, asked, ttl+margin, "replica %d", i) {
				return
			}
			time.Sleep(tick)
		}
	})
	everywhere(t, replicas, "forever", "v")
	everywhere(t, replicas, "long", "v")
}

func TestCacheBytesBoundsTheContents(t *testing.T) {
	const limit, size, keys = 64 << 10, 1 << 10, 500
	replicas := newWorld(t).replicas(cacheBytes(limit))
	for _, version := range []string{"a", "b"} {
		value := strings.Repeat(version, size)
		together(keys, func(i int) {
			assert.NoError(t, replicas[i%3].Cache().Set(t.Context(), strconv.Itoa(i), []byte(value), 0))
		})
		for _, s := range replicas {
			hits := 0
			for i := range keys {
				if got := get(t, s, strconv.Itoa(i)); got != miss {
					hits++
					require.Equal(t, value, got, "eviction brought back an old value")
				}
			}
			assert.LessOrEqual(t, hits*size, limit)
			assert.Positive(t, hits)
		}
	}
}

func TestValueThatCannotFitIsRefused(t *testing.T) {
	w := newWorld(t)
	small, large := w.replica(cacheBytes(4<<10)), w.replica()
	replicas := []*colony.Service{small, large, w.replica()}
	set(t, small, "k", "old")

	err := small.Cache().Set(t.Context(), "k", make([]byte, 4<<10), 0)
	require.ErrorIs(t, err, colony.ErrTooLarge)
	require.ErrorContains(t, err, "CacheBytes")
	err = large.Cache().Set(t.Context(), "k", make([]byte, 1<<20), 0)
	require.ErrorIs(t, err, colony.ErrTooLarge)
	require.ErrorContains(t, err, "--max-msg-size")
	everywhere(t, replicas, "k", "old")

	largest := strings.Repeat("x", 1<<20-192-len("k"))
	set(t, large, "k", largest)
	assert.Equal(t, miss, get(t, small, "k"), "a replica without room for the new value drops the old")
	stop(t, small)
	assert.Len(t, get(t, replicas[2], "k"), len(largest))
	assert.Len(t, get(t, w.replica(), "k"), len(largest))
}

func TestValuesAreCopied(t *testing.T) {
	replicas := newWorld(t).replicas()
	given := []byte("value")
	require.NoError(t, replicas[0].Cache().Set(t.Context(), "set", given, 0))
	clear(given)
	loaded := []byte("value")
	for _, s := range replicas {
		got, _, err := s.Cache().Get(t.Context(), "set")
		require.NoError(t, err)
		clear(got)
		got, err = s.Cache().Fetch(t.Context(), "fetched", 0, func(context.Context) ([]byte, error) { return loaded, nil })
		require.NoError(t, err)
		clear(got)
		clear(loaded)
	}
	everywhere(t, replicas, "set", "value")
	everywhere(t, replicas, "fetched", "value")
}

func TestAnyKeyAndEmptyValues(t *testing.T) {
	replicas := newWorld(t).replicas()
	for _, key := range []string{"", "a b\n", "ключ", "\x00\xff", string(bytes.Repeat([]byte("k"), 10_000))} {
		everywhere(t, replicas, key, miss)
		require.NoError(t, replicas[0].Cache().Set(t.Context(), key, nil, 0))
		everywhere(t, replicas, key, "")
	}
}

func TestCacheStartsWithItsFirstUseAndThenOnAllReplicas(t *testing.T) {
	w := newWorld(t)
	replicas := w.replicas()
	copies := func() (n int) {
		for topic, channels := range testbed.Topics(t, w.Node(0).HTTP) {
			if strings.Contains(topic, "cache") {
				n += len(channels)
			}
		}
		return n
	}
	require.NoError(t, replicas[0].Handle("ping", func(context.Context, colony.Message) ([]byte, error) { return nil, nil }))
	_, err := replicas[1].Call(t.Context(), colony.Message{ContentType: "ping"})
	require.NoError(t, err)
	require.NotNil(t, replicas[0].Cache())
	require.Zero(t, copies())

	set(t, replicas[0], "k", "v")
	until(t, func() bool { return copies() == 3 })
	stop(t, replicas[0])
	everywhere(t, replicas[1:], "k", "v")
}

func TestFirstGetWaitsForTheCopy(t *testing.T) {
	w := newWorld(t)
	fill(t, w.replicas()[0], 5000)
	joiner := colony.NewService("shop", "", w.Lookupd()) // returns before it has connected
	defer stop(t, joiner)
	assert.Equal(t, 5000, held(t, joiner, 5000))
}

func TestErrorsNameTheirCause(t *testing.T) {
	s := newWorld(t).replica()
	ctx, cache := t.Context(), s.Cache()
	load := func(context.Context) ([]byte, error) { return nil, nil }
	fetch := func(ctx context.Context, ttl time.Duration, load func(context.Context) ([]byte, error)) error {
		_, err := cache.Fetch(ctx, "k", ttl, load)
		return err
	}
	assert.ErrorContains(t, cache.Set(ctx, "k", nil, -time.Second), "TTL is negative")
	assert.ErrorContains(t, fetch(ctx, -time.Second, load), "TTL is negative")
	assert.ErrorContains(t, fetch(ctx, 0, nil), "load function is nil")
	assert.ErrorContains(t, s.Invalidate(ctx, "", "k"), "content type is empty")
	assert.ErrorContains(t, s.Invalidate(ctx, "price", ""), "cache key is empty")

	set(t, s, "k", "v")
	assert.ErrorIs(t, cache.Delete(within(t, 0), "k"), context.DeadlineExceeded)
	assert.Equal(t, "v", get(t, s, "k"))

	stop(t, s)
	_, _, err := cache.Get(ctx, "k")
	assert.ErrorIs(t, err, colony.ErrClosed)
	assert.ErrorIs(t, cache.Set(ctx, "k", nil, 0), colony.ErrClosed)
	assert.ErrorIs(t, cache.Delete(ctx, "k"), colony.ErrClosed)
	assert.ErrorIs(t, fetch(ctx, 0, load), colony.ErrClosed)
	assert.ErrorIs(t, s.Invalidate(ctx, "price", "k"), colony.ErrClosed)
}

func TestMissingPermissionIsAnErrorToTheCaller(t *testing.T) {
	auth := testbed.NewAuthServer(t, map[string][]testbed.Authorization{"secret": {
		{Topic: ".*", Channels: []string{".*"}, Permissions: []string{"subscribe"}},
		{Topic: "^(roster|inbox)", Channels: []string{".*"}, Permissions: []string{"publish"}},
	}})
	s := newWorld(t, auth.Flag()).replica(func(c *colony.Config) { c.AuthSecret = "secret" })
	err := s.Cache().Set(t.Context(), "k", nil, 0)
	assert.ErrorContains(t, err, "E_UNAUTHORIZED")
	assert.NotErrorIs(t, err, context.DeadlineExceeded)
}
