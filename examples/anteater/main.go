// Anteater eats the ants of anthill until Ctrl-C. For each it sends a bee as a
// request, and prints what honeybadger answers. Start a second one, and the two
// share the ants.
//
//	go run ./examples/anteater
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/colonymq/colony"
)

func main() {
	lookupd := flag.String("lookupd", "127.0.0.1:4161", "HTTP `address` of nsqlookupd")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	s := colony.NewService("anteater", "", *lookupd)
	context.AfterFunc(ctx, func() { _ = s.Shutdown(context.Background()) })

	err := eatAnts(s)
	if ctx.Err() != nil && errors.Is(err, colony.ErrClosed) {
		err = nil // Ctrl-C came while it waited for NSQ
	}
	// If Ctrl-C has started a Shutdown, this one waits for it.
	if err := errors.Join(err, s.Shutdown(context.Background())); err != nil {
		log.Fatal(err)
	}
}

func eatAnts(s *colony.Service) error {
	if err := s.Announce("bees"); err != nil {
		return err
	}
	return s.Consume("ants", func(ants <-chan colony.Message) error {
		for ant := range ants {
			fmt.Printf("ate %q\n", ant.Payload)
			bee := s.NewMessage("bees", fmt.Appendf(nil, "bee for %s", ant.Payload))
			if err := s.Request(bee, printResponses); err != nil {
				return err // the ant will come again
			}
		}
		return nil
	})
}

// printResponses reads the responses to one bee. Its channel closes after 30 s of
// silence, or at Shutdown.
func printResponses(responses <-chan colony.Message) error {
	for m := range responses {
		if m.Err != nil {
			return m.Err
		}
		fmt.Printf("%q says %q\n", m.FromName, m.Payload)
	}
	return nil
}
