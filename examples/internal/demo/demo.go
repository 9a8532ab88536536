// Package demo holds what the examples need that is not about colony.
package demo

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/colonymq/colony/embedded"
)

// Main calls run with a context that Ctrl-C ends and the address of nsqlookupd.
// If none is given, it starts NSQ in this process for as long as run takes.
func Main(lookupd string, run func(ctx context.Context, lookupd string) error) {
	if err := withNSQ(lookupd, run); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func withNSQ(lookupd string, run func(context.Context, string) error) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop) // a second Ctrl-C ends the process at once

	if lookupd == "" {
		cluster, err := embedded.Start(embedded.Config{})
		if err != nil {
			return err
		}
		defer cluster.Close()
		lookupd = cluster.Lookupd()
	}
	return run(ctx, lookupd)
}

// Serve serves HTTP until ctx ends and the requests in progress are answered. An
// address without a host is on loopback. Once it listens, it prints the URL of path.
func Serve(ctx context.Context, out io.Writer, addr, path string, h http.Handler) error {
	if strings.HasPrefix(addr, ":") {
		addr = "127.0.0.1" + addr
	}
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "serving http://%s%s (Ctrl-C stops)\n", listener.Addr(), path)

	server := &http.Server{Handler: h, ReadTimeout: 10 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return server.Shutdown(context.WithoutCancel(ctx))
	}
}
