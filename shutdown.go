package colony

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/colonymq/colony/internal/wait"
)

// Shutdown stops the instance without losing a message. It tells the others
// that it is leaving, stops taking messages and hands back those that have not
// started. Running handlers, and messages that only this instance can handle,
// get until ctx ends (or Config.Timeout, if that has no deadline); they can
// still respond, publish, call and use the cache. The channels of Consume and
// Request are closed. Shutdown then waits until the live instances have all that
// this one has sent them.
//
// If time runs out, the handlers' context is cancelled, their unicast messages
// go to other replicas, and Shutdown returns ctx's error within 250 ms. It takes
// longer only while nsqd is accepting the dead letters that unfinished multicast
// and direct events become.
//
// After Shutdown, methods return [ErrClosed]. A second Shutdown waits for the first.
func (s *Service) Shutdown(ctx context.Context) error {
	if s.invalid != nil {
		return nil
	}
	l := s.timeout.Limit(ctx, time.Now())
	var err error
	select {
	case <-s.closed:
	default:
		if s.stopping.Swap(true) {
			err = stillRunning(l.For(s.closed))
		} else {
			err = s.shutdown(ctx, l)
		}
	}
	if err != nil {
		return fmt.Errorf("colony: shutdown: %w", err)
	}
	return nil
}

func stillRunning(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("handlers were still running: %w", err)
}

// shutdown stops the parts in order. Each may still use those that stop later.
func (s *Service) shutdown(ctx context.Context, l wait.Limit) error {
	defer close(s.closed)
	ctx, cancel := context.WithDeadline(ctx, l.Deadline)
	defer cancel()
	late, cancelLate := wait.WithGracePeriod(ctx)
	defer cancelLate()

	s.stopAccepting()
	s.instance.Leave(l, s.delivery.StopAccepting())
	err := s.delivery.Drain(ctx, late)
	if s.rpc.Close(wait.On(late)) != nil {
		err = ctx.Err()
	}
	s.drained.Store(true)
	s.store.Close(wait.On(ctx), wait.On(late))
	_ = s.observing.Wait(wait.On(late)) // it began to end with stopAccepting
	s.pauses.Close()
	s.standby.Close()
	s.ledger.Close()
	return errors.Join(stillRunning(err), s.instance.Close(ctx, late), s.delivery.Lost())
}
