package colonyotel_test

import (
	"context"
	"log"

	"go.opentelemetry.io/otel"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonyotel"
)

// A Consume handler carries on the trace of each message that it takes.
func ExampleContext() {
	s, err := colony.Open(context.Background(), colony.Config{Name: "anteater", Observer: colonyotel.New()})
	if err != nil {
		log.Fatal(err)
	}
	log.Print(s.Consume("ants", func(ants <-chan colony.Message) error {
		for ant := range ants {
			ctx, span := otel.Tracer("anteater").Start(colonyotel.Context(context.Background(), ant), "chew")
			err := s.Emit(colonyotel.Attach(ctx, s.NewMessage("crumbs", ant.Payload)))
			span.End()
			if err != nil {
				return err
			}
		}
		return nil
	}))
}
