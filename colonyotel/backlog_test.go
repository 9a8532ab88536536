package colonyotel_test

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

func TestTheWaitBeforeAFirstAttemptIsTimed(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	front, worker := r.service("front"), r.service("worker")
	require.NoError(t, worker.Handle("job", func(_ context.Context, m colony.Message) ([]byte, error) {
		if m.Attempt == 1 {
			return nil, errors.New("not yet")
		}
		return nil, nil
	}, colony.Retry(2, time.Millisecond)))
	require.NoError(t, worker.HandleBatch("row", 2, time.Millisecond, func(context.Context, []colony.Message) error { return nil }))
	now := time.Now()
	old := now.Add(-time.Hour)
	require.NoError(t, front.Publish(t.Context(),
		colony.Message{ContentType: "job", Time: old},
		colony.Message{ContentType: "row", Time: old, NotBefore: now}, // a delay is no wait
		colony.Message{ContentType: "row", Time: now.Add(time.Hour)},  // as from a clock that is ahead
		colony.Message{ContentType: "note", Time: old}))
	require.NoError(t, worker.Consume("note", func(notes <-chan colony.Message) error {
		receive(t, notes)
		return nil
	}))

	r.requireCount(2, "messaging.client.consumed.messages", destination, "job")
	for contentType, want := range map[string]struct{ count, seconds int64 }{"job": {1, 3600}, "row": {2, 0}, "note": {1, 3600}} {
		r.requireCount(want.count, "colony.wait.duration", "colony.service", "worker", destination, contentType)
		_, sum := r.read(t, "colony.wait.duration", destination, contentType)
		assert.InDelta(t, want.seconds, sum, 2*patience.Seconds(), contentType)
	}
}

func TestOneReplicaReportsTheBacklogInEvents(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	front := r.service("front")
	replicas := []*colony.Service{r.service("worker"), r.service("worker")}
	for _, s := range replicas {
		require.NoError(t, s.Handle("job", func(context.Context, colony.Message) ([]byte, error) {
			return nil, colony.Permanent(errors.New("declined"))
		}))
	}
	job := colony.Message{ContentType: "job"}
	require.NoError(t, front.Publish(t.Context(), colony.Message{ContentType: "job", ToName: "worker"}))
	r.requireCount(1, "colony.dead_letters")
	for _, nsqd := range r.cluster.NSQD() {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+nsqd+"/channel/pause?topic=job&channel=worker", nil)
		require.NoError(t, err)
		req.Close = true
		resp, err := http.DefaultClient.Do(req)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
	}
	require.NoError(t, front.Publish(t.Context(), slices.Repeat([]colony.Message{job}, 3000)...))

	// read adds up the replicas' points.
	r.requireCount(1, "colony.paused", "colony.service", "worker", destination, "job")
	r.requireCount(1, "colony.backlog.messages", "colony.state", "dead")
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		waiting, _ := r.read(t, "colony.backlog.messages", "colony.state", "waiting", destination, "job")
		assert.InEpsilon(t, 3000, waiting, 0.1)
		_, age := r.read(t, "colony.backlog.age", destination, "job")
		assert.Positive(t, age)
		assert.Less(t, age, 4*patience.Seconds())
	}, patience, poll)

	for _, s := range replicas {
		require.NoError(t, s.Shutdown(t.Context()))
	}
	r.requireCount(0, "colony.backlog.messages")
}
