package delivery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// Unsubscribe drains the subscription to a content type. Its handlers get until ctx ends,
// or Timeout if that has no deadline. When Unsubscribe returns, the content type is free.
//
// If ctx is that of one of those handlers, they get Timeout, and Unsubscribe does not wait
// for them.
func (e *Engine) Unsubscribe(ctx context.Context, contentType string) error {
	e.mu.RLock()
	sub := e.subs[contentType]
	e.mu.RUnlock()
	switch {
	case e.leaving():
		return broker.ErrClosed
	case sub == nil:
		return errors.New("this instance has no handler for the content type")
	}

	caller, _ := ctx.Value(CallerKey{}).(Caller)
	own := caller.sub == sub
	if own {
		ctx = context.Background() // the handler's ends when that returns
	}
	cancel := context.CancelFunc(func() {})
	if _, limited := ctx.Deadline(); !limited {
		ctx, cancel = context.WithTimeout(ctx, e.Timeout)
	}
	<-sub.announced
	sub.unsubscribed.Store(true)
	sub.leave(ctx)
	sub.startDrain(ctx)
	if own {
		context.AfterFunc(sub.ctx, func() { <-sub.closed; cancel() })
		// The drain needs the handlers before it detaches if it is to catch up with multicast
		// messages, or if Shutdown has begun meanwhile.
		if !sub.options.Broadcast {
			_ = wait.On(e.accepting).For(sub.detached)
		}
		e.retire(sub)
		return nil
	}
	defer cancel()
	<-sub.detached
	e.retire(sub)
	late, cancelLate := wait.WithGracePeriod(ctx)
	defer cancelLate()
	_ = wait.On(late).For(sub.closed) // what is left is only to disconnect
	if <-sub.emptied; sub.interrupted.Load() {
		return fmt.Errorf("handlers were still running: %w", cmp.Or(ctx.Err(), context.Canceled))
	}
	return nil
}

// leave tells the other instances that the subscription is ending. It does so once, because
// the content type may have a new subscription afterwards.
func (sub *Subscription) leave(ctx context.Context) {
	sub.left.Do(func() {
		_ = sub.engine.Roster.Update(ctx, func(p *wire.Profile) { // fails only if the profile grows
			p.Subs = slices.DeleteFunc(p.Subs, func(other wire.Sub) bool { return other.ContentType == sub.contentType })
		})
	})
}

// retire frees the content type of a subscription that may still be draining.
func (e *Engine) retire(sub *Subscription) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.subs[sub.contentType] == sub {
		delete(e.subs, sub.contentType)
		e.retiring = append(e.retiring, sub)
	}
}

func (e *Engine) unregister(sub *Subscription) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.subs[sub.contentType] == sub {
		delete(e.subs, sub.contentType)
	}
	e.retiring = slices.DeleteFunc(e.retiring, func(other *Subscription) bool { return other == sub })
}
