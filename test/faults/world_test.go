package faults

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonytest"
	"github.com/colonymq/colony/internal/standby"
	"github.com/colonymq/colony/internal/testbed"
)

const (
	// patience bounds every wait. It is long because it only ends failing tests.
	patience = 40 * time.Second
	// slack is added to each promised time, for a machine that is overloaded.
	slack = 4 * time.Second
	poll  = 50 * time.Millisecond
)

// A world is one test's cluster.
type world struct {
	*testbed.Cluster // nil in a steady world

	t       *testing.T
	lookupd string
	nsqd    func() []string
	waits   standby.Waits
}

// shortWaits let copies be dropped and promoted within a test's patience.
var shortWaits = standby.Waits{Drained: time.Second, Gone: 3 * time.Second}

// newWorld starts NSQ in child processes, with nsqd's default settings but for
// the flags.
func newWorld(t *testing.T, nodes int, flags ...string) *world {
	c := testbed.NewCluster(t, nodes, flags...)
	running := func() (addrs []string) {
		for _, node := range c.Nodes() {
			if node.Running() {
				addrs = append(addrs, node.HTTP)
			}
		}
		return addrs
	}
	return &world{Cluster: c, t: t, lookupd: c.Lookupd(), nsqd: running, waits: shortWaits}
}

// steadyWorld starts two nsqd in this process, for tests that leave them alone.
func steadyWorld(t *testing.T) *world {
	c := colonytest.NewCluster(t)
	return &world{t: t, lookupd: c.Lookupd(), nsqd: c.NSQD, waits: shortWaits}
}

// An instance is a service in this process, with its log.
type instance struct {
	*colony.Service
	t   *testing.T
	log *logbook
}

type setting func(*colony.Config)

func through(l *testbed.Link) setting { return func(c *colony.Config) { c.Dial = l.Dial } }

func (w *world) open(name string, settings ...setting) *instance {
	w.t.Helper()
	s, err := w.tryOpen(within(w.t, patience), name, settings...)
	require.NoError(w.t, err)
	return s
}

// tryOpen returns the log even if it fails.
func (w *world) tryOpen(ctx context.Context, name string, settings ...setting) (*instance, error) {
	s := &instance{t: w.t, log: new(logbook)}
	config := colony.Config{Name: name, Lookupd: []string{w.lookupd}, Logger: s.log.logger()}
	for _, set := range settings {
		set(&config)
	}
	var err error
	s.Service, err = colony.Open(standby.WithWaits(ctx, w.waits), config)
	w.t.Cleanup(func() {
		if lines := s.log.lines(""); w.t.Failed() && len(lines) > 0 {
			w.t.Logf("log of %s:\n%s", name, strings.Join(lines[:min(len(lines), 20)], ""))
		}
		if err == nil {
			_ = s.stopWithin(time.Second) // some tests leave handlers stuck on purpose
		}
	})
	return s, err
}

func (s *instance) stopWithin(d time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	defer cancel()
	return s.Shutdown(ctx)
}

func (s *instance) stop() {
	s.t.Helper()
	require.NoError(s.t, s.stopWithin(patience))
}

// handle returns the journal of a new handler. A nil f succeeds.
func (s *instance) handle(contentType string, f colony.Func, opts ...colony.Option) *journal {
	s.t.Helper()
	j := &journal{t: s.t}
	require.NoError(s.t, s.Handle(contentType, j.record(f), opts...))
	return j
}

// consume is handle by way of Consume, which it calls again after each failure.
func (s *instance) consume(contentType string, f colony.Func, opts ...colony.Option) *journal {
	s.t.Helper()
	j, live := &journal{t: s.t}, make(chan struct{})
	f, started := j.record(f), sync.OnceFunc(func() { close(live) })
	read := func(ms <-chan colony.Message) error {
		started()
		for m := range ms {
			if _, err := f(s.t.Context(), m); err != nil {
				return err
			}
		}
		return nil
	}
	go func() {
		for s.t.Context().Err() == nil {
			if err := s.Consume(contentType, read, opts...); err == nil || errors.Is(err, colony.ErrClosed) {
				return
			}
		}
	}()
	receive(s.t, live)
	return j
}

var bothCasts = map[string][]colony.Option{"unicast": nil, "multicast": {colony.Broadcast()}}

type subscribe func(*instance, string, colony.Func, ...colony.Option) *journal

// bothStyles runs a test once for Handle and once for Consume.
func bothStyles(t *testing.T, test func(*testing.T, subscribe)) {
	each(t, map[string]subscribe{"Handle": (*instance).handle, "Consume": (*instance).consume}, test)
}

// long skips a test under -short, because it waits for long or moves much data.
func long(t *testing.T) {
	if testing.Short() {
		t.Skip("it is too long for -short")
	}
}

// each runs a test for every case, in parallel.
func each[Case any](t *testing.T, cases map[string]Case, test func(*testing.T, Case)) {
	t.Parallel()
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, c)
		})
	}
}

func (s *instance) publish(ms ...colony.Message) {
	s.t.Helper()
	require.NoError(s.t, s.Publish(within(s.t, patience), ms...))
}

func (s *instance) awaitHealth(healthy bool) {
	s.t.Helper()
	eventually(s.t, func(t *assert.CollectT) {
		err := s.Health()
		assert.Equal(t, healthy, err == nil, "Health: %v", err)
	})
}

// deadLetters starts to read what a service gave up on.
func (w *world) deadLetters(service, contentType string) *journal {
	w.t.Helper()
	return w.open("undertaker").handle(colony.DeadLetters(service, contentType), nil)
}

// channel adds up the counts of the channels with a name, on all topics and nodes.
func (w *world) channel(t require.TestingT, name string) (sum testbed.ChannelStats) {
	for _, nsqd := range w.nsqd() {
		for _, topic := range testbed.Stats(t, nsqd) {
			for _, c := range topic.Channels {
				if c.Name == name {
					sum.Depth += topic.Depth + c.Depth
					sum.InFlight += c.InFlight
					sum.Deferred += c.Deferred
					sum.Messages += c.Messages
					sum.Requeued += c.Requeued
					sum.TimedOut += c.TimedOut
				}
			}
		}
	}
	return sum
}

// awaitDrained waits until NSQ holds nothing for a service, so that no
// duplicate can still be on its way.
func (w *world) awaitDrained(service string) {
	w.t.Helper()
	eventually(w.t, func(t *assert.CollectT) {
		c := w.channel(t, service)
		assert.Zero(t, c.Depth+c.InFlight+c.Deferred, "%+v", c)
	})
}

func event(contentType, payload string) colony.Message {
	return colony.Message{ContentType: contentType, Payload: []byte(payload)}
}

// direct addresses a message to one instance.
func direct(m colony.Message, to *instance) colony.Message {
	m.ToName, m.ToID = to.Name, to.ID
	return m
}

// numbered returns n events whose payloads count from 0.
func numbered(contentType string, n int) []colony.Message {
	ms := make([]colony.Message, n)
	for i := range ms {
		ms[i] = event(contentType, fmt.Sprint(i))
	}
	return ms
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t *testing.T, condition func(*assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, condition, patience, poll)
}

func receive[T any](t *testing.T, c <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(patience):
		t.Fatalf("nothing came within %v", patience)
	}
	return v
}

// background runs f, and delivers its result.
func background[T any](f func() T) <-chan T {
	c := make(chan T, 1)
	go func() { c <- f() }()
	return c
}

// A logbook keeps each write as a line.
type logbook struct {
	mu  sync.Mutex
	all []string
}

func (l *logbook) logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{Level: slog.LevelDebug}))
}

func (l *logbook) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.all = append(l.all, string(p))
	return len(p), nil
}

// lines returns those that contain a text.
func (l *logbook) lines(text string) []string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(l.all), func(line string) bool { return !strings.Contains(line, text) })
}
