package colony

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// window is the credit of a response stream: 256 small responses, or 1 MiB.
	window     = 256
	creditUnit = 4096
	// askAgain is how often a responder without credit repeats its Pause.
	askAgain = 500 * time.Millisecond
)

var (
	errStreamEnded = errors.New("the handler has returned, which ended its responses; use Consume to respond later")
	errReaderGone  = fmt.Errorf("the caller reads no more responses: %w", context.Canceled)
)

// cost returns the credit that a response uses.
func cost(e *wire.Envelope) int32 {
	size := len(e.Payload)
	for key, value := range e.Header {
		size += len(key) + len(value)
	}
	return int32(1 + size/creditUnit)
}

// A reply is the responder's end of a stream. It numbers the responses to one
// request and keeps them within the reader's credit. The zero value discards
// them.
type reply struct {
	s   *Service
	to  *intake.Origin
	ask uint64

	mu      sync.Mutex
	seq     uint64
	pause   *pause          // not nil while there is no credit
	first   chan<- computed // gets the first response, if that is to be cached
	credit  int32
	stopped bool // the reader has gone
	ended   bool

	shared, endless bool // as in wire.Envelope
}

// A pause is a responder's wait for credit.
type pause struct {
	id, seq  uint64
	answered context.Context
	answer   context.CancelFunc
	credit   int32 // 0 to stop; set before answer is called
	once     sync.Once
}

// send queues the next reply. The batch is nil if nobody wants it.
func (r *reply) send(l wait.Limit, e *wire.Envelope, n outbox.Notice) (*outbox.Batch, error) {
	if r.s == nil {
		return nil, nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for e.Step == wire.More && r.credit <= 0 && !r.stopped && !r.ended {
		if err := r.awaitCredit(l); err != nil {
			return nil, fmt.Errorf("%w: the caller is not reading its responses", err)
		}
	}
	switch {
	case r.ended:
		return nil, errStreamEnded
	case r.stopped && !r.endless:
		return nil, errReaderGone
	case r.stopped:
		return nil, nil // an error would make Consume run the request again
	case e.Step == wire.Last && r.seq > 0 && e.Payload == nil:
		e.Step = wire.Done
	}
	batch, err := r.add(l, e, r.seq, n)
	if err == nil {
		r.seq++
		r.credit -= cost(e)
		r.ended = e.Step != wire.More
		r.report(e)
	}
	return batch, err
}

func (r *reply) add(l wait.Limit, e *wire.Envelope, seq uint64, n outbox.Notice) (*outbox.Batch, error) {
	e.Answer, e.Seq, e.Shared, e.Endless = r.ask, seq, r.shared, r.endless
	// The node by which the request came is one that the caller can reach.
	return r.s.outbox.Add(l, outbox.Dest{Kind: wire.Replies, Instance: r.to.Token, Via: r.to.Via}, e, n)
}

// awaitCredit asks for credit and waits a while for it, without the lock.
func (r *reply) awaitCredit(l wait.Limit) error {
	if r.pause == nil {
		r.pause = &pause{id: r.s.serial.Add(1), seq: r.seq}
		r.pause.answered, r.pause.answer = context.WithCancel(context.Background())
		r.seq++
	}
	p := r.pause
	r.s.pauses.Store(p.id, p)
	defer r.s.pauses.Delete(p.id)
	if _, err := r.add(l, &wire.Envelope{Step: wire.Pause, Ask: p.id}, p.seq, outbox.Notice{}); err != nil {
		return err
	}

	r.mu.Unlock()
	ctx, cancel := l.Within(askAgain)
	_ = wait.On(ctx).For(p.answered.Done()) // the limit is checked below
	cancel()
	if r.s.roster.Gone(r.to.Token, r.to.Via) {
		p.resolve(0)
	}
	r.mu.Lock()

	if p.answered.Err() == nil {
		return l.Err()
	}
	if r.pause == p {
		r.pause, r.credit, r.stopped = nil, p.credit, p.credit == 0
	}
	return nil
}

func (p *pause) resolve(credit int32) {
	p.once.Do(func() {
		p.credit = credit
		p.answer()
	})
}

// resume takes the reader's answer to a Pause.
func (s *Service) resume(e *wire.Envelope) {
	p, waiting := s.pauses.Load(e.Answer)
	if waiting && e.Step == wire.Stop {
		p.(*pause).resolve(0)
	} else if waiting && e.Seq > 0 {
		p.(*pause).resolve(int32(min(e.Seq, window)))
	}
}

// report passes a query's first reply to the cache. The caller holds mu.
func (r *reply) report(e *wire.Envelope) {
	switch {
	case r.first == nil:
		return
	case e == nil:
		r.first <- computed{err: errAbandoned}
	case e.Step == wire.Failed:
		r.first <- computed{err: &Error{e.Code, e.Text}}
	default:
		r.first <- computed{record: (&wire.Envelope{ContentType: e.ContentType, Header: e.Header, Payload: e.Payload}).Record()}
	}
	r.first = nil
}

// end closes the stream without sending e, its last reply, which may be nil.
func (r *reply) end(e *wire.Envelope) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ended = true
	r.report(e)
}
