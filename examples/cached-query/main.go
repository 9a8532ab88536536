// Cached-query asks a service with two replicas the same question twice. The
// second answer comes from their cache, whichever replica gets the request.
//
//	go run ./examples/cached-query
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/examples/internal/demo"
)

func main() {
	lookupd := flag.String("lookupd", "", "HTTP `address` of nsqlookupd (default: start NSQ in this process)")
	flag.Parse()
	demo.Main(*lookupd, func(ctx context.Context, lookupd string) error { return run(ctx, os.Stdout, lookupd) })
}

func run(ctx context.Context, out io.Writer, lookupd string) error {
	// The handler knows nothing of the cache.
	var runs atomic.Int64
	forecast := func(_ context.Context, m colony.Message) ([]byte, error) {
		runs.Add(1)
		return fmt.Appendf(nil, "rain in %s", m.Payload), nil
	}
	for range 2 {
		weather, err := colony.Open(ctx, colony.Config{Name: "weather", Lookupd: []string{lookupd}})
		if err != nil {
			return err
		}
		defer weather.Shutdown(context.Background()) //nolint:errcheck // it fails only if a handler hangs
		if err := weather.Handle("forecast", forecast); err != nil {
			return err
		}
	}

	client, err := colony.Open(ctx, colony.Config{Name: "picnic", Lookupd: []string{lookupd}})
	if err != nil {
		return err
	}
	defer client.Shutdown(context.Background()) //nolint:errcheck // it has no handlers

	for range 2 {
		// The key alone decides, so it holds all that the answer depends on.
		query := client.NewMessage("forecast", []byte("Bergen"))
		query.CacheKey, query.CacheTTL = "Bergen", time.Minute
		response, err := client.Call(ctx, query)
		if err != nil {
			return err
		}
		if response.CacheHit {
			fmt.Fprintf(out, "hit:  %q\n", response.Payload)
		} else {
			fmt.Fprintf(out, "miss: %q\n", response.Payload)
		}
	}
	fmt.Fprintln(out, "runs of the handler:", runs.Load())
	return nil
}
