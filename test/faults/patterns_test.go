package faults

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

// burst is enough separate messages to overflow a queue that has no memory.
const burst = 10

// patterns is two replicas and a client that use every way to communicate.
type patterns struct {
	t        *testing.T
	client   *instance
	replicas [2]*instance
	jobs     *journal // of both replicas
	news     [2]*journal
	letters  *journal
	round    int
}

func (w *world) patterns(settings ...setting) *patterns {
	p := &patterns{t: w.t, client: w.open("client", settings...), jobs: &journal{t: w.t}}
	p.letters = p.client.handle(colony.DeadLetters("app", "doomed"), nil)
	for i := range p.replicas {
		s := w.open("app", settings...)
		require.NoError(w.t, s.Handle("job", p.jobs.record(echo)))
		s.handle("doomed", alwaysFail, colony.Retry(1, 0))
		s.handle("count", counter(s, burst))
		s.consume("chat", func(_ context.Context, m colony.Message) ([]byte, error) {
			return nil, s.Emit(s.NewResponse(m, "chat", m.Payload))
		})
		p.replicas[i], p.news[i] = s, s.handle("news", echo, colony.Broadcast())
	}
	return p
}

// counter returns a handler that streams the numbers below n. The first 150
// travel alone, to fill nsqd's queues; the rest in groups, to save time.
func counter(s *instance, n int) colony.Func {
	return func(ctx context.Context, m colony.Message) ([]byte, error) {
		var group []colony.Message
		for i := range n {
			if group = append(group, s.NewResponse(m, "number", fmt.Append(nil, i))); i < 150 || len(group) == 100 {
				if err := s.Publish(ctx, group...); err != nil {
					return nil, err
				}
				group = nil
			}
		}
		return nil, s.Publish(ctx, group...)
	}
}

// check uses each pattern. Nothing is tried twice.
func (p *patterns) check() {
	p.t.Helper()
	p.round++
	ctx, tag := within(p.t, patience), fmt.Sprint("round ", p.round)
	p.checkEvents(tag)
	p.checkRequests(ctx, tag)
	p.checkCache(ctx, tag)
}

func (p *patterns) checkEvents(tag string) {
	want := []string{tag}
	var bare [][]byte // unlike events, these do not share an NSQ message
	for i := range burst {
		payload := fmt.Sprint(tag, " bare ", i)
		want, bare = append(want, payload), append(bare, []byte(payload))
	}
	p.client.publish(event("job", tag), event("news", tag), direct(event("news", tag+" direct"), p.replicas[1]), event("doomed", tag))
	require.NoError(p.t, p.client.PublishBare(p.t.Context(), "job", bare...))
	require.NoError(p.t, p.client.PublishBare(p.t.Context(), "news", bare...))
	eventually(p.t, func(t *assert.CollectT) {
		assert.Subset(t, p.jobs.attempts(), want, "unicast")
		assert.Subset(t, p.news[0].attempts(), want, "multicast")
		assert.Subset(t, p.news[1].attempts(), want, "multicast")
		assert.Contains(t, p.news[1].attempts(), tag+" direct")
		assert.Contains(t, p.letters.attempts(), tag, "dead letters")
	})
	assert.NotContains(p.t, p.news[0].attempts(), tag+" direct")
}

func (p *patterns) checkRequests(ctx context.Context, tag string) {
	t := p.t
	for _, m := range []colony.Message{event("job", tag), event("chat", tag), direct(event("job", tag), p.replicas[0])} {
		response, err := p.client.Call(ctx, m)
		require.NoError(t, err)
		require.Equal(t, tag, string(response.Payload))
	}

	var ids []string
	for m, err := range p.client.Gather(ctx, event("news", tag)) {
		require.NoError(t, err)
		ids = append(ids, m.FromID)
	}
	require.ElementsMatch(t, []string{p.replicas[0].ID, p.replicas[1].ID}, ids)

	next := 0
	for m, err := range p.client.Gather(ctx, event("count", tag)) {
		require.NoError(t, err)
		require.Equal(t, fmt.Sprint(next), string(m.Payload))
		next++
	}
	require.Equal(t, burst, next)
}

func (p *patterns) checkCache(ctx context.Context, tag string) {
	// A miss is always allowed, so only a cache that never shares again fails.
	eventually(p.t, func(t *assert.CollectT) {
		require.NoError(t, p.replicas[0].Cache().Set(ctx, "key", []byte(tag), 0))
		value, ok, err := p.replicas[1].Cache().Get(ctx, "key")
		require.NoError(t, err)
		require.True(t, ok, "a miss")
		assert.Equal(p.t, tag, string(value), "a stale value")

		query := event("job", tag)
		query.CacheKey, query.CacheTTL = tag, time.Minute
		response, err := p.client.Call(ctx, query)
		require.NoError(t, err)
		assert.True(t, response.CacheHit)
	})
}
