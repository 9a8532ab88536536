package replica

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// Peek returns the value of a key if that is possible without waiting. The
// caller must not change it.
func (s *Store) Peek(key wire.Key) ([]byte, bool) {
	ss, now := s.session.Load(), s.clock.local()
	if ss == nil || !ss.serves(now) {
		return nil, false
	}
	return ss.table.get(key, now)
}

// Get is Peek, except that it waits for the first copy if it can get one.
func (s *Store) Get(ctx context.Context, key wire.Key) ([]byte, bool, error) {
	if value, ok := s.Peek(key); ok {
		return value, true, nil
	}
	if !s.everSynced.Load() || s.ctx.Err() != nil {
		if s.Start(); s.ctx.Err() == nil && s.disagreement() != nil {
			return nil, false, nil
		}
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
		// The session ended before the write was complete, so repeat it in the next.
	}
}

// submit stamps a write, queues it, and returns the heartbeat that will carry
// it. A nil heartbeat without an error means that the caller must try again,
// because the session has ended or the queue was full.
func (s *Store) submit(l wait.Limit, e wire.Entry, ttl time.Duration) (*heartbeat, error) {
	s.mu.Lock()
	ss := s.session.Load()
	if ss != nil && len(ss.queue) >= maxQueuedHeartbeats {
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
	// A deletion is allowed even if it does not fit, because evicting it raises a
	// floor, which keeps older writes out just as well.
	if size > s.config.MaxBytes && e.State == wire.Present {
		return fmt.Errorf("%w: the entry takes %d bytes, and Config.CacheBytes is %d", broker.ErrTooLarge, size, s.config.MaxBytes)
	}
	if limit := s.config.Cluster.MaxMessage(); size > int64(limit) {
		return fmt.Errorf("%w: the entry takes %d bytes, and nsqd's --max-msg-size is %d", broker.ErrTooLarge, size, limit)
	}
	return nil
}

// await starts the Store if necessary, and waits for a session that serves
// reads.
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

// unavailable returns the reason why this replica holds no lease.
func (s *Store) unavailable() error {
	if s.ctx.Err() != nil {
		return broker.ErrClosed
	}
	var refused error
	if sub := s.sub.Load(); sub != nil {
		refused = sub.Err()
	}
	if err := cmp.Or(s.config.Roster.Err(), refused, s.config.Cluster.Refusal(s.config.Topic), s.disagreement()); err != nil {
		return err
	}
	return errors.New("the cache is not in sync; it needs more than half of the nsqd that its replicas count")
}
