package colony

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/instance"
	"github.com/colonymq/colony/internal/ledger"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/pause"
	"github.com/colonymq/colony/internal/replica"
	"github.com/colonymq/colony/internal/rpc"
	"github.com/colonymq/colony/internal/standby"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A Service is one running instance of a service. Its methods are safe for
// concurrent use.
type Service struct {
	// Name and ID are for reading only.
	Name, ID string

	invalid  error // what is wrong with the Config; if set, nothing runs
	timeout  wait.Timeout
	log      *slog.Logger
	observer Observer
	inbox    string // the response topic
	topics   names.TopicCache
	ids      *instance.MessageIDs

	instance *instance.Instance // the connections, the roster, the outbox and the inbox
	ledger   *ledger.Ledger     // what the replicas hold and have finished
	standby  *standby.Standby   // disposes of standby copies
	pauses   *pause.Watcher     // what an operator has paused
	delivery *delivery.Engine   // the subscriptions
	rpc      *rpc.Endpoint      // requests and responses
	store    *replica.Store     // the cache

	accepting     context.Context // ends when Shutdown starts
	stopAccepting context.CancelFunc
	observing     wait.Group    // measures backlogs
	stopping      atomic.Bool   // Shutdown has been called
	drained       atomic.Bool   // the handlers have finished, or have run out of time
	closed        chan struct{} // closed when Shutdown has finished
}

// start wires the parts of a service together.
func start(c Config, waits standby.Waits) *Service {
	self := instance.Identify(c.Namespace, c.Name, c.ID)
	s := &Service{
		Name: self.Name, ID: self.ID,
		timeout:  wait.Timeout{Duration: cmp.Or(c.Timeout, 30*time.Second)},
		log:      cmp.Or(c.Logger, slog.Default()).With("service", self.Name, "id", self.ID),
		observer: c.Observer,
		inbox:    names.Inbox(self.Token),
		topics:   names.TopicCache{Space: self.Space},
		ids:      instance.NewMessageIDs(self.Token),
		closed:   make(chan struct{}),
	}
	switch {
	case c.Name == "":
		s.invalid = errors.New("the service name is empty")
	case c.Timeout < 0:
		s.invalid = fmt.Errorf("Config.Timeout is negative (%v)", c.Timeout)
	case c.CacheBytes < 0:
		s.invalid = fmt.Errorf("Config.CacheBytes is negative (%d)", c.CacheBytes)
	case c.Copies < 0 || c.Copies > 2:
		s.invalid = fmt.Errorf("Config.Copies is %d; it must be 1, or 2, for which 0 stands", c.Copies)
	default:
		var copies *outbox.Copies
		if c.Copies != 1 {
			copies = &outbox.Copies{Logger: s.log, Single: s.counter(SingleCopy)}
		}
		s.instance, s.invalid = instance.New(self, broker.Config{
			Lookupd: c.Lookupd, NSQD: c.NSQD, TLS: c.TLS, AuthSecret: c.AuthSecret, Dial: c.Dial,
			Logger: s.log, ClientID: s.Name + "/" + s.ID,
		}, copies)
	}
	if s.invalid != nil {
		return s
	}

	in := s.instance
	s.accepting, s.stopAccepting = context.WithCancel(context.Background())
	s.store = replica.New(replica.Config{
		Cluster: in.Cluster, Roster: in.Roster, Topic: self.Space.Cache(s.Name), Token: self.Token, Name: s.Name,
		MaxBytes: cmp.Or(c.CacheBytes, 64<<20), Timeout: &s.timeout, Logger: s.log,
	})
	s.ledger = ledger.New(ledger.Config{Self: self, Roster: in.Roster, Outbox: in.Outbox, MaxMessage: in.Cluster.MaxMessage})
	s.standby = standby.New(standby.Config{Cluster: in.Cluster, Ledger: s.ledger, Waits: waits, Logger: s.log})
	s.pauses = pause.NewWatcher(pause.Config{Self: self, Cluster: in.Cluster, Roster: in.Roster, Logger: s.log})
	s.delivery = delivery.New(delivery.Config{
		Self: self, Broker: in.Cluster, Roster: in.Roster, Outbox: in.Outbox, Window: in.Window, Ledger: s.ledger, Standby: s.standby,
		Cork: &in.Outbox.Cork, Pauses: s.pauses, Timeout: s.timeout.Duration, Logger: s.log,
		Retried: s.counter(Retried), DeadLettered: s.counter(DeadLettered), Dropped: s.counter(Dropped),
	})
	s.rpc = rpc.New(rpc.Config{
		Space: self.Space, Broker: in.Cluster, Outbox: in.Outbox, Window: in.Window, Roster: in.Roster, Cache: s.store, Timeout: &s.timeout,
		FailureOf: failureOf, LookedUp: s.countLookup, Shed: s.counter(Shed),
	})
	in.Start(instance.Receivers{
		Replies: s.rpc.Receive, Direct: s.delivery.ReceiveDirect, Calls: s.delivery.ReceiveCalls, Ledger: s.ledger.Receive,
		Cache: s.store, Dropped: s.counter(Dropped),
	})
	if o, ok := c.Observer.(BacklogObserver); ok {
		s.observing.Go(func() { s.observeBacklogs(o, self) })
	}
	return s
}

// ready returns the limit for an operation, once the service can carry it out.
func (s *Service) ready(ctx context.Context) (wait.Limit, error) { return s.readyAt(ctx, time.Now()) }

func (s *Service) readyAt(ctx context.Context, now time.Time) (wait.Limit, error) {
	if err := cmp.Or(s.invalid, ctx.Err()); err != nil {
		return wait.Limit{}, err
	}
	if s.drained.Load() {
		return wait.Limit{}, ErrClosed
	}
	l := s.timeout.Limit(ctx, now)
	return l, s.instance.Roster.Await(l, now)
}

// Announce says that this instance produces a content type: it creates the
// topic on every nsqd and adds the type to this instance's entry in
// [Service.Members]. Delivery never depends on it.
func (s *Service) Announce(contentType string) error {
	return s.failure("announce", contentType, s.announce(contentType))
}

func (s *Service) announce(contentType string) error {
	if contentType == "" {
		return errNoContentType
	}
	l, err := s.ready(context.Background())
	if err != nil {
		return err
	}
	if err := s.instance.Cluster.Create(l, s.topics.Topic(contentType)); err != nil {
		return err
	}
	return s.instance.Roster.Update(context.Background(), func(p *wire.Profile) {
		if !slices.Contains(p.Announces, contentType) {
			p.Announces = append(p.Announces, contentType)
		}
	})
}

// A Member is a live instance.
type Member struct {
	Name, ID string
	// Announces and Consumes list content types, sorted.
	Announces, Consumes []string
}

// Members returns the live instances of the namespace, this one included,
// sorted by name and ID. An instance that was killed stays for up to 3 s. While
// NSQ is out of reach, it returns what was last known.
func (s *Service) Members() []Member {
	if s.invalid != nil || s.drained.Load() {
		return nil
	}
	var members []Member
	for _, m := range s.instance.Roster.View().Members {
		member := Member{Name: m.Name, ID: m.ID, Announces: slices.Sorted(slices.Values(m.Announces))}
		for _, sub := range m.Subs {
			member.Consumes = append(member.Consumes, sub.ContentType)
		}
		slices.Sort(member.Consumes)
		members = append(members, member)
	}
	return members
}

// Health returns nil if the instance can send and receive: it is not shutting
// down, at least one nsqd has all its subscriptions and a disk that works, none
// refuses a subscription, no address in Config.NSQD has proved to be a mistake, and
// no handler is stuck. A handler is stuck if all its workers are busy and none has
// finished for Config.Timeout, or for its own [Timeout] if that is longer.
// Otherwise Health returns the reason. It never waits, and suits a readiness probe.
func (s *Service) Health() error {
	err := s.invalid
	switch {
	case err != nil:
	case s.stopping.Load():
		err = ErrClosed
	default:
		err = cmp.Or(s.instance.Cluster.DiskErr(), s.instance.Roster.Err(), s.instance.Cluster.Mistake(), s.delivery.Err())
	}
	if err != nil {
		return fmt.Errorf("colony: %w", err)
	}
	return nil
}

// HandleMessage takes one NSQ message from this instance's response topic, and
// passes on the responses or direct messages in it. The service calls it for
// all that arrives there; programs need not. Like any nsq.Handler it returns
// nil if the message may be finished. It never waits.
func (s *Service) HandleMessage(m *nsq.Message) error {
	err := s.invalid
	if err == nil {
		err = s.instance.Dispatch(m)
	}
	return s.failure("receive on", s.inbox, err)
}
