package colony

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// politeWait is how long a leaving instance waits for any one answer from
	// its peers or from nsqd.
	politeWait = 750 * time.Millisecond
	// settleWait lets messages arrive that peers sent just before they heard
	// that this instance is leaving.
	settleWait = 25 * time.Millisecond
	// overtime is how long after its deadline Shutdown may still hand messages
	// back and say goodbye.
	overtime = 250 * time.Millisecond
)

// Shutdown stops the instance without losing a message. It tells the others
// that it is leaving, stops taking messages and hands back those that have not
// started. Running handlers, and messages that only this instance can handle,
// get until ctx ends (or Config.Timeout, if that has no deadline); they can
// still respond, publish, call and use the cache. The channels of Consume and
// Request are closed.
//
// If time runs out, the handlers' context is cancelled, their unicast messages
// go to other replicas, and Shutdown returns ctx's error within 250 ms. After
// it, methods return [ErrClosed]. A second Shutdown waits for the first.
func (s *Service) Shutdown(ctx context.Context) error {
	if s.invalid != nil {
		return nil
	}
	l := s.timeout.Limit(ctx, time.Now())
	s.mu.Lock()
	first := s.accepting.Err() == nil
	s.stopAccepting()
	subs := slices.Collect(maps.Values(s.subs))
	s.mu.Unlock()

	var err error
	select {
	case <-s.closed:
	default:
		if first {
			err = s.shutdown(ctx, l, subs)
		} else {
			err = l.For(s.closed)
		}
	}
	if err != nil {
		return fmt.Errorf("colony: shutdown: handlers were still running: %w", err)
	}
	return nil
}

func (s *Service) shutdown(ctx context.Context, l wait.Limit, subs []*subscription) error {
	defer close(s.closed)
	ctx, cancel := context.WithDeadline(ctx, l.Deadline)
	defer cancel()
	late, cancelLate := withOvertime(ctx)
	defer cancelLate()

	s.leave(l, len(subs) > 0)
	var err error
	for _, sub := range subs {
		sub.close(ctx)
	}
	for _, sub := range subs {
		if wait.On(late).For(sub.closed) != nil || sub.interrupted.Load() {
			err = ctx.Err()
		}
	}
	// Direct messages that were put off come back, to become dead letters.
	wait.Sleep(ctx, time.Until(wire.Time(s.deferredAt.Load()).Add(3*directDelay)), nil)
	s.streams.close()
	if s.readers.Wait(wait.On(late)) != nil {
		err = ctx.Err()
	}
	s.stopWorking()

	s.store.Close(wait.On(ctx), wait.On(late))
	s.outbox.Flush(wait.On(late))
	goodbye, cancelGoodbye := context.WithTimeout(late, politeWait)
	defer cancelGoodbye()
	s.roster.Close(wait.On(goodbye))
	s.inbox.Close(wait.On(goodbye))
	s.cluster.Close()
	s.outbox.Close()
	return err
}

// leave makes the other instances stop counting on this one.
func (s *Service) leave(l wait.Limit, consumes bool) {
	ctx, cancel := l.Within(politeWait)
	defer cancel()
	_ = s.roster.Update(ctx, func(p *wire.Profile) { p.Leaving = true }) // fails only if the profile grows
	if consumes && len(s.roster.View().Members) > 0 {
		wait.Sleep(ctx, settleWait, nil)
	}
}

// withOvertime returns a context that ends a little after ctx.
func withOvertime(ctx context.Context) (context.Context, context.CancelFunc) {
	late, cancel := context.WithCancel(context.Background())
	stop := context.AfterFunc(ctx, func() { time.AfterFunc(overtime, cancel) })
	return late, func() { stop(); cancel() }
}
