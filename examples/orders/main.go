// Orders is a small pipeline that loses no order:
//
//	                       books (in batches)
//	                         ↑
//	POST /orders → front → orders (three replicas) → mail (flaky)
//	                         ↕ cached query            ↓ dead letters
//	                       prices                    support
//
// The services share one process here, but talk only through NSQ. Each order
// ends as one printed line: mailed, or left to support.
//
//	go -C examples/orders run . -roll 5s
//	curl -d '{"item":"honey","quantity":2,"email":"ada@example.com"}' 127.0.0.1:8080/orders
//	curl 127.0.0.1:8080/sales
//	curl 127.0.0.1:8080/metrics
//
// The items are honey, wax and pollen. Any other, or an address that ends in
// .invalid, makes a dead letter. Without -lookupd, NSQ runs in this process, and
// what it still holds at Ctrl-C goes with it.
//
// This example is a module of its own, so that colony does not require Prometheus.
package main

import (
	"context"
	"errors"
	"flag"
	"log"
	"net/http"
	"os"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonyotel"
	"github.com/colonymq/colony/examples/internal/demo"
)

func main() {
	lookupd := flag.String("lookupd", "", "HTTP `address` of nsqlookupd (default: start NSQ in this process)")
	addr := flag.String("http", "127.0.0.1:8080", "`address` of the front door; without a host, on loopback")
	roll := flag.Duration("roll", 0, "replace the order replicas this often, as a deploy would (default: never)")
	flag.Parse()
	if *roll < 0 {
		log.Fatalf("-roll cannot be negative (%v)", *roll)
	}
	demo.Main(*lookupd, func(ctx context.Context, lookupd string) error { return run(ctx, lookupd, *addr, *roll) })
}

func run(ctx context.Context, lookupd, addr string, roll time.Duration) (err error) {
	observer, metrics, err := newMetrics()
	if err != nil {
		return err
	}
	out := log.New(os.Stdout, "", log.Ltime)
	p := &pipeline{config: colony.Config{Lookupd: []string{lookupd}, Observer: observer}, out: out}
	defer func() { err = errors.Join(err, p.stop()) }()
	if err := p.start(ctx); err != nil {
		return err
	}

	var deploys sync.WaitGroup
	defer deploys.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	deploys.Go(func() { p.rollEvery(ctx, roll) })

	return demo.Serve(ctx, os.Stdout, addr, "/orders", frontDoor(p.front, &p.books, metrics))
}

// newMetrics returns an observer for the services, and its page for Prometheus.
func newMetrics() (colony.Observer, http.Handler, error) {
	registry := prometheus.NewRegistry()
	exporter, err := otelprometheus.New(otelprometheus.WithRegisterer(registry), otelprometheus.WithoutScopeInfo())
	if err != nil {
		return nil, nil, err
	}
	observer := colonyotel.New(colonyotel.WithMeterProvider(metric.NewMeterProvider(metric.WithReader(exporter))))
	return observer, promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), nil
}
