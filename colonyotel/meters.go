package colonyotel

import (
	"context"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/semconv/v1.45.0/messagingconv"

	"github.com/colonymq/colony"
)

type meters struct {
	sent       messagingconv.ClientSentMessages
	consumed   messagingconv.ClientConsumedMessages
	operations messagingconv.ClientOperationDuration
	processing messagingconv.ProcessDuration
	counters   map[colony.Counter]metric.Int64Counter
}

func newMeters(m metric.Meter) meters {
	// In seconds. They start low, because a call often takes under a millisecond.
	buckets := metric.WithExplicitBucketBoundaries(
		.0001, .00025, .0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 30)
	counter := func(name, unit, description string) metric.Int64Counter {
		return usable(m.Int64Counter(name, metric.WithUnit(unit), metric.WithDescription(description)))
	}
	return meters{
		sent:       usable(messagingconv.NewClientSentMessages(m)),
		consumed:   usable(messagingconv.NewClientConsumedMessages(m)),
		operations: usable(messagingconv.NewClientOperationDuration(m, buckets)),
		processing: usable(messagingconv.NewProcessDuration(m, buckets)),
		counters: map[colony.Counter]metric.Int64Counter{
			colony.Retried:      counter("colony.retries", "{message}", "Events scheduled for another attempt."),
			colony.DeadLettered: counter("colony.dead_letters", "{message}", "Messages given up."),
			colony.Dropped:      counter("colony.multicast.dropped", "{bundle}", "NSQ messages that a multicast handler missed."),
			colony.CacheHits:    counter("colony.cache.hits", "{lookup}", "Lookups answered from the cache."),
			colony.CacheMisses:  counter("colony.cache.misses", "{lookup}", "Lookups that the cache could not answer."),
		},
	}
}

// usable reports an error in OpenTelemetry's way. A meter returns a working
// instrument beside it, and telemetry is no reason to stop a service.
func usable[T any](instrument T, err error) T {
	if err != nil {
		otel.Handle(err)
	}
	return instrument
}

func (m *meters) record(ctx context.Context, op colony.Operation, took time.Duration, attrs attribute.Set, err error) {
	switch op {
	case colony.Handling:
		m.consumed.AddSet(ctx, 1, attrs)
		m.processing.RecordSet(ctx, took.Seconds(), attrs)
	case colony.Consuming:
		if err == nil { // otherwise the handler never took it
			m.consumed.AddSet(ctx, 1, attrs)
		}
		m.operations.RecordSet(ctx, took.Seconds(), attrs)
	default:
		m.sent.AddSet(ctx, 1, attrs)
		m.operations.RecordSet(ctx, took.Seconds(), attrs)
	}
}
