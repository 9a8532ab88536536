package replica

import (
	"context"
	"errors"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// claimPollInterval is how often a caller that waits for another replica's load
// checks whether that replica still holds a lease.
const claimPollInterval = 100 * time.Millisecond

// outageWait is how long the cache must have been unavailable before Fetch stops
// waiting for it.
const outageWait = 3 * time.Second

// A Loader produces the value of a missing key. Nobody may change it afterwards.
type Loader func(context.Context) ([]byte, error)

// A claim is a write which says that its writer is loading the key. Like any
// write it goes to all replicas and the latest wins, so they agree on one
// loader. The loaded value is written with the stamp right after the claim's, so
// any Set or Delete made during the load wins over it.
type claim struct {
	replaced chan struct{} // closed when another entry takes its place
	load     *load         // nil for another replica's claim
}

// A load is one run of a Loader on this replica. All local callers that ask for
// the key meanwhile share its result.
type load struct {
	done  chan struct{}
	ran   bool // false if the claim lost to another write, or its session ended
	value []byte
	err   error
}

// Fetch returns the value of a key, which the caller must not change, and
// whether this call loaded it. Once the cache has been unavailable for
// outageWait, Fetch runs the loader and stores nothing.
func (s *Store) Fetch(ctx context.Context, key wire.Key, ttl time.Duration, loader Loader) (value []byte, loaded bool, err error) {
	if value, ok := s.Peek(key); ok {
		return value, false, nil
	}
	limit := s.config.Timeout.Limit(ctx, time.Now())
	s.Start()
	for limit.Err() == nil {
		// The wait counts from the start of the outage, so later callers do not
		// wait.
		short, cancel := limit.Within(outageWait - time.Duration(s.clock.local()-s.lastServed.Load()))
		ss, err := s.await(wait.On(short))
		cancel()
		switch {
		case err != nil && (limit.Err() != nil || errors.Is(err, broker.ErrClosed)):
			return nil, false, err
		case err != nil:
			value, err = loader(ctx)
			return value, true, err
		}
		if err := s.checkSize(&wire.Entry{Key: key}); err != nil {
			return nil, false, err
		}

		e, mine := s.lookOrClaim(ctx, ss, key, ttl, loader)
		switch {
		case e == nil:
		case e.claim == nil:
			return e.value, false, nil
		case e.claim.load == nil:
			wait.Sleep(ctx, claimPollInterval, e.claim.replaced)
		default:
			l := e.claim.load
			if err := limit.For(l.done); err != nil {
				return nil, false, err
			}
			if l.ran {
				return l.value, mine, l.err
			}
		}
	}
	return nil, false, limit.Err()
}

// lookOrClaim returns the key's value, or the claim of a replica that is still
// loading it. If there is neither, it claims the key, starts the load and sets
// mine. It returns nil if the lease has ended.
func (s *Store) lookOrClaim(ctx context.Context, ss *session, key wire.Key, ttl time.Duration, loader Loader) (found *entry, mine bool) {
	allowed := s.config.Timeout.Duration
	if deadline, ok := ctx.Deadline(); ok {
		allowed = max(allowed, time.Until(deadline))
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.clock.local()
	if !ss.serves(now) {
		return nil, false
	}
	if e, ok := ss.table.lookup(key); ok && !e.expired(now) {
		p := s.peers[e.stamp.Token]
		if e.state == wire.Present || e.claim != nil && (e.claim.load != nil || p != nil && p.holdsLease(now) && p.session < e.stamp.Time) {
			return &e, false
		}
	}

	l, stamp := &load{done: make(chan struct{})}, wire.Stamp{Time: s.clock.tick(now), Token: s.config.Token}
	claimed := s.enqueue(ss, &wire.Entry{Key: key, Stamp: stamp, State: wire.Claimed, Expires: expiry(stamp.Time, allowed)}, l)
	s.loads.Go(func() {
		defer close(l.done)
		<-claimed.done
		if e, ok := ss.table.lookup(key); !claimed.complete || !ok || e.stamp != stamp {
			return
		}
		ctx, cancel := context.WithTimeout(wait.Uncancelled(ctx), allowed)
		defer cancel()
		defer context.AfterFunc(s.ctx, cancel)()
		defer s.fill(ss, wire.Entry{Key: key, Stamp: stamp}, ttl, l)
		l.ran, l.err = true, errors.New("the load's goroutine exited") // remains if the loader calls runtime.Goexit
		l.value, l.err = loader(ctx)
	})
	return &entry{claim: &claim{load: l}}, true
}

// fill replaces a claim with the result of its load, or with a deletion if the
// load failed or its value does not fit. If the session has ended it stores
// nothing, because the replica may have missed a write to the key.
func (s *Store) fill(ss *session, e wire.Entry, ttl time.Duration, l *load) {
	e.Stamp.Time++
	e.Value = l.value
	if l.err != nil {
		e.Value, e.State, l.value = nil, wire.Deleted, nil
	} else if err := s.checkSize(&e); err != nil {
		e.Value, e.State = nil, wire.Deleted
		if !s.oversize.Swap(true) {
			s.config.Logger.Warn("colony: a value is too large for the cache, so it is loaded each time", "error", err)
		}
	}

	s.mu.Lock()
	if s.session.Load() != ss {
		s.mu.Unlock()
		return
	}
	e.Expires = expiry(s.clock.tick(s.clock.local()), ttl)
	b := s.enqueue(ss, &e, nil)
	s.mu.Unlock()
	<-b.done
}
