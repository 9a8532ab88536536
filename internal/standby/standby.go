// Package standby disposes of standby copies, which let an event survive the loss of
// the nsqd that has it.
//
// The outbox writes each durable bundle to its topic on one nsqd, and a copy to the
// topic's twin on another. A [Collector] reads a twin for one service, and never runs
// a handler. It drops a copy once the original has been dealt with, and promotes it,
// by publishing it to the service again, if the original may be lost.
//
// No two locks of this package are ever held together.
package standby

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/ledger"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// Waits are the times that a Collector allows before it concludes anything.
type Waits struct {
	Drained time.Duration // between the two samples that show a queue to be drained
	Gone    time.Duration // for a node to return
}

// poll is how often the nodes are looked at.
func (w Waits) poll() time.Duration { return w.Drained / 10 }

type waitsKey struct{}

// WithWaits returns a context with which colony.Open uses other waits. It is for tests.
func WithWaits(ctx context.Context, w Waits) context.Context {
	return context.WithValue(ctx, waitsKey{}, w)
}

// WaitsOf returns the waits of a context, or else the usual ones.
func WaitsOf(ctx context.Context) Waits {
	if w, ok := ctx.Value(waitsKey{}).(Waits); ok {
		return w
	}
	return Waits{Drained: 10 * time.Second, Gone: 30 * time.Second}
}

// Ledger is what a Collector needs to know what the replicas hold and have finished.
type Ledger interface {
	IsFinished(numbers.List) bool
	Claim(ledger.Claimant, numbers.List)
	Withdraw(ledger.Claimant) (unfinished numbers.Set, ok bool)
	Release(numbers.List)
	Export() [][]byte
	Receive(wire.Bundle) error
}

// Config describes the instance that a Standby belongs to.
type Config struct {
	Cluster *broker.Cluster
	Ledger  Ledger
	Waits   Waits
	Logger  *slog.Logger
}

// A Standby is what the collectors of one instance share.
type Standby struct {
	Config
	ctx     context.Context
	stop    context.CancelFunc
	watch   func() // starts to watch the nodes, once
	running sync.WaitGroup

	mu       sync.Mutex
	absences absences
}

// New returns a Standby without collectors. Close it after them.
func New(config Config) *Standby {
	s := &Standby{Config: config}
	s.ctx, s.stop = context.WithCancel(context.Background())
	s.watch = sync.OnceFunc(func() { s.running.Go(s.watchNodes) })
	return s
}

// Close waits for the goroutines.
func (s *Standby) Close() {
	s.stop()
	s.running.Wait()
}

func (s *Standby) watchNodes() {
	for ok := true; ok; ok = wait.Sleep(s.ctx, s.Waits.poll(), nil) {
		usable, now := s.usable(), time.Now()
		s.mu.Lock()
		s.absences.observe(usable, now, s.Waits.Drained)
		s.mu.Unlock()
	}
}

// usable returns the nodes that this instance can use now.
func (s *Standby) usable() (nodes []uint64) {
	for _, n := range s.Cluster.Nodes() {
		if run := n.Run(); run.Node != 0 && n.Attachment() != 0 && n.Unhealthy() == nil {
			nodes = append(nodes, run.Node)
		}
	}
	return nodes
}

// gone returns for how long a node has been out of use.
func (s *Standby) gone(node uint64) time.Duration {
	if slices.Contains(s.usable(), node) { // it may have joined since the last observation
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.absences.of(node)
}

// sample asks a node about a queue.
func (s *Standby) sample(ctx context.Context, n *broker.Node, topic, channel string) (sample, error) {
	result := sample{asked: time.Now()}
	queue, started, err := n.Queue(ctx, topic, channel)
	if err == nil {
		result.Record, err = n.Record(ctx)
	}
	result.answered, result.drained = time.Now(), started == result.Started && queue.Depth == 0
	for _, c := range queue.Channels {
		result.drained, result.deferred, result.paused = result.drained && c.Depth == 0, c.Deferred > 0, c.Paused
	}
	result.paused = result.paused || queue.Paused
	return result, err
}
