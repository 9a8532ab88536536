// Package colonytest gives a test a real NSQ cluster and services on it, in one
// line each:
//
//	func TestGreeter(t *testing.T) {
//		cluster := colonytest.NewCluster(t)
//		greeter, client := cluster.Service("greeter"), cluster.Service("client")
//		...
//	}
//
// The cluster runs inside the test's process on free loopback ports, so nothing
// has to be installed, and tests may run in parallel. Everything stops when the
// test ends.
package colonytest

import (
	"context"
	"log/slog"
	"testing"
	"time"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/embedded"
)

// waitLimit bounds Open and Shutdown. It is long because it only ends failing tests.
const waitLimit = 30 * time.Second

// Cluster is an embedded cluster that belongs to one test.
type Cluster struct {
	*embedded.Cluster

	t   testing.TB
	log *slog.Logger
}

// NewCluster starts nsqlookupd and two nsqd, and closes them when the test ends.
// Two nodes expose code that counts on the order of one queue. The adjust
// functions may change that, or anything else, before the start.
func NewCluster(t testing.TB, adjust ...func(*embedded.Config)) *Cluster {
	t.Helper()
	log := newLogger(t)
	config := embedded.Config{Nodes: 2}
	for _, f := range adjust {
		f(&config)
	}
	cluster, err := embedded.Start(config)
	if err != nil {
		t.Fatalf("colonytest: %v", err)
	}
	t.Cleanup(func() {
		if err := cluster.Close(); err != nil {
			t.Errorf("colonytest: %v", err)
		}
	})
	return &Cluster{Cluster: cluster, t: t, log: log}
}

// Config returns the configuration of a service on this cluster that logs to the
// test's output, for a test that calls [colony.Open] itself.
func (c *Cluster) Config(name string) colony.Config {
	return colony.Config{Name: name, Lookupd: []string{c.Lookupd()}, Logger: c.log}
}

// Service opens a service with [Cluster.Config], as changed by the adjust
// functions, and fails the test if it cannot. Call it again with the same name
// for another replica.
//
// The service is shut down when the test ends, before the cluster closes. A
// handler that holds that up for 30 s fails the test. The test may also shut the
// service down itself.
func (c *Cluster) Service(name string, adjust ...func(*colony.Config)) *colony.Service {
	c.t.Helper()
	config := c.Config(name)
	for _, f := range adjust {
		f(&config)
	}
	ctx, cancel := context.WithTimeout(context.Background(), waitLimit)
	defer cancel()
	s, err := colony.Open(ctx, config)
	if err != nil {
		c.t.Fatalf("colonytest: open service %q: %v", config.Name, err)
	}
	c.t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), waitLimit)
		defer cancel()
		// Any other error is the echo of something that the test did on purpose,
		// such as an earlier Shutdown with a short deadline.
		if err := s.Shutdown(ctx); err != nil && ctx.Err() != nil {
			c.t.Errorf("colonytest: service %q did not shut down within %v: %v", config.Name, waitLimit, err)
		}
	})
	return s
}
