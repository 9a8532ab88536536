package rpc

import (
	"context"
	"fmt"
	"strings"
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
	view := ep.Roster.View()
	st = ep.openLocked(deadline)
	st.contentType, st.notBefore = req.To.ContentType, wire.Time(req.NotBefore)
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
