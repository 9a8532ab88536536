// Package colonyotel gives colony services OpenTelemetry traces and metrics:
//
//	s, err := colony.Open(ctx, colony.Config{Name: "orders", Observer: colonyotel.New()})
//
// A trace follows a message from service to service, and through its retries,
// as W3C trace context and baggage in Message.Header. A function given to Handle
// finds its span in its context. The channel API has no contexts, so there
// [Context] takes one out of a message and [Attach] puts one in.
//
// Spans, metrics and attributes are named by OpenTelemetry's conventions for
// messaging. What those do not cover starts with "colony.".
package colonyotel

import (
	"context"
	"fmt"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/colonymq/colony"
)

const scope = "github.com/colonymq/colony/colonyotel"

// An Option adjusts [New]. One that is given nil keeps the default.
type Option func(*options)

type options struct {
	traces     trace.TracerProvider
	metrics    metric.MeterProvider
	propagator propagation.TextMapPropagator
}

// WithTracerProvider sets where spans go. The default is the global provider.
func WithTracerProvider(p trace.TracerProvider) Option { return func(o *options) { o.traces = p } }

// WithMeterProvider sets where metrics go. The default is the global provider.
func WithMeterProvider(p metric.MeterProvider) Option { return func(o *options) { o.metrics = p } }

// WithPropagator sets the form in which a context travels in Message.Header.
// The default is W3C trace context and baggage, and not the global propagator,
// which carries nothing until it is set.
func WithPropagator(p propagation.TextMapPropagator) Option {
	return func(o *options) { o.propagator = p }
}

// An Observer turns what services do into spans and metrics. Any number of
// services may share one.
type Observer struct {
	tracer trace.Tracer
	meters meters
	series seriesCache
	gauges *gauges
	// remote is the form of a context between services. local adds W3C's to it,
	// which lets Context and Attach work without knowing the Observer.
	remote, local format
}

var _ colony.Observer = (*Observer)(nil)

// New returns an Observer for colony.Config. The global providers may be set
// before or after.
func New(opts ...Option) *Observer {
	var c options
	for _, opt := range opts {
		if opt != nil {
			opt(&c)
		}
	}
	if c.traces == nil {
		c.traces = otel.GetTracerProvider()
	}
	if c.metrics == nil {
		c.metrics = otel.GetMeterProvider()
	}
	meter := c.metrics.Meter(scope, metric.WithSchemaURL(schemaURL))
	o := &Observer{
		tracer: c.traces.Tracer(scope, trace.WithSchemaURL(schemaURL)),
		meters: newMeters(meter), gauges: newGauges(meter),
		remote: w3c, local: w3c,
	}
	if c.propagator != nil {
		o.remote, o.local = newFormat(c.propagator), newFormat(c.propagator, w3c)
	}
	return o
}

// Begin starts the span of an operation. Services call it; programs need not.
func (o *Observer) Begin(ctx context.Context, a colony.Activity) (context.Context, map[string]string, func(error)) {
	header, form := a.Message.Header, o.remote
	s := o.series.get(seriesKey{a.Service, a.Message.ContentType, a.Operation})
	options := s.start
	switch {
	case receives(a.Operation):
		ctx, form = extract(ctx, o.remote, header), o.local
		if sender := trace.SpanContextFromContext(ctx); sender.IsValid() {
			options = append(options, trace.WithLinks(trace.Link{SpanContext: sender}))
		}
	case !trace.SpanContextFromContext(ctx).IsValid():
		ctx = extract(ctx, o.local, header) // it is being forwarded, or has been through Attach
	}

	ctx, span := o.tracer.Start(ctx, s.spanName, options...)
	if span.IsRecording() {
		span.SetAttributes(messageAttributes(a)...)
	}

	start, op, ready := time.Now(), a.Operation, readyAt(a)
	if op == colony.Handling {
		o.meters.waited(ctx, ready, start, s.measurement)
	}
	return ctx, inject(ctx, form, header), func(err error) {
		if op == colony.Consuming && err == nil {
			o.meters.waited(ctx, ready, time.Now(), s.measurement)
		}
		attrs := s.measurement
		if err != nil {
			class := errorTypeKey.String(errorType(err))
			attrs = measure(append(s.attrs, class)...)
			span.SetAttributes(class)
			span.SetStatus(codes.Error, text(fmt.Sprint(err))) // fmt survives an Error method that panics
		}
		o.meters.record(ctx, op, time.Since(start), attrs, err)
		span.End()
	}
}

// readyAt returns when a message could first have run. It is zero for a retry, whose time
// includes the earlier attempts and their delays.
func readyAt(a colony.Activity) time.Time {
	switch m := &a.Message; {
	case m.Attempt != 1:
		return time.Time{}
	case m.NotBefore.After(m.Time):
		return m.NotBefore
	default:
		return m.Time
	}
}

// Count adds to a counter. Services call it; programs need not.
func (o *Observer) Count(service string, c colony.Counter, contentType string, n int) {
	if counter, ok := o.meters.counters[c]; ok {
		counter.Add(context.Background(), int64(n), metric.WithAttributes(serviceAttributes(service, contentType)...))
	}
}

// spanKind follows the operation's type. A sending span is a producer because its
// context is the one that travels with the message.
func spanKind(op colony.Operation) trace.SpanKind {
	switch op {
	case colony.Handling:
		return trace.SpanKindConsumer
	case colony.Consuming:
		return trace.SpanKindClient
	default:
		return trace.SpanKindProducer
	}
}

func receives(op colony.Operation) bool { return op == colony.Handling || op == colony.Consuming }
