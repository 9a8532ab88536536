// Messaging starts three replicas of one service, and shows the four ways to
// reach them and the cache that they share.
//
//	go run ./examples/messaging                          # with its own NSQ
//	go run ./examples/messaging -lookupd 127.0.0.1:4161  # on a running cluster
//	go run ./examples/messaging -http :8080              # as web pages
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/examples/internal/demo"
)

func main() {
	lookupd := flag.String("lookupd", "", "HTTP `address` of nsqlookupd (default: start NSQ in this process)")
	addr := flag.String("http", "", "serve web pages at this `address`, such as :8080; without a host, on loopback")
	flag.Parse()
	demo.Main(*lookupd, func(ctx context.Context, lookupd string) error { return run(ctx, os.Stdout, lookupd, *addr) })
}

func run(ctx context.Context, out io.Writer, lookupd, addr string) error {
	for _, id := range []string{"replica-1", "replica-2", "replica-3"} {
		s, err := colony.Open(ctx, colony.Config{Name: service, ID: id, Lookupd: []string{lookupd}})
		if err != nil {
			return err
		}
		defer s.Shutdown(context.Background()) //nolint:errcheck // it fails only if a handler hangs
		if err := handle(s); err != nil {
			return err
		}
	}

	s, err := colony.Open(ctx, colony.Config{Name: "front", Lookupd: []string{lookupd}})
	if err != nil {
		return err
	}
	defer s.Shutdown(context.Background()) //nolint:errcheck // it has no handlers

	if addr != "" {
		return demo.Serve(ctx, out, addr, "/home", front{s}.pages())
	}
	return front{s}.print(ctx, out)
}

func (f front) print(ctx context.Context, out io.Writer) error {
	patterns, err := f.patterns(ctx)
	if err != nil {
		return err
	}
	for _, p := range patterns {
		fmt.Fprintf(out, "%-17s answered by %s\n", p.Name, strings.Join(p.Instances, ", "))
	}

	for _, step := range []struct {
		contentType, instance string
		entry                 entry
	}{
		{cacheStore, "replica-1", entry{Key: "queen", Value: "Beatrice"}},
		{cacheLoad, "replica-3", entry{Key: "queen"}},
		{cacheLoad, "replica-2", entry{Key: "king"}},
	} {
		e, err := f.cache(ctx, step.contentType, step.instance, step.entry)
		if err != nil {
			return err
		}
		result := "is a miss"
		if e.Found {
			result = fmt.Sprintf("= %q", e.Value)
		}
		fmt.Fprintf(out, "%-17s at %s: %q %s\n", step.contentType, e.Instance, e.Key, result)
	}
	return nil
}
