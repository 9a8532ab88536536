// Honeybadger answers each bee of anteater once or twice, until Ctrl-C.
//
//	go run ./examples/honeybadger
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"math/rand/v2"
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
	s := colony.NewService("honeybadger", "", *lookupd)
	context.AfterFunc(ctx, func() { _ = s.Shutdown(context.Background()) })

	err := answerBees(s)
	if ctx.Err() != nil && errors.Is(err, colony.ErrClosed) {
		err = nil // Ctrl-C came while it waited for NSQ
	}
	// If Ctrl-C has started a Shutdown, this one waits for it.
	if err := errors.Join(err, s.Shutdown(context.Background())); err != nil {
		log.Fatal(err)
	}
}

func answerBees(s *colony.Service) error {
	return s.Consume("bees", func(bees <-chan colony.Message) error {
		for bee := range bees {
			fmt.Printf("stung by %q\n", bee.Payload)
			for _, remark := range []string{"ouch", "more honey"}[:1+rand.IntN(2)] {
				response := s.NewResponse(bee, "remarks", fmt.Appendf(nil, "%s: %s", bee.Payload, remark))
				if err := s.Emit(response); err != nil {
					return err // the bee will come again
				}
			}
		}
		return nil
	})
}
