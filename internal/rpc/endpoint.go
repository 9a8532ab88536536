// Package rpc carries requests and their response streams, at both ends.
//
// A caller opens a [Stream], which puts the responses of each responder in order
// and knows when all have finished. A [Responder] numbers the responses to one
// request, and keeps them within the credit that the caller's reader has given.
//
// No two locks of this package are ever held together.
package rpc

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/replica"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// ErrResponderLost means that a responder will not finish its responses.
var ErrResponderLost = errors.New("responder lost")

// A Failure is a handler's error in the form in which it crosses the wire.
type Failure struct{ Code, Text string }

func (f *Failure) Error() string { return f.Text }

// Roster is what an Endpoint needs to know who can still answer or listen.
type Roster interface {
	View() *roster.View
	Gone(token uint64, via *broker.Node) bool
	PollSoon()
}

// Cache is where an Endpoint keeps the responses to cached queries.
type Cache interface {
	Peek(wire.Key) ([]byte, bool)
	Fetch(context.Context, wire.Key, time.Duration, replica.Loader) (value []byte, loaded bool, err error)
}

// Config describes the instance that an Endpoint belongs to.
type Config struct {
	Space   names.Space
	Broker  Broker
	Outbox  *outbox.Outbox // not an interface, which would move each envelope to the heap
	Window  Window
	Roster  Roster
	Cache   Cache
	Timeout *wait.Timeout
	// FailureOf says what a caller is to see of an error.
	FailureOf func(error) *Failure
	// LookedUp counts a cached query for telemetry.
	LookedUp func(contentType string, hit bool)
	// Shed counts requests that do not start for lack of time.
	Shed func(contentType string, n int)
}

// An Endpoint makes and answers the requests of one instance.
type Endpoint struct {
	Config
	streams   streams
	readers   wait.Group // the goroutines of Read, and those that take an offer
	blocked   blocked
	transfers transfers
	shortcuts shortcuts
	surveys   wait.Group
	cancelled cancellations
	runs      atomic.Uint64 // the last run that got a number

	nesting wait.Wakeup                     // sent with each nested call
	engine  atomic.Pointer[delivery.Engine] // nil until the first request or nested call

	closed   context.Context // ends when Close has waited long enough for the readers
	abandon  context.CancelFunc
	running  context.Context // ends when Close begins
	stop     context.CancelFunc
	sweeping sync.WaitGroup
}

// New returns an Endpoint. Close it when the instance stops.
func New(config Config) *Endpoint {
	ep := &Endpoint{Config: config, streams: streams{opened: wait.NewWakeup()}, nesting: wait.NewWakeup()}
	ep.streams.slots.Store(new([]*Stream))
	ep.closed, ep.abandon = context.WithCancel(context.Background())
	ep.running, ep.stop = context.WithCancel(context.Background())
	ep.sweeping.Go(func() { ep.sweep(ep.running) })
	ep.sweeping.Go(func() { ep.detect(ep.running) })
	return ep
}

// Receive takes a bundle of replies from the instance's inbox. It never waits,
// because credit bounds what a stream can hold, and it copies what it keeps.
func (ep *Endpoint) Receive(via *broker.Node, b wire.Bundle) error {
	from := delivery.OriginOf(&b.Header, via)
	ep.Outbox.Cork.Woke() // holds the callers' next requests back until the last reply is delivered
	defer ep.Outbox.Cork.Ran()
	var e wire.Envelope
	for _, record := range b.Records {
		if err := e.Decode(record); err != nil {
			return err
		}
		switch e.Step {
		case wire.Credit, wire.Stop:
			if r := ep.blocked.remove(e.Answer); r != nil {
				r.resume(int(min(e.Seq, maxCredit)))
			}
		case wire.Cancel:
			ep.cancelled.add(requestID{b.Token, e.Answer})
		case wire.Inquire:
			ep.answerInquiry(from, e.Answer, subject(e.Seq))
		case wire.More, wire.Last, wire.Done, wire.Failed, wire.Lost:
			ep.deliver(from, &e)
		case wire.Offer, wire.Piece, wire.Withdraw:
			ep.assemble(b.Token, &e)
		case wire.Confirm, wire.Decline:
			ep.transfers.answer(&e)
		}
	}
	return nil
}

// Close ends every stream with broker.ErrClosed, refuses new ones, and waits
// within the limit for the functions that were given to [Read].
func (ep *Endpoint) Close(l wait.Limit) error {
	defer ep.abandon()
	ep.stop()
	ep.sweeping.Wait()
	_ = ep.surveys.Wait(l) // they end at once
	for _, st := range ep.streams.close() {
		st.mu.Lock()
		st.end(broker.ErrClosed)
		st.unlockAndWake()
	}
	return ep.readers.Wait(l)
}
