package colony

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/replica"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A Service is one running instance of a service. Its methods are safe for
// concurrent use.
type Service struct {
	// Name and ID are for reading only.
	Name, ID string

	invalid  error  // what is wrong with the Config; if set, nothing runs
	token    uint64 // tells this instance from any other with its name and ID
	space    names.Space
	timeout  wait.Timeout
	clock    wait.Clock
	log      *slog.Logger
	observer Observer
	labels   labels

	cluster    *broker.Cluster
	roster     *roster.Roster
	outbox     *outbox.Outbox
	store      *replica.Store
	inbox      *broker.Subscription
	streams    streams
	pauses     sync.Map      // correlation ID → *pause, for responders that wait for credit
	serial     atomic.Uint64 // numbers pauses and multicast channels
	deferredAt atomic.Int64  // when a direct message last went back to the inbox
	readers    wait.Group    // the handlers of Request

	accepting     context.Context // ends when Shutdown starts
	stopAccepting context.CancelFunc
	working       context.Context // ends when Shutdown has drained, or run out of time
	stopWorking   context.CancelFunc
	closed        chan struct{}

	mu   sync.RWMutex
	subs map[string]*subscription // by content type
}

// start wires the parts of a service together.
func start(c Config) *Service {
	random := uuid.New()
	s := &Service{
		Name:     c.Name,
		token:    binary.BigEndian.Uint64(random[:8]) ^ binary.BigEndian.Uint64(random[8:]),
		space:    names.Space(c.Namespace),
		timeout:  wait.Timeout{Duration: cmp.Or(c.Timeout, 30*time.Second)},
		observer: c.Observer,
		closed:   make(chan struct{}),
		subs:     map[string]*subscription{},
	}
	s.ID = cmp.Or(c.ID, random.String()[:8])
	s.log = cmp.Or(c.Logger, slog.Default()).With("service", s.Name, "id", s.ID)
	s.labels.init(s.space, s.token)

	switch {
	case c.Name == "":
		s.invalid = errors.New("the service name is empty")
	case c.Timeout < 0:
		s.invalid = fmt.Errorf("Config.Timeout is negative (%v)", c.Timeout)
	case c.CacheBytes < 0:
		s.invalid = fmt.Errorf("Config.CacheBytes is negative (%d)", c.CacheBytes)
	default:
		s.cluster, s.invalid = broker.New(broker.Config{
			Lookupd: c.Lookupd, NSQD: c.NSQD, TLS: c.TLS, AuthSecret: c.AuthSecret, Dial: c.Dial,
			Logger: s.log, ClientID: s.Name + "/" + s.ID,
		})
	}
	if s.invalid != nil {
		return s
	}

	s.accepting, s.stopAccepting = context.WithCancel(context.Background())
	s.working, s.stopWorking = context.WithCancel(context.Background())
	s.roster = roster.New(roster.Config{
		Cluster: s.cluster, Space: s.space, Token: s.token, Name: s.Name, ID: s.ID, Logger: s.log,
		CacheUsed: func() { s.store.Start() }, ClusterSizeHeard: func(n int) { s.store.HeardOf(n) },
	})
	s.outbox = outbox.New(s.cluster, s.roster, s.space, wire.Header{Token: s.token, Name: s.Name, ID: s.ID})
	s.store = replica.New(replica.Config{
		Cluster: s.cluster, Roster: s.roster, Topic: s.space.Cache(s.Name), Token: s.token, Name: s.Name,
		MaxBytes: cmp.Or(c.CacheBytes, 64<<20), Timeout: &s.timeout, Logger: s.log,
	})
	s.openInbox()
	s.streams.start(s)
	s.cluster.Start()
	return s
}

// ready returns the limit for an operation, once the service can carry it out.
func (s *Service) ready(ctx context.Context) (wait.Limit, error) {
	if err := cmp.Or(s.invalid, ctx.Err()); err != nil {
		return wait.Limit{}, err
	}
	if s.working.Err() != nil {
		return wait.Limit{}, ErrClosed
	}
	now := s.clock.Now()
	l := s.timeout.Limit(ctx, now)
	return l, s.roster.Await(l, now)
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
	if err := s.cluster.Create(l, s.labels.topic(contentType)); err != nil {
		return err
	}
	return s.roster.Update(s.working, func(p *wire.Profile) {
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
	if s.invalid != nil || s.working.Err() != nil {
		return nil
	}
	var members []Member
	for _, m := range s.roster.View().Members {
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
// down, at least one nsqd has all its subscriptions, and none refuses one.
// Otherwise it returns the reason. It never waits, and suits a readiness probe.
func (s *Service) Health() error {
	err := s.invalid
	if err == nil {
		err = s.roster.Err()
		s.mu.RLock()
		for _, sub := range s.subs {
			for _, feed := range sub.feeds {
				err = cmp.Or(err, feed.Err())
			}
		}
		s.mu.RUnlock()
		if s.accepting.Err() != nil {
			err = ErrClosed
		}
	}
	if err != nil {
		return fmt.Errorf("colony: %w", err)
	}
	return nil
}
