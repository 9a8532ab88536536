package colonyotel_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonyotel"
)

// read adds up the points of a metric that have the given keys and values. For
// a counter or a gauge, count has a whole value and sum any other.
func (r *rig) read(t require.TestingT, name string, pairs ...string) (count int64, sum float64) {
	var all metricdata.ResourceMetrics
	require.NoError(t, r.metrics.Collect(context.Background(), &all))
	matches := func(set attribute.Set) bool {
		have := attributes(set.ToSlice())
		for i := 0; i < len(pairs); i += 2 {
			if have[pairs[i]] != pairs[i+1] {
				return false
			}
		}
		return true
	}
	for _, scope := range all.ScopeMetrics {
		for _, m := range scope.Metrics {
			if m.Name != name {
				continue
			}
			switch data := m.Data.(type) {
			case metricdata.Sum[int64]:
				for _, p := range data.DataPoints {
					if matches(p.Attributes) {
						count += p.Value
					}
				}
			case metricdata.Gauge[int64]:
				for _, p := range data.DataPoints {
					if matches(p.Attributes) {
						count += p.Value
					}
				}
			case metricdata.Gauge[float64]:
				for _, p := range data.DataPoints {
					if matches(p.Attributes) {
						sum += p.Value
					}
				}
			case metricdata.Histogram[float64]:
				for _, p := range data.DataPoints {
					if matches(p.Attributes) {
						count, sum = count+int64(p.Count), sum+p.Sum
					}
				}
			}
		}
	}
	return count, sum
}

func (r *rig) requireCount(want int64, name string, pairs ...string) {
	r.t.Helper()
	require.EventuallyWithT(r.t, func(t *assert.CollectT) {
		count, _ := r.read(t, name, pairs...)
		assert.Equal(t, want, count, "%s %q", name, pairs)
	}, patience, poll)
}

const destination, operation = "messaging.destination.name", "messaging.operation.name"

func TestMessagesAreCountedAndTimed(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	front, worker := r.service("front"), r.service("worker")
	const work = 20 * time.Millisecond
	require.NoError(t, worker.Handle("job", func(context.Context, colony.Message) ([]byte, error) {
		time.Sleep(work)
		return nil, nil
	}))
	job := colony.Message{ContentType: "job"}
	require.NoError(t, front.Publish(t.Context(), job, job, job, colony.Message{ContentType: "note"}))
	_, err := front.Call(t.Context(), job)
	require.NoError(t, err)
	require.NoError(t, worker.Consume("note", func(notes <-chan colony.Message) error {
		receive(t, notes)
		return nil
	}))

	r.requireCount(3, "messaging.client.sent.messages", "colony.service", "front", operation, "publish", destination, "job", "error.type", "")
	r.requireCount(1, "messaging.client.sent.messages", operation, "call", "messaging.system.name", "nsq")
	r.requireCount(4, "messaging.client.consumed.messages", "messaging.consumer.group.name", "worker", operation, "handle")
	r.requireCount(1, "messaging.client.consumed.messages", operation, "consume", destination, "note")
	r.requireCount(4, "messaging.process.duration", destination, "job")
	r.requireCount(1, "messaging.client.operation.duration", operation, "call")

	_, handling := r.read(t, "messaging.process.duration")
	assert.GreaterOrEqual(t, handling, 4*work.Seconds())
	_, calling := r.read(t, "messaging.client.operation.duration", operation, "call")
	assert.GreaterOrEqual(t, calling, work.Seconds())
	assert.Less(t, calling, 1000*work.Seconds(), "the unit is the second")
}

func TestErrorsAreCountedByClass(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	s := r.service("shop")
	for class, f := range map[string]colony.Func{
		"sold_out":      func(context.Context, colony.Message) ([]byte, error) { return nil, &colony.Error{Code: "sold_out"} },
		"_OTHER":        func(context.Context, colony.Message) ([]byte, error) { return nil, errors.New("order 17 failed") },
		"panic":         func(context.Context, colony.Message) ([]byte, error) { panic("on purpose") },
		"too_large":     func(context.Context, colony.Message) ([]byte, error) { return make([]byte, 64<<20+1), nil },
		"no_responders": nil,
	} {
		if f != nil {
			require.NoError(t, s.Handle(class, f))
		}
		_, err := s.Call(t.Context(), s.NewMessage(class, nil))
		require.Error(t, err)
		r.requireCount(1, "messaging.client.operation.duration", destination, class, "error.type", class)
	}
	r.requireCount(1, "messaging.process.duration", "error.type", "panic")

	expired, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	require.Error(t, s.Publish(expired, s.NewMessage("late", nil)))
	r.requireCount(1, "messaging.client.operation.duration", "error.type", "timeout")
}

func TestAMessageThatNeverLeftIsNotCountedAsSent(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	s, huge := r.service("shop"), make([]byte, 2<<20)
	require.NoError(t, s.Handle("dump", func(context.Context, colony.Message) ([]byte, error) { return nil, colony.ErrTooLarge }))
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()

	unsent, oversize := s.NewMessage("unsent", nil), s.NewMessage("unsent", huge)
	require.ErrorIs(t, s.Publish(cancelled, unsent), context.Canceled)
	require.ErrorIs(t, s.Publish(t.Context(), s.NewMessage("first", nil), oversize, unsent), colony.ErrTooLarge)
	require.ErrorIs(t, s.Request(oversize, func(<-chan colony.Message) error { return nil }), colony.ErrTooLarge)
	_, err := s.Call(t.Context(), unsent)
	require.ErrorIs(t, err, colony.ErrNoResponders)
	for _, err := range s.Gather(t.Context(), unsent) {
		require.ErrorIs(t, err, colony.ErrNoResponders)
	}
	_, err = s.Call(t.Context(), s.NewMessage("dump", nil))
	require.ErrorIs(t, err, colony.ErrTooLarge)

	r.requireCount(6, "messaging.client.operation.duration", destination, "unsent")
	r.requireCount(0, "messaging.client.sent.messages", destination, "unsent")
	r.requireCount(1, "messaging.client.sent.messages", destination, "first")
	r.requireCount(1, "messaging.client.sent.messages", destination, "dump", "error.type", "too_large")
}

func TestRetriesAndDeadLettersAreCounted(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	s := r.service("mail")
	fail := func(context.Context, colony.Message) ([]byte, error) { return nil, errors.New("busy") }
	require.NoError(t, s.Handle("letter", fail, colony.Retry(3, time.Millisecond)))
	require.NoError(t, s.Emit(s.NewMessage("letter", nil)))

	r.requireCount(1, "colony.dead_letters", "colony.service", "mail", destination, "letter")
	r.requireCount(2, "colony.retries", "colony.service", "mail", destination, "letter")
}

func TestCacheLookupsAreCounted(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	s := r.service("prices")
	require.NoError(t, s.Handle("price", echo))
	require.NoError(t, s.Cache().Set(t.Context(), "known", nil, 0))
	for _, key := range []string{"known", "unknown", "unknown"} {
		_, _, err := s.Cache().Get(t.Context(), key)
		require.NoError(t, err)
		_, err = s.Call(t.Context(), colony.Message{ContentType: "price", Payload: []byte("3"), CacheKey: "wax", CacheTTL: time.Minute})
		require.NoError(t, err)
	}

	r.requireCount(1, "colony.cache.hits", destination, "")
	r.requireCount(2, "colony.cache.misses", destination, "")
	r.requireCount(2, "colony.cache.hits", destination, "price")
	r.requireCount(1, "colony.cache.misses", destination, "price")
}

func TestDropsAreCountedUnderNamesThatAreValidUTF8(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	colonyotel.New(r.options...).Count("caf\xe9", colony.Dropped, "men\xfc", 7)
	r.requireCount(7, "colony.multicast.dropped", "colony.service", "caf\uFFFD", destination, "men\uFFFD")
}

func TestAMessageThatConsumeLeavesIsNotCounted(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	s, note := r.service("reader"), colony.Message{ContentType: "note"}
	require.NoError(t, s.Publish(t.Context(), note, note, note))
	require.NoError(t, s.Consume("note", func(notes <-chan colony.Message) error {
		receive(t, notes)
		r.requireCount(1, "messaging.client.consumed.messages") // by now the next is on offer
		return nil
	}))
	require.NoError(t, s.Shutdown(t.Context()))
	r.requireCount(1, "messaging.client.consumed.messages")
}
