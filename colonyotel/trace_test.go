package colonyotel_test

import (
	"context"
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonyotel"
)

func TestOneTraceCrossesThreeServices(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	front, orders, prices := r.service("front"), r.service("orders"), r.service("prices")
	require.NoError(t, prices.Handle("price", func(ctx context.Context, _ colony.Message) ([]byte, error) {
		_, span := r.tracer.Start(ctx, "select")
		span.End()
		return []byte("3"), nil
	}))
	require.NoError(t, orders.Handle("order", func(ctx context.Context, _ colony.Message) ([]byte, error) {
		_, err := orders.Call(ctx, orders.NewMessage("price", nil))
		return nil, err
	}))

	ctx, root := r.tracer.Start(t.Context(), "POST")
	order := front.NewMessage("order", []byte("honey"))
	require.NoError(t, front.Publish(ctx, order))
	root.End()

	spans := r.requireTrace(
		"POST",
		"POST > front:publish order",
		"POST > front:publish order > orders:handle order",
		"POST > front:publish order > orders:handle order > orders:call price",
		"POST > front:publish order > orders:handle order > orders:call price > prices:handle price",
		"POST > front:publish order > orders:handle order > orders:call price > prices:handle price > select",
	)
	for _, span := range spans {
		switch span.Name {
		case "publish order":
			assert.Equal(t, trace.SpanKindProducer, span.SpanKind)
		case "handle order":
			assert.Equal(t, trace.SpanKindConsumer, span.SpanKind)
			assert.True(t, span.Parent.IsRemote())
			assert.Equal(t, map[string]string{
				"messaging.system.name":         "nsq",
				"messaging.operation.name":      "handle",
				"messaging.operation.type":      "process",
				"messaging.destination.name":    "order",
				"messaging.consumer.group.name": "orders",
				"messaging.message.id":          order.MessageID,
				"messaging.message.body.size":   "5",
				"colony.service":                "orders",
				"colony.attempt":                "1",
			}, attributes(span.Attributes))
		}
	}
}

func TestReceivingSpansHaveTheirKindAndLinkToTheSender(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	s := r.service("shop")
	require.NoError(t, s.Handle("handled", echo))
	require.NoError(t, s.Handle("bare", echo))
	require.NoError(t, s.Publish(t.Context(), s.NewMessage("handled", nil), s.NewMessage("consumed", nil)))
	require.NoError(t, s.PublishBare(t.Context(), "bare", []byte("x")))
	require.NoError(t, s.Consume("consumed", func(ms <-chan colony.Message) error {
		receive(t, ms)
		return nil
	}))

	spans := map[string]tracetest.SpanStub{}
	for _, span := range r.await(5) {
		spans[span.Name] = span
	}
	for name, want := range map[string]struct {
		kind   trace.SpanKind
		sender string
	}{
		"handle handled":   {trace.SpanKindConsumer, "publish handled"},
		"consume consumed": {trace.SpanKindClient, "publish consumed"},
	} {
		assert.Equal(t, want.kind, spans[name].SpanKind, name)
		require.Len(t, spans[name].Links, 1, name)
		assert.Equal(t, spans[want.sender].SpanContext.WithRemote(true), spans[name].Links[0].SpanContext, name)
	}
	assert.Empty(t, spans["handle bare"].Links)
}

func TestGatherHasAChildForEachReplica(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	for range 2 {
		require.NoError(t, r.service("shard").Handle("search", echo, colony.Broadcast()))
	}
	for _, err := range r.service("front").Gather(t.Context(), colony.Message{ContentType: "search", Payload: []byte("x")}) {
		require.NoError(t, err)
	}
	r.requireTrace("front:gather search", "front:gather search > shard:handle search", "front:gather search > shard:handle search")
}

func TestRetriesAndTheDeadLetterStayInTheTrace(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	mail, dead := r.service("mail"), colony.DeadLetters("mail", "letter")
	fail := func(context.Context, colony.Message) ([]byte, error) { return nil, errors.New("busy") }
	require.NoError(t, mail.Handle("letter", fail, colony.Retry(2, time.Millisecond)))
	require.NoError(t, r.service("support").Handle(dead, echo))
	require.NoError(t, r.service("front").Emit(colony.Message{ContentType: "letter"}))

	spans := r.requireTrace(
		"front:publish letter",
		"front:publish letter > mail:handle letter",
		"front:publish letter > mail:handle letter",
		"front:publish letter > support:handle "+dead,
	)
	id, attempt := attributes(spans[0].Attributes)["messaging.message.id"], 0
	require.NotEmpty(t, id)
	for _, span := range spans {
		assert.Equal(t, id, attributes(span.Attributes)["messaging.message.id"], span.Name)
		if span.Name == "handle letter" {
			attempt++
			assert.Equal(t, sdktrace.Status{Code: codes.Error, Description: "busy"}, span.Status)
			assert.Equal(t, strconv.Itoa(attempt), attributes(span.Attributes)["colony.attempt"])
		}
	}
}

// renamed carries W3C's traceparent under another key, and nothing else.
type renamed struct{}

func (renamed) Fields() []string { return []string{"x-trace"} }

func (renamed) Inject(ctx context.Context, c propagation.TextMapCarrier) {
	w3c := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, w3c)
	c.Set("x-trace", w3c["traceparent"])
}

func (renamed) Extract(ctx context.Context, c propagation.TextMapCarrier) context.Context {
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{"traceparent": c.Get("x-trace")})
}

func TestTheChannelAPICarriesOnATrace(t *testing.T) {
	t.Parallel()
	for name, propagator := range map[string]propagation.TextMapPropagator{"W3C": nil, "another propagator": renamed{}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, colonyotel.WithPropagator(propagator))
			hill, eater, badger := r.service("hill"), r.service("eater"), r.service("badger")
			require.NoError(t, badger.Handle("bees", echo))
			require.NoError(t, badger.Handle("crumbs", echo))
			require.NoError(t, hill.Emit(hill.NewMessage("ants", nil)))

			require.NoError(t, eater.Consume("ants", func(ants <-chan colony.Message) error {
				ant := receive(t, ants)
				ctx, span := r.tracer.Start(colonyotel.Context(t.Context(), ant), "chew")
				defer span.End()
				bee := colonyotel.Attach(ctx, eater.NewMessage("bees", nil))
				ant.ContentType = "crumbs" // forwarded, with its header
				return errors.Join(eater.Request(bee, func(<-chan colony.Message) error { return nil }), eater.Emit(ant))
			}))

			const consumed = "hill:publish ants > eater:consume ants"
			r.requireTrace(
				"hill:publish ants",
				consumed,
				consumed+" > chew",
				consumed+" > chew > eater:request bees",
				consumed+" > chew > eater:request bees > badger:handle bees",
				consumed+" > eater:publish crumbs",
				consumed+" > eater:publish crumbs > badger:handle crumbs",
			)
		})
	}
}

func TestTheContextTravelsAsW3CInACopyOfTheHeader(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	headers := make(chan map[string]string, 1)
	require.NoError(t, r.cluster.Service("unobserved").Handle("ping", func(_ context.Context, m colony.Message) ([]byte, error) {
		headers <- m.Header
		return nil, nil
	}))
	tenant, err := baggage.Parse("tenant=acme")
	require.NoError(t, err)
	ctx, root := r.tracer.Start(baggage.ContextWithBaggage(t.Context(), tenant), "root")
	defer root.End()

	header := map[string]string{"mine": "kept", "tracestate": "of=another-trace"}
	require.NoError(t, r.service("front").Publish(ctx, colony.Message{ContentType: "ping", Header: header}))

	sent := r.await(1)[0].SpanContext
	assert.Equal(t, map[string]string{
		"mine":        "kept",
		"baggage":     "tenant=acme",
		"traceparent": "00-" + sent.TraceID().String() + "-" + sent.SpanID().String() + "-01",
	}, receive(t, headers))
	assert.Equal(t, map[string]string{"mine": "kept", "tracestate": "of=another-trace"}, header)
}

func TestAMalformedContextStartsANewTrace(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	require.NoError(t, r.service("echo").Handle("ping", echo))
	_, err := r.cluster.Service("unobserved").Call(t.Context(), colony.Message{ContentType: "ping", Header: map[string]string{"traceparent": "junk"}})
	require.NoError(t, err)
	r.requireTrace("echo:handle ping")
}

func TestAnObservedHandlerKeepsTheCallersDeadline(t *testing.T) {
	t.Parallel()
	s := newRig(t).service("clock")
	require.NoError(t, s.Handle("deadline", colony.JSON(func(ctx context.Context, _ any) (time.Time, error) {
		deadline, _ := ctx.Deadline()
		return deadline, nil
	})))
	want := time.Now().Add(time.Hour)
	ctx, cancel := context.WithDeadline(t.Context(), want)
	defer cancel()
	got, err := colony.CallJSON[time.Time](ctx, s, "deadline", nil)
	require.NoError(t, err)
	assert.WithinDuration(t, want, got, time.Second)
}

// Not parallel, because it sets the global provider.
func TestWithoutOptionsTheGlobalProviderGetsTheSpans(t *testing.T) {
	r := newRig(t)
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSyncer(r.spans)))
	s := r.cluster.Service("echo", func(c *colony.Config) { c.Observer = colonyotel.New() })

	require.NoError(t, s.Handle("ping", echo))
	_, err := s.Call(t.Context(), s.NewMessage("ping", nil))
	require.NoError(t, err)
	r.requireTrace("echo:call ping", "echo:call ping > echo:handle ping")
}
