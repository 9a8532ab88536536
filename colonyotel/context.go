package colonyotel

import (
	"context"
	"maps"

	"go.opentelemetry.io/otel/propagation"

	"github.com/colonymq/colony"
)

var w3c = newFormat(propagation.TraceContext{}, propagation.Baggage{})

// A format is a way to put a context into a header.
type format struct {
	propagation.TextMapPropagator
	fields []string // the keys that it may set, which the propagator would list anew each time
}

func newFormat(propagators ...propagation.TextMapPropagator) format {
	p := propagation.NewCompositeTextMapPropagator(propagators...)
	return format{p, p.Fields()}
}

// Context returns ctx with the trace and baggage of a message that a Consume
// handler has taken. Spans started from it, and messages sent with it, become
// children of that message's "consume" span. If the message carries no context,
// the result is ctx.
func Context(ctx context.Context, m colony.Message) context.Context {
	return extract(ctx, w3c, m.Header)
}

// Attach returns m with the trace and baggage of ctx, for Emit and Request,
// which take no context. It leaves the original's Header as it is.
func Attach(ctx context.Context, m colony.Message) colony.Message {
	m.Header = inject(ctx, w3c, m.Header)
	return m
}

func extract(ctx context.Context, p format, header map[string]string) context.Context {
	return p.Extract(ctx, propagation.MapCarrier(header))
}

// inject returns a copy of header that carries ctx, and nothing of an earlier
// context: a forwarded message must not pair one trace with another's state.
func inject(ctx context.Context, p format, header map[string]string) map[string]string {
	next := make(map[string]string, len(header)+1)
	maps.Copy(next, header)
	for _, field := range p.fields {
		delete(next, field)
	}
	p.Inject(ctx, propagation.MapCarrier(next))
	return next
}
