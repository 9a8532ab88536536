package colonyotel_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonyotel"
	"github.com/colonymq/colony/colonytest"
)

const patience, poll = 30 * time.Second, 5 * time.Millisecond

// A rig is a cluster whose services report to exporters in memory.
type rig struct {
	t       *testing.T
	cluster *colonytest.Cluster
	options []colonyotel.Option
	tracer  trace.Tracer
	spans   *tracetest.InMemoryExporter
	metrics *sdkmetric.ManualReader
}

func newRig(t *testing.T, opts ...colonyotel.Option) *rig {
	r := &rig{t: t, cluster: colonytest.NewCluster(t), spans: tracetest.NewInMemoryExporter(), metrics: sdkmetric.NewManualReader()}
	traces := sdktrace.NewTracerProvider(sdktrace.WithSyncer(r.spans))
	r.tracer = traces.Tracer("test")
	r.options = append(opts, colonyotel.WithTracerProvider(traces),
		colonyotel.WithMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(r.metrics))))
	return r
}

// service has an Observer of its own, as it would in a process of its own.
func (r *rig) service(name string) *colony.Service {
	return r.cluster.Service(name, func(c *colony.Config) { c.Observer = colonyotel.New(r.options...) })
}

func (r *rig) await(n int) tracetest.SpanStubs {
	r.t.Helper()
	require.Eventually(r.t, func() bool { return len(r.spans.GetSpans()) >= n }, patience, poll, "waiting for %d spans", n)
	return r.spans.GetSpans()
}

// requireTrace checks that all spans are in one trace, and that these are their
// paths from its root.
func (r *rig) requireTrace(want ...string) tracetest.SpanStubs {
	r.t.Helper()
	spans := r.await(len(want))
	var paths []string
	for _, span := range spans {
		require.Equal(r.t, spans[0].SpanContext.TraceID(), span.SpanContext.TraceID(), span.Name)
		paths = append(paths, path(spans, span))
	}
	require.ElementsMatch(r.t, want, paths)
	return spans
}

func path(spans tracetest.SpanStubs, span tracetest.SpanStub) string {
	name := span.Name
	if service := attributes(span.Attributes)["colony.service"]; service != "" {
		name = service + ":" + name
	}
	if !span.Parent.IsValid() {
		return name
	}
	for _, parent := range spans {
		if parent.SpanContext.SpanID() == span.Parent.SpanID() {
			return path(spans, parent) + " > " + name
		}
	}
	return "unknown > " + name
}

func attributes(kvs []attribute.KeyValue) map[string]string {
	m := map[string]string{}
	for _, kv := range kvs {
		m[string(kv.Key)] = fmt.Sprint(kv.Value.AsInterface())
	}
	return m
}

func receive[T any](t *testing.T, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(patience):
		t.Fatal("nothing arrived")
	}
	return v
}

func echo(_ context.Context, m colony.Message) ([]byte, error) { return m.Payload, nil }
