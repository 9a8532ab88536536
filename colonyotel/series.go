package colonyotel

import (
	"sync"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/colonymq/colony"
)

// maxSeries bounds what is remembered, since a program may make up content types.
const maxSeries = 4096

// A series is what the spans and measurements of one operation on one content type share.
// It would take longer to make than a message takes to send.
type series struct {
	spanName string
	start    []trace.SpanStartOption
	attrs    []attribute.KeyValue
	measurement
}

// A measurement is a set of attributes, in the forms that instruments take.
type measurement struct {
	add    []metric.AddOption
	record []metric.RecordOption
}

func measure(attrs ...attribute.KeyValue) measurement {
	set := metric.WithAttributes(attrs...)
	return measurement{[]metric.AddOption{set}, []metric.RecordOption{set}}
}

type seriesKey struct {
	service, contentType string
	operation            colony.Operation
}

type seriesCache struct {
	mu    sync.RWMutex
	byKey map[seriesKey]*series
}

// get returns a series whose slices have no spare capacity, so that appending copies them.
func (c *seriesCache) get(key seriesKey) *series {
	c.mu.RLock()
	s := c.byKey[key]
	c.mu.RUnlock()
	if s != nil {
		return s
	}

	attrs := operationAttributes(key)
	s = &series{
		spanName: string(key.operation) + " " + text(key.contentType), attrs: attrs[:len(attrs):len(attrs)], measurement: measure(attrs...),
		start: []trace.SpanStartOption{trace.WithSpanKind(spanKind(key.operation)), trace.WithAttributes(attrs...)},
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byKey == nil || len(c.byKey) >= maxSeries {
		c.byKey = map[seriesKey]*series{}
	}
	c.byKey[key] = s
	return s
}
