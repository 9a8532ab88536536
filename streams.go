package colony

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// sweepInterval is how often open streams are checked for timeouts and lost
// responders.
const sweepInterval = 250 * time.Millisecond

// streams routes replies to the open requests of a service.
//
// A stream is used again and again, and keeps its slot. A correlation ID is the
// slot and, above it, how often it has been used, so a reply finds its stream
// without a map or a lock that all calls would share.
type streams struct {
	s        *Service
	slots    atomic.Pointer[[]*stream] // only grows, under mu; nil once closed
	opened   wait.Wakeup
	stop     context.CancelFunc
	sweeping sync.WaitGroup

	_         [64]byte // keeps what each call writes off the cache line that each reply reads
	mu        sync.Mutex
	free      []*stream
	unwatched bool // the next stream to open must ring opened
	_         [64]byte
}

const (
	slotBits = 28
	// maxKept bounds the room for sources and items that a free stream keeps.
	maxKept = 16
)

func (ss *streams) start(s *Service) {
	ss.s, ss.opened = s, wait.NewWakeup()
	ss.slots.Store(new([]*stream))
	var ctx context.Context
	ctx, ss.stop = context.WithCancel(context.Background())
	ss.sweeping.Go(func() { ss.watch(ctx) })
}

// open starts a stream for the responses to m. The caller must close it.
func (ss *streams) open(m *Message, messageID string, ofRequest bool, deadline time.Time) (*stream, error) {
	st := ss.take()
	st.mu.Lock()
	st.id += 1 << slotBits
	st.exchange = exchange{
		open: true, contentType: m.ContentType, messageID: messageID, ofRequest: ofRequest, deadline: deadline,
		sources: st.sources, items: st.items,
	}
	err := st.expect(ss.s.roster.View(), m)
	if err == nil && ss.slots.Load() == nil {
		err = ErrClosed
	}
	if err == nil && ofRequest {
		st.channel = &channel{responses: make(chan Message, min(max(len(st.sources), 1), 16)), notBefore: m.NotBefore}
		st.push()
	}
	st.mu.Unlock()
	if err != nil {
		st.close()
		return nil, err
	}
	return st, nil
}

func (ss *streams) take() *stream {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if ss.unwatched {
		ss.unwatched = false
		ss.opened.Send()
	}
	if last := len(ss.free) - 1; last >= 0 {
		st := ss.free[last]
		ss.free = ss.free[:last]
		return st
	}
	st := &stream{all: ss, wakeup: wait.NewWakeup()}
	st.sources, st.items = st.firstSource[:0], st.firstItem[:0]
	if slots := ss.slots.Load(); slots != nil {
		st.id = uint64(len(*slots))
		ss.slots.Store(new(append(*slots, st)))
	}
	return st
}

// lock returns the open stream with a correlation ID, locked, or nil.
func (ss *streams) lock(id uint64) *stream {
	slots, slot := ss.slots.Load(), id&(1<<slotBits-1)
	if slots == nil || slot >= uint64(len(*slots)) {
		return nil
	}
	st := (*slots)[slot]
	st.mu.Lock()
	if !st.open || st.id != id {
		st.mu.Unlock()
		return nil
	}
	return st
}

// close makes later replies go unheard. The stream must not be used again.
func (st *stream) close() {
	st.mu.Lock()
	defer st.mu.Unlock()
	st.open = false
	st.discard()
	switch {
	case st.channel == nil:
	case st.channel.relaying != nil:
		close(st.channel.relaying) // relay releases the stream
		return
	default:
		st.push()
	}
	st.release()
}

func (st *stream) release() {
	sources, items := st.sources[:0], st.items[:0]
	clear(st.sources)
	if cap(sources)+cap(items) > maxKept {
		sources, items = st.firstSource[:0], st.firstItem[:0]
	}
	st.exchange = exchange{sources: sources, items: items}
	ss := st.all
	ss.mu.Lock()
	defer ss.mu.Unlock()
	ss.free = append(ss.free, st)
}

// deliver passes a reply to its stream. It never waits: credit bounds what a
// stream can hold.
func (ss *streams) deliver(from *intake.Origin, e *wire.Envelope) {
	it := newItem(ss.s, from, e)
	wanted, room := false, 0
	if st := ss.lock(e.Answer); st != nil {
		it.source = st.sourceOf(from, e)
		wanted = it.source >= 0
		if wanted && e.Step == wire.Lost {
			st.lose(it.source, "stopped handling the content type")
		} else if wanted && !st.add(e.Seq, &it) {
			room = window - st.sources[it.source].unread
		}
		st.mu.Unlock()
	}

	// A Pause is answered when the reader gets to it. If the responder asks
	// again before that, it gets what room a slow reader has made so far.
	if e.Step == wire.Pause && !wanted {
		ss.s.grant(from.Token, e.Ask, wire.Stop, 0)
	} else if e.Step == wire.Pause && room > 0 {
		ss.s.grant(from.Token, e.Ask, wire.Resume, room)
	}
}

// grant answers a responder's Pause.
func (s *Service) grant(responder, pause uint64, step wire.Step, credit int) {
	s.signal(responder, &wire.Envelope{Answer: pause, Step: step, Seq: uint64(max(credit, 0))})
}

// Published ends a stream whose request could not be published.
func (ss *streams) Published(id uint64, err error) {
	if err == nil {
		return
	}
	if errors.Is(err, roster.ErrGone) {
		err = fmt.Errorf("%w: %w", ErrResponderLost, err)
	}
	if st := ss.lock(id); st != nil {
		defer st.mu.Unlock()
		st.end(err)
	}
}

// watch sweeps the streams for as long as any is open.
func (ss *streams) watch(ctx context.Context) {
	for wait.Sleep(ctx, min(sweepInterval, ss.s.timeout.Duration/16), nil) {
		ss.mu.Lock()
		slots := *ss.slots.Load()
		idle := len(ss.free) == len(slots)
		ss.unwatched = idle
		ss.mu.Unlock()
		if idle {
			_ = wait.On(ctx).For(ss.opened) // the loop's condition sees the end of ctx
			continue
		}
		now := time.Now()
		for _, st := range slots {
			st.sweep(now)
		}
	}
}

// close ends every stream with ErrClosed, and refuses new ones.
func (ss *streams) close() {
	ss.stop()
	ss.sweeping.Wait()
	ss.mu.Lock()
	slots := *ss.slots.Swap(nil)
	ss.mu.Unlock()
	for _, st := range slots {
		st.mu.Lock()
		if st.open {
			st.end(ErrClosed)
		}
		st.mu.Unlock()
	}
}
