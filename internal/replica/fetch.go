package replica

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// checkClaimant is how often a waiter looks whether the loading replica lives.
const checkClaimant = 100 * time.Millisecond

// A Loader produces the value of a missing key.
type Loader func(context.Context) ([]byte, error)

// A claim is a write that says "I am loading this key". Like any write it goes
// to all replicas and the latest wins, so they agree on one loader. The value
// is then written with the very next stamp: any Set or Delete in between wins.
type claim struct {
	over   chan struct{} // closed when another entry takes its place
	flight *flight       // nil for another replica's claim
}

// A flight is a load on this replica, shared by all who ask here meanwhile.
type flight struct {
	done  chan struct{}
	ran   bool // false if another write beat the claim
	value []byte
	err   error
}

// Fetch returns the value of a key, which the caller must not change, and
// whether this call loaded it. Once the cache has been unavailable for a lease,
// it just loads.
func (s *Store) Fetch(ctx context.Context, key wire.Key, ttl time.Duration, load Loader) (value []byte, loaded bool, err error) {
	if value, ok := s.Peek(key); ok {
		return value, false, nil
	}
	l := s.config.Timeout.Limit(ctx, time.Now())
	s.Start()
	for l.Err() == nil {
		// In a long outage only the first callers wait.
		short, cancel := l.Within(roster.Lease - time.Duration(s.clock.local()-s.lastServed.Load()))
		ss, err := s.await(wait.On(short))
		cancel()
		switch {
		case err != nil && (l.Err() != nil || errors.Is(err, broker.ErrClosed)):
			return nil, false, err
		case err != nil:
			value, err = load(ctx)
			return value, true, err
		}
		if err := s.checkSize(&wire.Entry{Key: key}); err != nil {
			return nil, false, err
		}

		e, mine := s.lookOrClaim(ctx, ss, key, ttl, load)
		switch {
		case e == nil:
		case e.claim == nil:
			return e.value, false, nil
		case e.claim.flight == nil:
			wait.Sleep(ctx, checkClaimant, e.claim.over)
		default:
			f := e.claim.flight
			if err := l.For(f.done); err != nil {
				return nil, false, err
			}
			if f.ran {
				return f.value, mine, f.err
			}
		}
	}
	return nil, false, l.Err()
}

// lookOrClaim returns the key's value or a live claim to it, which is a new one
// of our own if there was neither. It returns nil if the lease has ended.
func (s *Store) lookOrClaim(ctx context.Context, ss *session, key wire.Key, ttl time.Duration, load Loader) (found *entry, mine bool) {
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
	if e, ok := ss.table.entries.GetIfPresent(key); ok && !e.expired(now) {
		p := s.peers[e.stamp.Token]
		if e.state == wire.Present || e.claim != nil && (e.claim.flight != nil || p != nil && p.holdsLease(now) && p.session < e.stamp.Time) {
			return &e, false
		}
	}

	f, stamp := &flight{done: make(chan struct{})}, wire.Stamp{Time: s.clock.tick(now), Token: s.config.Token}
	claimed := s.enqueue(ss, &wire.Entry{Key: key, Stamp: stamp, State: wire.Claimed, Expires: expiry(stamp.Time, allowed)}, f)
	s.loads.Go(func() {
		defer close(f.done)
		<-claimed.done
		if e, ok := ss.table.entries.GetIfPresent(key); !claimed.complete || !ok || e.stamp != stamp {
			return
		}
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), allowed)
		defer cancel()
		defer context.AfterFunc(s.ctx, cancel)()
		defer s.fill(ss, wire.Entry{Key: key, Stamp: stamp}, ttl, f)
		f.ran, f.err = true, errors.New("the load's goroutine exited") // stands if it calls runtime.Goexit
		f.value, f.err = load(ctx)
	})
	return &entry{claim: &claim{flight: f}}, true
}

// fill replaces a claim with the result of its load, or with nothing if that
// failed. In a later session it does not: writes may have been missed since.
func (s *Store) fill(ss *session, e wire.Entry, ttl time.Duration, f *flight) {
	e.Stamp.Time++
	e.Value = f.value
	if f.err == nil {
		f.err = s.checkSize(&e)
	}
	if f.err == nil {
		e.Value = bytes.Clone(e.Value)
	} else {
		e.Value, e.State = nil, wire.Deleted
	}
	f.value = e.Value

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
