package rpc

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A Request is what a caller sends.
type Request struct {
	wire.Envelope
	To outbox.Address
	// Answers, if not nil, makes the request a response too. It then goes to
	// that Responder's caller.
	Answers *Responder
	Now     time.Time // when it is sent
}

// A Stream is the caller's end of one request, for one reader.
type Stream struct {
	endpoint *Endpoint
	wakeup   wait.Wakeup // tells Next that the collector may have changed
	recent   *shortcut   // of its last call; only its reader uses it

	mu     sync.Mutex
	id     uint64 // the correlation ID
	open   bool
	reader readerState
	collector
	sent    sent
	pick    pick
	nested  *nestedCall // nil unless a worker waits for the call
	forward func()      // set by Read, and called in place of a wakeup
}

// A readerState says where the goroutine is that calls Next.
type readerState uint8

const (
	awake readerState = iota
	asleep
	woken // the outbox's cork counts it
)

// sent is what it takes to send a call again.
type sent struct {
	envelope         wire.Envelope
	dest             outbox.Dest
	sequence, number uint64 // 0 until it is queued
}

// Call sends a request that expires at the limit's deadline. It fails with
// outbox.ErrNoResponders if nobody would answer. The caller must close the stream,
// and not change the request's payload or header before that.
func (ep *Endpoint) Call(ctx context.Context, l wait.Limit, req *Request) (*Stream, error) {
	req.Deadline = wire.Nanos(l.Deadline)
	caller, nested := delivery.CallerOf(ctx)
	if nested {
		if req.Path = caller.Path(); len(req.Path) >= delivery.MaxDepth {
			return nil, fmt.Errorf("calls are nested more than %d deep, ending in %s", delivery.MaxDepth, strings.Join(req.Path[delivery.MaxDepth-3:], " → "))
		}
	}
	st, _, err := ep.send(l, req, l.Deadline)
	if nested && err == nil && caller.Job != nil {
		st.nest(ctx, caller.Job, req.Now)
	}
	return st, err
}

// Request sends a request that does not expire, whether or not anyone listens
// yet. The batch is nil if there was nothing to send. The caller must close the
// stream, or give it to [Read].
func (ep *Endpoint) Request(l wait.Limit, req *Request) (*Stream, *outbox.Batch, error) {
	return ep.send(l, req, time.Time{})
}

func (ep *Endpoint) send(l wait.Limit, req *Request, deadline time.Time) (st *Stream, batch *outbox.Batch, err error) {
	st, view := ep.streams.take(ep), ep.Roster.View()
	st.mu.Lock()
	st.id, st.open = st.id+1<<slotBits, true
	st.collector = collector{
		contentType: req.To.ContentType, deadline: deadline, notBefore: wire.Time(req.NotBefore), peers: st.peers, unread: st.unread,
	}
	dest, err := st.expect(view, req)
	req.Ask = st.id
	st.mu.Unlock()

	var c outbox.Callback
	if !deadline.IsZero() { // the caller of a Request waits for the batch itself
		c = outbox.Callback{Listener: &ep.streams, Tag: req.Ask}
	}
	switch {
	case err != nil:
	case ep.streams.slots.Load() == nil:
		err = broker.ErrClosed
	case req.Answers != nil:
		req.ContentType = req.To.ContentType
		batch, err = req.Answers.Send(l, &req.Envelope, c)
	default:
		batch, err = st.publish(l, view, req, dest, c)
	}
	if err != nil {
		st.Close()
		return nil, nil, err
	}
	return st, batch, nil
}

// publish queues the request, for its topic or straight for one replica.
func (st *Stream) publish(l wait.Limit, view *roster.View, req *Request, dest outbox.Dest, c outbox.Callback) (*outbox.Batch, error) {
	ep, to := st.endpoint, dest
	if req.Deadline == 0 {
		t, err := ep.Outbox.Add(l, to, &req.Envelope, c)
		return t.Batch, err
	}
	var p pick
	if consumer := soleConsumer(view, req); consumer != nil {
		if p = st.choose(l, req.To, consumer, req.Now); p.token != 0 {
			to, req.CallType = outbox.Dest{Kind: wire.Calls, Service: dest.Service, Instance: p.token}, dest.ContentType
		}
	}
	t, err := ep.Outbox.Add(l, to, &req.Envelope, c)
	req.CallType = ""
	st.mu.Lock()
	defer st.mu.Unlock()
	st.sent, st.pick, st.replica = sent{req.Envelope, dest, t.Sequence, t.Number}, p, p.token
	return t.Batch, err
}

// soleConsumer returns the service that alone gets a call, if its replicas take calls
// straight from their callers.
func soleConsumer(view *roster.View, req *Request) (sole *roster.Consumer) {
	if req.To.ID != "" || req.NotBefore != 0 {
		return nil
	}
	consumers := view.Consumers(req.To.ContentType)
	for i := range consumers {
		if c := &consumers[i]; req.To.Service == "" || req.To.Service == c.Members[0].Name {
			if sole != nil || c.Workers == 0 {
				return nil
			}
			sole = c
		}
	}
	return sole
}

// expect adds a peer for each responder that will get a request, and returns
// the request's destination.
func (c *collector) expect(v *roster.View, req *Request) (dest outbox.Dest, err error) {
	if r := req.Answers; r != nil {
		switch c.done = r.endpoint == nil; { // a response to an event goes nowhere
		case !c.done:
			c.peers = append(c.peers, peer{name: r.to.Name, id: r.to.ID, token: r.to.Token, endless: true, conversing: true})
		case !c.openEnded():
			return dest, outbox.ErrNoResponders
		}
		return dest, nil
	}
	to := req.To
	dest.ContentType, dest.Service = to.ContentType, to.Service
	if to.ID != "" {
		member, err := to.Instance(v)
		if err != nil {
			return dest, err
		}
		sub, _ := member.Sub(to.ContentType)
		dest.Instance = member.Token
		c.peers = append(c.peers, peer{name: to.Service, id: to.ID, token: dest.Instance, endless: sub.Endless})
		return dest, c.skipPaused(v)
	}
	for _, consumer := range v.Consumers(to.ContentType) {
		switch first := consumer.Members[0]; {
		case to.Service != "" && to.Service != first.Name:
		case consumer.Shared:
			c.peers = append(c.peers, peer{name: first.Name, shared: true, endless: consumer.Endless, breaks: consumer.Breaks})
		default:
			c.peers = append(c.peers, peer{name: first.Name, id: first.ID, token: first.Token, endless: consumer.Endless})
		}
	}
	switch {
	case len(c.peers) > 0 || c.openEnded():
		return dest, c.skipPaused(v)
	case to.Service != "":
		return dest, fmt.Errorf("%w in service %q", outbox.ErrNoResponders, to.Service)
	}
	return dest, outbox.ErrNoResponders
}

// deliver passes a reply to its stream.
func (ep *Endpoint) deliver(from *delivery.Origin, e *wire.Envelope) {
	r := newResponse(from, e)
	switch {
	case e.Step == wire.More && e.Ask != 0:
		r.Asked = &Responder{endpoint: ep, to: from, ask: e.Ask, endless: true, credit: maxCredit}
	case e.Step == wire.Lost:
		r.Time = time.Now().UnixNano()
	}
	if st := ep.streams.lock(e.Answer); st != nil {
		if s := st.pick.shortcut; s != nil && s.slow.Load() != e.Slow {
			s.slow.Store(e.Slow)
		}
		st.add(&r, e)
		st.unlockAndWake()
	} else if e.Blocked {
		ep.grant(grant{responder: from.Token, run: e.Run})
	}
}

func (ep *Endpoint) grant(g grant) {
	e := wire.Envelope{Answer: g.run, Step: wire.Credit, Seq: uint64(g.credit)}
	if g.credit == 0 {
		e.Step = wire.Stop
	}
	ep.Outbox.Notify(wire.Replies, g.responder, &e)
}

// check applies the passing of time, and reports whether the stream has been
// waiting for a responder.
func (st *Stream) check(view *roster.View, now time.Time) (waiting bool) {
	var again sent
	st.mu.Lock()
	waiting = st.open && st.collector.check(view, now, st.endpoint.Timeout.Duration)
	if st.resend && !st.done && st.sent.sequence != 0 {
		st.resend, st.replica, again = false, 0, st.sent
		again.envelope.Payload, again.envelope.Header = bytes.Clone(again.envelope.Payload), maps.Clone(again.envelope.Header)
	}
	st.unlockAndWake()
	// A replica of the last release would run the request twice.
	if again.sequence != 0 && !view.Outdated(&roster.Audience{ContentType: again.dest.ContentType}) {
		st.endpoint.Outbox.Resend(again.dest, again.sequence, again.number, &again.envelope)
	}
	return waiting
}

// unlockAndWake is unlock, and wakes the reader if there is something for it.
func (st *Stream) unlockAndWake() {
	readable, forward := st.open && (st.done || st.head < len(st.unread)), st.forward
	wake := readable && st.reader == asleep
	if wake {
		st.reader = woken
		st.endpoint.Outbox.Cork.Woke(1)
	}
	st.unlock()
	if readable && forward != nil {
		forward()
	} else if wake {
		st.wakeup.Send()
	}
}

// unlock releases mu, and then sends the credit that the collector has granted.
func (st *Stream) unlock() {
	grants := st.grants
	st.grants = nil
	st.mu.Unlock()
	for _, g := range grants {
		st.endpoint.grant(g)
	}
}

// Next waits for the next response. It reports false at the end of the stream,
// with an error if the stream was cut short.
func (st *Stream) Next(ctx context.Context, into *Response) (bool, error) {
	var interrupted error
	for {
		st.mu.Lock()
		wasWoken, found, done, err := st.reader == woken, st.pop(into), st.done, st.err
		if st.reader = awake; !found && !done && interrupted == nil {
			st.reader = asleep
		}
		st.unlock()
		if wasWoken {
			st.endpoint.Outbox.Cork.Ran(1)
		}
		switch {
		case found:
			return true, nil
		case interrupted != nil:
			return false, interrupted
		case done:
			return false, err
		}
		interrupted = wait.On(ctx).For(st.wakeup)
	}
}

// First waits for the first response that is neither empty nor an error. If no
// responder has one, it takes a handler's error, else ErrResponderLost, else an
// empty response. If the stream is cut short, it returns why, and best holds
// the best response so far.
func (st *Stream) First(ctx context.Context, best *Response) error {
	for bestRank := rankNone; bestRank != rankAnswer; {
		var next Response
		more, err := st.Next(ctx, &next)
		switch {
		case !more && err == nil && bestRank == rankNone:
			return fmt.Errorf("%w: all have left", ErrResponderLost)
		case !more:
			return err
		case next.rank() > bestRank:
			*best, bestRank = next, next.rank()
		}
	}
	return nil
}

// Close drops the responses that are unread or still to come. The stream must
// not be used afterwards.
func (st *Stream) Close() {
	st.mu.Lock()
	st.discard()
	p := st.pick
	st.open, st.forward, st.sent, st.pick, st.nested = false, nil, sent{}, pick{}, nil
	st.unlock()
	p.done()
	st.endpoint.streams.release(st)
}
