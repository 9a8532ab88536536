package rpc

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
)

// sweepInterval is how often open streams are checked for timeouts and for lost
// responders.
const sweepInterval = 250 * time.Millisecond

// slotBits is the number of low bits of a correlation ID that name a slot.
const slotBits = 28

// streams holds the streams of an instance.
//
// A Stream serves one request after another, and keeps its slot. A correlation
// ID is the slot and, above it, how often the slot has been used. A call thus
// allocates no stream, and a reply finds its stream without a lock that all
// calls would share.
type streams struct {
	slots  atomic.Pointer[[]*Stream] // it only grows, under mu; nil once closed
	opened wait.Wakeup               // sent when a stream opens while idle is set

	_    [64]byte // keeps what each call writes off the cache line that each reply reads
	mu   sync.Mutex
	free []*Stream
	idle bool // the last sweep found no open stream
	_    [64]byte
}

// openLocked returns a locked stream that has a new correlation ID, and no responders yet.
func (ep *Endpoint) openLocked(deadline time.Time) *Stream {
	st := ep.streams.take(ep)
	st.mu.Lock()
	st.id, st.open = st.id+1<<slotBits, true
	st.collector = collector{deadline: deadline, peers: st.peers, unread: st.unread}
	return st
}

// take returns a stream that is not in use. After close it has no slot.
func (ss *streams) take(ep *Endpoint) *Stream {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if ss.idle {
		ss.idle = false
		ss.opened.Send()
	}
	if last := len(ss.free) - 1; last >= 0 {
		st := ss.free[last]
		ss.free = ss.free[:last]
		return st
	}
	st := &Stream{endpoint: ep, wakeup: wait.NewWakeup()}
	if slots := ss.slots.Load(); slots != nil {
		st.id = uint64(len(*slots))
		ss.slots.Store(new(append(*slots, st)))
	}
	return st
}

func (ss *streams) release(st *Stream) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	ss.free = append(ss.free, st)
}

// lock returns the open stream with a correlation ID, locked, or nil.
func (ss *streams) lock(id uint64) *Stream {
	slots, slot := ss.slots.Load(), id&(1<<slotBits-1)
	if slots == nil || slot >= uint64(len(*slots)) {
		return nil
	}
	st := (*slots)[slot]
	st.mu.Lock()
	if st.id != id || !st.open {
		st.mu.Unlock()
		return nil
	}
	return st
}

// list returns all streams, or none if none is in use.
func (ss *streams) list() []*Stream {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	slots := *ss.slots.Load()
	if ss.idle = len(ss.free) == len(slots); ss.idle {
		return nil
	}
	return slots
}

// close returns all streams, and makes those that open later fail.
func (ss *streams) close() []*Stream {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	return *ss.slots.Swap(nil)
}

// Published ends the stream whose request could not be published.
func (ss *streams) Published(id uint64, err error) {
	if err == nil {
		return
	}
	st := ss.lock(id)
	if st == nil {
		return
	}
	defer st.unlockAndWake()
	switch {
	case !errors.Is(err, roster.ErrGone):
		st.end(err)
	case len(st.peers) == 1 && st.peers[0].shared:
		st.resend = true // to the other replicas
	default:
		st.end(fmt.Errorf("%w: %w", ErrResponderLost, err))
	}
}

// sweep ends the streams that have run out of time or will never finish. It
// sleeps while no stream is open.
func (ep *Endpoint) sweep(ctx context.Context) {
	for wait.Sleep(ctx, min(sweepInterval, ep.Timeout.Duration/16), nil) {
		all := ep.streams.list()
		if len(all) == 0 {
			_ = wait.On(ctx).For(ep.streams.opened) // the loop's condition sees the end of ctx
			continue
		}
		view, now, waiting := ep.Roster.View(), time.Now(), false
		for _, st := range all {
			waiting = st.check(view, now) || waiting
		}
		if waiting {
			ep.Roster.PollSoon()
		}
	}
}
