// Package replica keeps a copy of a service's cache on each of its instances.
//
// Each replica publishes numbered beats on one topic, on every nsqd. A beat
// carries the replica's writes, if there are any. When a replica's own beat
// comes back through a quorum of nsqd, it has seen every write that a quorum
// accepted before that beat, and so may serve reads for one lease from when it
// sent it. A write is therefore complete when it has come back, and every
// replica has either acknowledged it or has not been heard from for a lease.
// There is no leader, and no agreement on who the replicas are.
//
// This holds only while a replica's subscriptions are unbroken. Such a stretch
// is a session. When it ends, the replica drops its copy and fetches a new one.
package replica

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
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
	beatInterval = 500 * time.Millisecond
	// lease is how long a beat lets its sender serve reads. Others allow a
	// little more, for clocks that run at different rates.
	lease    = 2500 * time.Millisecond
	patience = lease + 200*time.Millisecond

	sweepInterval = 30 * time.Second
	maxTTL        = 100 * 365 * 24 * time.Hour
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
// are those inside the table's otter cache, whose callbacks never take mu.
type Store struct {
	config  Config
	header  wire.Header
	wakeup  wait.Wakeup // wakes run
	changed wait.Signal // fires when serving starts, and while it has not
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
	loads   wait.Group

	started    atomic.Bool
	everSynced atomic.Bool
	lastServed atomic.Int64            // local time; until the first copy, that of Start
	session    atomic.Pointer[session] // nil between sessions; replaced under mu

	sub atomic.Pointer[broker.Subscription] // nil until Start has subscribed

	// unheard lists the peers from which no heartbeat had come in this session, as
	// of the last step. Only the goroutine of run uses it.
	unheard []uint64

	mu         sync.Mutex
	effects    effects // empty whenever mu is free
	maxMessage int     // the cluster's message size limit, as of the last step
	clock      clock
	quorum     quorumRule
	peers      map[uint64]*peer
	donations  int
	outage     bool // the loss of the lease has been logged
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

// Start makes this instance hold a copy, and has the other replicas do the same.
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
		for wait.Sleep(s.ctx, sweepInterval, nil) {
			if ss := s.session.Load(); ss != nil && ss.serves(s.clock.local()) {
				ss.table.sweep(s.clock.local())
			}
		}
	})
}

// HeardOf takes the number of nsqd that another instance knows of. The quorum
// allows for those that this instance does not know.
func (s *Store) HeardOf(size int) {
	known := len(s.config.Cluster.Nodes())
	if size <= known {
		return // the usual case, which need not wait for the lock
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.quorum.heardOf(size, known, time.Now())
}

// CatchUp gives a new instance a moment to get its copy, if its service has
// one. The replica that holds the only other may be about to stop.
func (s *Store) CatchUp(l wait.Limit) {
	for _, m := range s.siblings() {
		if m.Cache {
			ctx, cancel := l.Within(2 * patience)
			defer cancel()
			_, _ = s.await(wait.On(ctx)) // the instance works without it
			return
		}
	}
}

// Peek returns the value of a key if that is possible without waiting. The
// caller must not change it.
func (s *Store) Peek(key wire.Key) ([]byte, bool) {
	ss, now := s.session.Load(), s.clock.local()
	if ss == nil || !ss.serves(now) {
		return nil, false
	}
	return ss.table.get(key, now)
}

// Get is Peek, except that it waits for the first copy.
func (s *Store) Get(ctx context.Context, key wire.Key) ([]byte, bool, error) {
	if value, ok := s.Peek(key); ok {
		return value, true, nil
	}
	if !s.everSynced.Load() || s.ctx.Err() != nil {
		if _, err := s.await(s.config.Timeout.Limit(ctx, time.Now())); err != nil {
			return nil, false, err
		}
	}
	value, ok := s.Peek(key)
	return value, ok, nil
}

// Set stores a copy of a value on every replica.
func (s *Store) Set(ctx context.Context, key wire.Key, value []byte, ttl time.Duration) error {
	return s.write(ctx, wire.Entry{Key: key, Value: value}, ttl)
}

// Delete removes a key from every replica.
func (s *Store) Delete(ctx context.Context, key wire.Key) error {
	return s.write(ctx, wire.Entry{Key: key, State: wire.Deleted}, 0)
}

func (s *Store) write(ctx context.Context, e wire.Entry, ttl time.Duration) error {
	l := s.config.Timeout.Limit(ctx, time.Now())
	for owned := false; ; owned = true {
		if err := ctx.Err(); err != nil {
			return err
		}
		if _, err := s.await(l); err != nil {
			return err
		}
		if err := s.checkSize(&e); err != nil {
			return err
		}
		if !owned {
			e.Value = bytes.Clone(e.Value)
		}
		b, err := s.submit(l, e, ttl)
		if err != nil {
			return err
		}
		if b == nil {
			continue
		}
		if err := l.For(b.done); err != nil {
			return err
		}
		if b.complete {
			return nil
		}
		// The session ended first. Write again in the next.
	}
}

// submit stamps a write and queues it. It returns nil if the session has ended.
func (s *Store) submit(l wait.Limit, e wire.Entry, ttl time.Duration) (*beat, error) {
	s.mu.Lock()
	ss := s.session.Load()
	if ss != nil && len(ss.queue) >= maxQueuedBeats {
		oldest := ss.queue[0]
		s.mu.Unlock()
		return nil, l.For(oldest.done)
	}
	defer s.mu.Unlock()
	if ss == nil || !ss.synced {
		return nil, nil
	}
	e.Stamp = wire.Stamp{Time: s.clock.tick(s.clock.local()), Token: s.config.Token}
	e.Expires = expiry(e.Stamp.Time, ttl)
	return s.enqueue(ss, &e, nil), nil
}

func expiry(now int64, ttl time.Duration) int64 {
	if ttl == 0 || ttl > maxTTL {
		return 0
	}
	return now + int64(ttl)
}

func (s *Store) checkSize(e *wire.Entry) error {
	size := weight(e.Key, e.Value)
	// A deletion that does not fit still raises a floor.
	if size > s.config.MaxBytes && e.State == wire.Present {
		return fmt.Errorf("%w: the entry takes %d bytes, and Config.CacheBytes is %d", broker.ErrTooLarge, size, s.config.MaxBytes)
	}
	if limit := s.config.Cluster.MaxMessage(); size > int64(limit) {
		return fmt.Errorf("%w: the entry takes %d bytes, and nsqd's --max-msg-size is %d", broker.ErrTooLarge, size, limit)
	}
	return nil
}

// await returns a session that serves reads.
func (s *Store) await(l wait.Limit) (ss *session, err error) {
	serving := func() bool {
		ss = s.session.Load()
		return ss != nil && ss.serves(s.clock.local())
	}
	if serving() {
		return ss, nil
	}
	s.Start()
	var cause error
	err = s.changed.Until(l, func() bool {
		if serving() {
			cause = nil
			return true
		}
		cause = s.unavailable()
		return broker.IsFinal(cause)
	})
	if err != nil {
		return nil, fmt.Errorf("%w: %w", err, s.unavailable())
	}
	return ss, cause
}

// unavailable says why there is no lease.
func (s *Store) unavailable() error {
	if s.ctx.Err() != nil {
		return broker.ErrClosed
	}
	var refused error
	if sub := s.sub.Load(); sub != nil {
		refused = sub.Err()
	}
	if err := cmp.Or(s.config.Roster.Err(), refused, s.config.Cluster.Refusal(s.config.Topic)); err != nil {
		return err
	}
	return errors.New("the cache is not in sync; it needs more than half of the nsqd, or half with the first by address")
}

// Close waits within drain until the other replicas have their copies, and then
// gives up the lease within goodbye.
func (s *Store) Close(drain, goodbye wait.Limit) {
	if s.started.Load() {
		ctx, cancel := drain.Within(patience)
		for !s.dispensable() && wait.Sleep(ctx, 10*time.Millisecond, nil) {
			continue
		}
		cancel()
	}

	s.mu.Lock()
	s.stop()
	s.end()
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
	ctx, cancel := goodbye.Within(beatInterval)
	defer cancel()
	s.sub.Load().Close(wait.On(ctx))
	_ = s.loads.Wait(wait.On(ctx)) // their contexts are cancelled
}

// dispensable reports whether no other replica still needs this one's copy.
func (s *Store) dispensable() bool {
	siblings := s.siblings()
	s.mu.Lock()
	defer s.mu.Unlock()
	if ss := s.session.Load(); ss == nil || !ss.serves(s.clock.local()) {
		return true
	}
	for _, m := range siblings {
		if p := s.peers[m.Token]; !m.Leaving && (p == nil || !p.synced) {
			return false
		}
	}
	return s.donations == 0
}

// siblings returns the other instances of this service. The caller must not hold mu.
func (s *Store) siblings() []*roster.Member {
	return s.config.Roster.View().Siblings(s.config.Name, s.config.Token)
}

func seal(body []byte, f *wire.Frame) []byte { return wire.Seal(f.Append(body)) }
