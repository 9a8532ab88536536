package rpc

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// repeatPause is how often a responder without credit repeats its Pause.
const repeatPause = 500 * time.Millisecond

var (
	errStreamEnded = errors.New("the handler has returned, which ended its responses; use Consume to respond later")
	errReaderGone  = fmt.Errorf("the caller reads no more responses: %w", context.Canceled)
)

// A Responder is the answering end of one request. It numbers the responses and
// keeps them within the reader's credit. The zero value discards them.
type Responder struct {
	endpoint        *Endpoint
	to              *delivery.Origin
	ask             uint64
	shared, endless bool // as in wire.Envelope

	mu      sync.Mutex
	sending bool          // a response has its number, and is being queued
	stopped bool          // the reader has gone
	ended   bool          // the last response has been sent
	changed chan struct{} // if not nil, closed when a waiting Send may go on
	seq     uint64
	credit  int
	pause   struct{ id, seq uint64 } // the id is 0 unless a Pause awaits its answer
	first   chan<- result            // gets the first response, if that is to be cached
}

// Send queues the next response. The batch is nil if nobody wants it.
func (r *Responder) Send(l wait.Limit, e *wire.Envelope, c outbox.Callback) (*outbox.Batch, error) {
	if r.endpoint == nil {
		return nil, nil
	}
	if wanted, err := r.reserve(l, e); !wanted {
		return nil, err
	}
	batch, err := r.add(l, e, c)

	r.mu.Lock()
	defer r.mu.Unlock()
	r.sending = false
	r.broadcast()
	if err == nil {
		r.seq++
		r.credit -= cost(e)
		r.ended = r.ended || e.Step != wire.More
		r.report(e)
	}
	return batch, err
}

// reserve waits until e may be sent, and gives it its number. Responses are
// queued one at a time, so that one which cannot be queued leaves no gap.
func (r *Responder) reserve(l wait.Limit, e *wire.Envelope) (wanted bool, err error) {
	r.mu.Lock()
	for r.sending || e.Step == wire.More && r.credit <= 0 && !r.stopped && !r.ended {
		if r.changed == nil {
			r.changed = make(chan struct{})
		}
		if !r.sending && r.pause.id == 0 {
			r.pause.id, r.pause.seq = r.endpoint.pauseIDs.Add(1), r.seq
			r.seq++
		}
		changed, sending, pause := r.changed, r.sending, r.pause
		r.mu.Unlock()
		if sending {
			err = l.For(changed)
		} else if err = r.awaitCredit(l, pause.id, pause.seq, changed); err != nil {
			err = fmt.Errorf("%w: the caller is not reading its responses", err)
		}
		if err != nil {
			return false, err
		}
		r.mu.Lock()
	}
	defer r.mu.Unlock()
	switch {
	case r.ended:
		return false, errStreamEnded
	case r.stopped && !r.endless:
		return false, errReaderGone
	case r.stopped:
		return false, nil // an error would make Consume run the request again
	case e.Step == wire.Last && r.seq > 0 && e.Payload == nil:
		e.Step = wire.Done
	}
	e.Seq, r.sending = r.seq, true
	return true, nil
}

func (r *Responder) add(l wait.Limit, e *wire.Envelope, c outbox.Callback) (*outbox.Batch, error) {
	e.Answer, e.Shared, e.Endless = r.ask, r.shared, r.endless
	// The node by which the request came is one that the caller can reach.
	return r.endpoint.Outbox.Add(l, outbox.Dest{Kind: wire.Replies, Instance: r.to.Token, Via: r.to.Via}, e, c)
}

// awaitCredit sends a Pause, and waits a while for its answer.
func (r *Responder) awaitCredit(l wait.Limit, id, seq uint64, changed <-chan struct{}) error {
	ep := r.endpoint
	ep.pauses.Store(id, r)
	defer ep.pauses.Delete(id)
	if _, err := r.add(l, &wire.Envelope{Step: wire.Pause, Ask: id, Seq: seq}, outbox.Callback{}); err != nil {
		return err
	}
	ctx, cancel := l.Within(repeatPause)
	defer cancel()
	if wait.On(ctx).For(changed) == nil {
		return nil
	}
	if ep.Roster.Gone(r.to.Token, r.to.Via) {
		r.resume(id, 0)
		return nil
	}
	return l.Err()
}

// resume takes the answer to a Pause. No credit means that the reader has gone.
func (r *Responder) resume(pause uint64, credit int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pause.id == pause {
		r.pause.id, r.credit, r.stopped = 0, credit, credit == 0
		r.broadcast()
	}
}

func (r *Responder) broadcast() {
	if r.changed != nil {
		close(r.changed)
		r.changed = nil
	}
}

// end refuses further responses. last is the response that was not sent because
// nobody waits for it any more, or nil.
func (r *Responder) end(last *wire.Envelope) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ended = true
	r.report(last)
}

// report passes the first response to a cached query on to the cache. The
// channel has room for it. The caller holds mu.
func (r *Responder) report(e *wire.Envelope) {
	if r.first != nil {
		r.first <- resultOf(e)
		r.first = nil
	}
}
