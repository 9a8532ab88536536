// Package replica keeps a copy of a service's cache on each of its instances.
//
// Each replica publishes numbered heartbeats on one topic, on every nsqd. A
// heartbeat carries the replica's writes, if there are any. When a replica
// receives its own heartbeat back through a quorum of nsqd, it has seen every
// write that a quorum accepted before that heartbeat. It then holds a lease: it
// may serve reads until leaseDuration after it sent the heartbeat. A write is
// therefore complete when its heartbeat has come back, and every other replica
// has either acknowledged it or been silent for longer than a lease. There is no
// leader, and the replicas need not agree on who they are.
//
// This holds only while a replica has missed no message. Such a period is a
// session. When a session ends, the replica drops its copy and gets a new one
// from a peer.
package replica

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	heartbeatInterval = 500 * time.Millisecond
	// leaseDuration is how long after sending a heartbeat a replica may serve
	// reads, once that heartbeat has come back.
	leaseDuration = 2500 * time.Millisecond
	// peerTimeout is how long a peer must be silent before its lease has surely
	// ended. The margin is for clocks that run at different rates.
	peerTimeout = leaseDuration + 200*time.Millisecond

	tidyInterval = 250 * time.Millisecond
	maxTTL       = 100 * 365 * 24 * time.Hour
)

// A Roster tells a Store about the other instances. *roster.Roster is one.
type Roster interface {
	View() *roster.View
	SaidGoodbye(token uint64) bool
	Update(ctx context.Context, change func(*wire.Profile)) error
	Err() error
}

// Config describes the instance that a Store belongs to.
type Config struct {
	Cluster  *broker.Cluster
	Roster   Roster
	Topic    string
	Token    uint64
	Name     string
	MaxBytes int64
	Timeout  *wait.Timeout
	Logger   *slog.Logger
}

// A Store is one replica of the cache. It does nothing until it is used.
//
// The Store never holds mu while it calls the broker, the roster, the logger or
// a Loader. It reads what it needs from them before it locks (see facts), and
// sends and logs after it unlocks (see effects). The only locks taken under mu
// are the table's and those inside its otter cache, whose callbacks never take mu.
type Store struct {
	config  Config
	header  wire.Header
	wakeup  wait.Wakeup // wakes run
	changed wait.Signal // fires when reads are served again, and at each step without a session
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	loads   wait.Group

	started    atomic.Bool
	everSynced atomic.Bool
	oversize   atomic.Bool             // a loaded value has been too large, and that is logged
	lastServed atomic.Int64            // when a step last allowed reads, or else Start ran; local time
	session    atomic.Pointer[session] // nil between sessions; replaced under mu

	sub atomic.Pointer[broker.Subscription] // nil until Start has subscribed

	// unheard lists the peers from which no heartbeat had come in this session, as
	// of the last step. Only the goroutine of run uses it.
	unheard []uint64

	mu             sync.Mutex
	effects        effects // empty whenever mu is free
	maxMessage     int     // the cluster's message size limit, as of the last step
	clock          clock
	quorum         quorumRule
	peers          map[uint64]*peer
	outgoingCopies int  // the number of copies being sent to peers
	outage         bool // the loss of the lease has been logged
	outvoted       bool // the disagreement about the nsqd has been logged
}

// New returns a Store that has not started.
func New(config Config) *Store {
	s := &Store{
		config: config, header: wire.Header{Kind: wire.Cache, Token: config.Token},
		wakeup: wait.NewWakeup(), clock: newClock(time.Now()), peers: map[uint64]*peer{},
	}
	s.ctx, s.stop = context.WithCancel(context.Background())
	return s
}

// Start makes this instance hold a copy of the cache, and tells the other
// replicas to do the same. It does not block, and only its first call does
// anything.
func (s *Store) Start() {
	if s.started.Load() {
		return
	}
	s.mu.Lock()
	if s.ctx.Err() != nil || s.started.Load() {
		s.mu.Unlock()
		return
	}
	s.lastServed.Store(s.clock.local())
	s.started.Store(true)
	s.running.Add(1) // makes a concurrent Close wait for the subscription
	s.mu.Unlock()
	defer s.running.Done()

	s.sub.Store(s.config.Cluster.Subscribe(broker.Feed{
		Topic: s.config.Topic, Channel: names.Own(s.config.Name, s.config.Token), Ready: 2048,
		Receive: func(link *broker.Link, m *nsq.Message) {
			if b, err := wire.Decode(m.Body); err == nil {
				s.receive(link.Node, link, b)
			}
			m.Finish()
		},
	}))
	s.running.Go(s.run)
	s.running.Go(func() {
		_ = s.config.Roster.Update(s.ctx, func(p *wire.Profile) { p.Cache = true }) // fails only if the profile grows
	})
	s.running.Go(func() {
		for wait.Sleep(s.ctx, tidyInterval, nil) {
			if ss := s.session.Load(); ss != nil && ss.serves(s.clock.local()) {
				ss.table.forgetPrefixes(s.clock.local())
				ss.table.tidy(s.clock.local())
			}
		}
	})
}

// CatchUp waits briefly for a new instance to get its copy, if another replica
// of the service holds one. In a rolling restart that replica may be about to
// stop.
func (s *Store) CatchUp(l wait.Limit) {
	for _, m := range s.siblings() {
		if m.Cache {
			ctx, cancel := l.Within(2 * peerTimeout)
			defer cancel()
			_, _ = s.await(wait.On(ctx)) // the instance can start without a copy
			return
		}
	}
}

// Close first waits, within drain, until the other replicas have their copies.
// It then tells them, within goodbye, that this replica has given up its lease.
func (s *Store) Close(drain, goodbye wait.Limit) {
	if s.started.Load() {
		ctx, cancel := drain.Within(peerTimeout)
		for s.copyNeeded() && wait.Sleep(ctx, 10*time.Millisecond, nil) {
			continue
		}
		cancel()
	}

	s.mu.Lock()
	s.stop()
	s.endSession()
	s.effects.changed = true
	s.unlockAndFlush()
	if !s.started.Load() {
		return
	}
	s.running.Wait()
	bye := seal(s.header.Begin(nil), &wire.Frame{Purpose: wire.Bye})
	for _, n := range s.config.Cluster.Nodes() {
		n.Post(s.config.Topic, bye)
	}
	ctx, cancel := goodbye.Within(heartbeatInterval)
	defer cancel()
	s.sub.Load().Close(wait.On(ctx))
	_ = s.loads.Wait(wait.On(ctx)) // their contexts are cancelled
}

// copyNeeded reports whether this replica has a copy of the cache that another
// replica has yet to receive.
func (s *Store) copyNeeded() bool {
	siblings := s.siblings()
	s.mu.Lock()
	defer s.mu.Unlock()
	if ss := s.session.Load(); ss == nil || !ss.serves(s.clock.local()) {
		return false
	}
	for _, m := range siblings {
		if p := s.peers[m.Token]; !m.Leaving && (p == nil || !p.synced) {
			return true
		}
	}
	return s.outgoingCopies > 0
}

// siblings returns the other instances of this service. The caller must not hold mu.
func (s *Store) siblings() []*roster.Member {
	return s.config.Roster.View().Siblings(s.config.Name, s.config.Token)
}

func seal(body []byte, f *wire.Frame) []byte { return wire.Seal(f.Append(body)) }
