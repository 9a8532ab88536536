package colonyotel

import (
	"cmp"
	"context"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/outbox"
)

type meters struct {
	sent       metric.Int64Counter
	consumed   metric.Int64Counter
	operations metric.Float64Histogram
	processing metric.Float64Histogram
	waiting    metric.Float64Histogram
	counters   map[colony.Counter]metric.Int64Counter
}

func newMeters(m metric.Meter) meters {
	// In seconds. They start low, because a call often takes under a millisecond.
	runs := []float64{.0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30}
	// A backlog can be hours old.
	waits := []float64{.001, .005, .025, .1, .5, 1, 5, 15, 30, 60, 300, 900, 3600, 6 * 3600, 24 * 3600}
	counter := func(name, unit, description string) metric.Int64Counter {
		c, err := m.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description))
		return usable[metric.Int64Counter](c, err, noop.Int64Counter{})
	}
	histogram := func(name, description string, buckets []float64) metric.Float64Histogram {
		h, err := m.Float64Histogram(name, metric.WithUnit("s"), metric.WithDescription(description), metric.WithExplicitBucketBoundaries(buckets...))
		return usable[metric.Float64Histogram](h, err, noop.Float64Histogram{})
	}
	return meters{
		sent:       counter("messaging.client.sent.messages", "{message}", "Number of messages producer attempted to send to the broker."),
		consumed:   counter("messaging.client.consumed.messages", "{message}", "Number of messages that were delivered to the application."),
		operations: histogram("messaging.client.operation.duration", "Duration of messaging operation initiated by a producer or consumer client.", runs),
		processing: histogram("messaging.process.duration", "Duration of processing operation.", runs),
		waiting:    histogram("colony.wait.duration", "How long a message waited before its first attempt began.", waits),
		counters: map[colony.Counter]metric.Int64Counter{
			colony.Retried:      counter("colony.retries", "{message}", "Events scheduled for another attempt."),
			colony.DeadLettered: counter("colony.dead_letters", "{message}", "Messages given up."),
			colony.SingleCopy:   counter("colony.single_copy", "{message}", "Events written to one nsqd where two were called for."),
			colony.Shed:         counter("colony.shed", "{message}", "Requests that did not start, because they could not have finished in time."),
			colony.Dropped:      counter("colony.multicast.dropped", "{message}", "Multicast and direct messages that did not reach their instance."),
			colony.CacheHits:    counter("colony.cache.hits", "{lookup}", "Lookups answered from the cache."),
			colony.CacheMisses:  counter("colony.cache.misses", "{lookup}", "Lookups that the cache could not answer."),
		},
	}
}

// usable reports an error in OpenTelemetry's way, because telemetry is no reason
// to stop a service. A meter usually returns a working instrument beside the
// error. If it returns none, usable returns the fallback.
func usable[T comparable](instrument T, err error, fallback T) T {
	if err != nil {
		otel.Handle(err)
	}
	return cmp.Or(instrument, fallback)
}

// waited records the time from when a message was ready, unless that is zero.
func (m *meters) waited(ctx context.Context, ready, began time.Time, attrs measurement) {
	if !ready.IsZero() { // the sender's clock may be ahead
		m.waiting.Record(ctx, max(began.Sub(ready), 0).Seconds(), attrs.record...)
	}
}

func (m *meters) record(ctx context.Context, op colony.Operation, took time.Duration, attrs measurement, err error) {
	switch op {
	case colony.Handling:
		m.consumed.Add(ctx, 1, attrs.add...)
		m.processing.Record(ctx, took.Seconds(), attrs.record...)
	case colony.Consuming:
		if err == nil { // otherwise the handler never took it
			m.consumed.Add(ctx, 1, attrs.add...)
		}
		m.operations.Record(ctx, took.Seconds(), attrs.record...)
	default:
		if _, unsent := err.(outbox.Unsent); !unsent { //nolint:errorlint // only the outermost error speaks of this message
			m.sent.Add(ctx, 1, attrs.add...)
		}
		m.operations.Record(ctx, took.Seconds(), attrs.record...)
	}
}
