package colonyotel

import (
	"context"
	"maps"
	"slices"
	"sync"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/metric/noop"

	"github.com/colonymq/colony"
)

const stateKey = attribute.Key("colony.state")

var _ colony.BacklogObserver = (*Observer)(nil)

// gauges report what each instance has last measured, so that a scrape never waits for nsqd.
type gauges struct {
	messages, paused metric.Int64ObservableGauge
	age              metric.Float64ObservableGauge

	mu     sync.Mutex
	latest map[instance][]colony.Backlog
}

type instance struct{ service, id string }

func newGauges(m metric.Meter) *gauges {
	gauge := func(name, unit, description string) metric.Int64ObservableGauge {
		g, err := m.Int64ObservableGauge(name, metric.WithUnit(unit), metric.WithDescription(description))
		return usable[metric.Int64ObservableGauge](g, err, noop.Int64ObservableGauge{})
	}
	age, err := m.Float64ObservableGauge("colony.backlog.age", metric.WithUnit("s"), metric.WithDescription("How long the oldest waiting event has waited."))
	g := &gauges{
		messages: gauge("colony.backlog.messages", "{message}", "Events that NSQ holds for a service."),
		paused:   gauge("colony.paused", "{handler}", "1 while an operator has a handler paused."),
		age:      usable[metric.Float64ObservableGauge](age, err, noop.Float64ObservableGauge{}),
		latest:   map[instance][]colony.Backlog{},
	}
	if _, err := m.RegisterCallback(g.observe, g.messages, g.paused, g.age); err != nil {
		otel.Handle(err)
	}
	return g
}

// Backlogs keeps an instance's latest measurement. Services call it; programs need not.
func (o *Observer) Backlogs(service, id string, backlogs []colony.Backlog) {
	g := o.gauges
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.latest[instance{service, id}] = slices.Clone(backlogs); len(backlogs) == 0 {
		delete(g.latest, instance{service, id})
	}
}

func (g *gauges) observe(_ context.Context, o metric.Observer) error {
	g.mu.Lock()
	latest := maps.Clone(g.latest)
	g.mu.Unlock()
	for from, backlogs := range latest {
		for _, b := range backlogs {
			attrs := func(more ...attribute.KeyValue) metric.ObserveOption {
				return metric.WithAttributes(append(serviceAttributes(from.service, b.ContentType), more...)...)
			}
			var paused int64
			if b.Paused {
				paused = 1
			}
			o.ObserveInt64(g.paused, paused, attrs())
			o.ObserveInt64(g.messages, int64(b.DeadLetters), attrs(stateKey.String("dead")))
			if !b.Multicast {
				o.ObserveInt64(g.messages, int64(b.Waiting), attrs(stateKey.String("waiting")))
				o.ObserveInt64(g.messages, int64(b.InFlight), attrs(stateKey.String("in_flight")))
				o.ObserveInt64(g.messages, int64(b.Deferred), attrs(stateKey.String("deferred")))
				o.ObserveFloat64(g.age, b.Age.Seconds(), attrs())
			}
		}
	}
	return nil
}
