// Package delivery is the one way in for events and requests. A [Subscription]
// receives the bundles of one content type, asks nsqd for as many as it can
// soon start, and gives their envelopes to a bounded number of workers.
//
// Each envelope is a [Job], and exactly one call settles it: it is finished,
// retried, made a dead letter or handed back. A bundle's NSQ message is finished
// once all its jobs are settled, and nsqd has whatever takes their place.
//
// Unicast messages run once because of the ledger (shared.go), and multicast and
// direct ones because of the window (own.go).
//
// No two locks of this package are ever held together.
package delivery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/ledger"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/standby"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/window"
	"github.com/colonymq/colony/internal/wire"
)

// Broker is what an Engine needs of NSQ.
type Broker interface {
	Subscribe(broker.Feed) *broker.Subscription
	MaxMessage() int
}

// Roster is what an Engine needs of the roster.
type Roster interface {
	View() *roster.View
	Update(context.Context, func(*wire.Profile)) error
	Err() error
}

// Outbox is what an Engine needs to publish retries and dead letters.
type Outbox interface {
	Republish(timeout time.Duration, d outbox.Dest, body []byte, due time.Time, listener outbox.Listener)
	Notify(kind wire.Kind, instance uint64, e *wire.Envelope)
}

// Window is what an Engine needs to acknowledge multicast and direct messages.
type Window interface {
	Admit(h *wire.Header, size int, credit *window.Credit) (fresh bool)
	Refuse(h *wire.Header, credit *window.Credit)
	Release(credit *window.Credit, n int)
}

// Ledger is what an Engine needs to run each unicast message once.
type Ledger interface {
	Prepare()
	Take(numbers.List) bool
	Claim(ledger.Claimant, numbers.List)
	Unopposed(ledger.Claimant) numbers.Set
	Withdraw(ledger.Claimant) (unfinished numbers.Set, ok bool)
	Finish(numbers.List)
	FinishQuietly(numbers.List)
	Release(numbers.List)
}

// Standby is what an Engine needs to have standby copies collected.
type Standby interface {
	Collect(standby.Queue) *standby.Collector
}

// Config describes the instance that an Engine belongs to.
type Config struct {
	Self    names.Instance
	Broker  Broker
	Roster  Roster
	Outbox  Outbox
	Cork    *outbox.Cork
	Window  Window
	Ledger  Ledger
	Standby Standby
	Pauses  Pauses
	Timeout time.Duration
	Logger  *slog.Logger
	// These count messages for telemetry.
	Retried, DeadLettered, Dropped func(contentType string, n int)
}

// An Engine holds the subscriptions of one instance.
type Engine struct {
	Config
	channels         atomic.Uint64 // numbers the multicast channels
	retries, letters *numbers.Counter
	backlogs         backlogs
	// Of the dead letters that exist only in this process, these count the bundles that nsqd
	// has yet to accept, and the letters that it did not accept during Shutdown.
	unpublished, lost atomic.Int64

	accepting     context.Context // ends at StopAccepting
	stopAccepting context.CancelFunc

	mu   sync.RWMutex
	subs map[string]*Subscription // by content type
	used bool                     // there has been a subscription

	retiring []*Subscription // these still drain, but their content type is free; guarded by mu
}

// New returns an Engine without subscriptions.
func New(config Config) *Engine {
	e := &Engine{Config: config, retries: numbers.NewCounter(), letters: numbers.NewCounter(), subs: map[string]*Subscription{}}
	e.backlogs.engine, e.backlogs.byType = e, map[string]*backlog{}
	e.accepting, e.stopAccepting = context.WithCancel(context.Background())
	return e
}

// Subscribe starts a subscription, and returns once nsqd and every other
// instance know of it.
func (e *Engine) Subscribe(l wait.Limit, contentType string, o Options, h Handler) (*Subscription, error) {
	sub := newSubscription(e, contentType, o, h)
	if err := e.register(sub); err != nil {
		return nil, err
	}
	if err := sub.start(l); err != nil {
		if h.Reader != nil {
			h.Reader.Returned(err)
		}
		sub.Close()
		return nil, err
	}
	return sub, nil
}

func (e *Engine) register(sub *Subscription) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.leaving():
		return broker.ErrClosed
	case e.subs[sub.contentType] != nil:
		return errors.New("this instance already has a handler for the content type")
	}
	e.subs[sub.contentType], e.used = sub, true
	return nil
}

func (e *Engine) subscriptions() []*Subscription {
	e.mu.RLock()
	defer e.mu.RUnlock()
	return slices.AppendSeq(slices.Clone(e.retiring), maps.Values(e.subs))
}

// Err returns nsqd's reason if it has come to refuse one of the subscriptions, or says
// which handler is stuck.
func (e *Engine) Err() (err error) {
	for _, sub := range e.subscriptions() {
		for _, feed := range sub.openFeeds() {
			err = cmp.Or(err, feed.Err())
		}
		err = cmp.Or(err, sub.stallErr())
	}
	return err
}

// StopAccepting refuses new subscriptions, and reports whether there has ever been
// one. Call Drain next.
func (e *Engine) StopAccepting() (subscribed bool) {
	e.stopAccepting()
	e.mu.RLock()
	defer e.mu.RUnlock()
	return e.used
}

func (e *Engine) leaving() bool { return e.accepting.Err() != nil }

// Drain closes every subscription. Running handlers get until ctx ends, and if
// one needs longer, Drain returns ctx's error. It returns when late ends, unless
// nsqd is still accepting the dead letters of messages that exist nowhere else.
func (e *Engine) Drain(ctx, late context.Context) (err error) {
	subs := e.subscriptions()
	for _, sub := range subs {
		sub.startDrain(ctx)
	}
	for _, sub := range subs {
		if wait.On(late).For(sub.closed) != nil || sub.interrupted.Load() {
			err = ctx.Err()
		}
		<-sub.emptied
	}
	e.backlogs.close()
	// Each of these publishes ends by itself within Timeout.
	for e.unpublished.Load() > 0 && (late.Err() == nil || e.Roster.Err() == nil) {
		time.Sleep(time.Millisecond)
	}
	return err
}

// Lost fails if messages that only this instance had have become neither finished nor
// dead letters. Call it once the outbox is closed.
func (e *Engine) Lost() error {
	if n := e.lost.Load(); n > 0 {
		return fmt.Errorf("%d multicast or direct events are lost, because NSQ did not take their dead letters", n)
	}
	return nil
}
