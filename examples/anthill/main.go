// Anthill emits ants until Ctrl-C. Run it beside anteater and honeybadger, in any
// order, each in its own terminal:
//
//	go run ./cmd/colony up
//	go run ./examples/anthill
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
	"time"

	"github.com/colonymq/colony"
)

func main() {
	lookupd := flag.String("lookupd", "127.0.0.1:4161", "HTTP `address` of nsqlookupd")
	every := flag.Duration("every", time.Second, "the time between ants")
	flag.Parse()
	if *every <= 0 {
		log.Fatalf("-every must be positive, not %v", *every)
	}

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	s := colony.NewService("anthill", "", *lookupd)
	context.AfterFunc(ctx, func() { _ = s.Shutdown(context.Background()) })

	err := emitAnts(ctx, s, *every)
	if ctx.Err() != nil && errors.Is(err, colony.ErrClosed) {
		err = nil // Ctrl-C came while it waited for NSQ
	}
	// If Ctrl-C has started a Shutdown, this one waits for it.
	if err := errors.Join(err, s.Shutdown(context.Background())); err != nil {
		log.Fatal(err)
	}
}

func emitAnts(ctx context.Context, s *colony.Service, every time.Duration) error {
	if err := s.Announce("ants"); err != nil {
		return err
	}
	ticks := time.Tick(every)
	for n := 1; ; n++ {
		ant := s.NewMessage("ants", fmt.Appendf(nil, "ant %d", n))
		if err := s.Emit(ant); err != nil {
			return err
		}
		fmt.Printf("emitted %q\n", ant.Payload)

		select {
		case <-ticks:
		case <-ctx.Done():
			return nil
		}
	}
}
