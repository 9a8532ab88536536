package rpc

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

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
	// A replica that reads only version 1 of the wire format would run the request twice.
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
		st.endpoint.Outbox.Cork.Woke()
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
			st.endpoint.Outbox.Cork.Ran()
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
