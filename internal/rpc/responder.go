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

// checkReader is how often a responder without credit checks that its reader is alive.
const checkReader = 500 * time.Millisecond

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
	shared, endless bool // these three are as in wire.Envelope
	attempt         int
	runTime         *runTime // of its handler, or nil

	mu      sync.Mutex
	sending bool          // a response has its number, and is being queued
	stopped bool          // the reader has gone
	ended   bool          // the last response has been sent
	changed chan struct{} // if not nil, closed when a waiting Send may go on
	run     uint64        // 0 until it streams
	seq     uint64
	credit  int
	first   chan<- result // gets the first response, if that is to be cached
}

// Send queues the next response, and first waits until the caller has the payload
// of a large one. The batch is nil if nobody wants it.
func (r *Responder) Send(l wait.Limit, e *wire.Envelope, c outbox.Callback) (*outbox.Batch, error) {
	if r.endpoint == nil {
		return nil, nil
	}
	spent, wanted, err := r.reserve(l, e)
	if !wanted {
		return nil, err
	}
	ep := r.endpoint
	if e.Blocked {
		ep.blocked.add(e.Run, r)
	}
	t, err := r.queue(l, e, c)
	if err != nil && e.Blocked {
		ep.blocked.remove(e.Run)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	r.sending = false
	r.broadcast()
	if err != nil {
		r.credit += spent
		if errors.Is(err, errReaderGone) && r.endless {
			return nil, nil // as in reserve
		}
		return nil, err
	}
	r.seq++
	r.ended = r.ended || e.Step != wire.More
	r.report(e)
	return t.Batch, nil
}

// reserve waits until e may be sent, gives it its number, and returns the credit that
// it has taken for it. Responses are queued one at a time, so that one which cannot
// be queued leaves no gap.
func (r *Responder) reserve(l wait.Limit, e *wire.Envelope) (spent int, wanted bool, err error) {
	r.mu.Lock()
	for r.sending || e.Step == wire.More && r.credit == 0 && !r.stopped && !r.ended {
		if r.changed == nil {
			r.changed = make(chan struct{})
		}
		changed, sending := r.changed, r.sending
		r.mu.Unlock()
		if sending {
			err = l.For(changed)
		} else {
			err = r.awaitCredit(l, changed)
		}
		if err != nil {
			return 0, false, err
		}
		r.mu.Lock()
	}
	defer r.mu.Unlock()
	switch {
	case r.ended:
		return 0, false, errStreamEnded
	case r.stopped && !r.endless:
		return 0, false, errReaderGone
	case r.stopped:
		return 0, false, nil // an error would make Consume run the request again
	case e.Step == wire.Last && r.seq > 0 && e.Payload == nil:
		e.Step = wire.Done
	case e.Step == wire.More:
		if r.run == 0 {
			r.run = r.endpoint.runs.Add(1)
		}
		spent = min(cost(e), r.credit)
		r.credit -= spent
		e.Blocked = r.credit == 0
	}
	e.Answer, e.Seq, e.Run, e.Attempt, e.Shared, e.Endless = r.ask, r.seq, r.run, r.attempt, r.shared, r.endless
	e.Slow, r.sending = r.runTime != nil && r.runTime.isSlow(), true
	return spent, true, nil
}

// awaitCredit waits a while for the reader to give more credit.
func (r *Responder) awaitCredit(l wait.Limit, changed <-chan struct{}) error {
	ctx, cancel := l.Within(checkReader)
	defer cancel()
	switch {
	case wait.On(ctx).For(changed) == nil:
	case r.readerIsGone():
		r.resume(0)
	case l.Err() != nil:
		return fmt.Errorf("%w: the caller is not reading its responses", l.Err())
	}
	return nil
}

func (r *Responder) readerIsGone() bool { return r.endpoint.Roster.Gone(r.to.Token, r.to.Via) }

// resume takes the reader's answer to a blocked response. No credit means that the
// reader has gone.
func (r *Responder) resume(credit int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.credit, r.stopped = credit, r.stopped || credit == 0
	r.broadcast()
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
	r.ended = true
	r.report(last)
	run := r.run
	r.mu.Unlock()
	if run != 0 {
		r.endpoint.blocked.remove(run)
	}
}

// report passes the first response to a cached query on to the cache. The
// channel has room for it. The caller holds mu.
func (r *Responder) report(e *wire.Envelope) {
	if r.first != nil {
		r.first <- resultOf(e)
		r.first = nil
	}
}
