package rpc

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wait"
)

// sweepInterval is how often open streams are checked for timeouts and for lost
// responders.
const sweepInterval = 250 * time.Millisecond

// streams holds the open streams of an instance by their correlation IDs.
type streams struct {
	opened wait.Wakeup // sent when a stream opens while idle is set

	mu     sync.Mutex
	open   map[uint64]*Stream // nil once closed
	lastID uint64
	idle   bool // the last sweep found no stream
}

// add gives a stream its ID.
func (ss *streams) add(st *Stream) error {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if ss.open == nil {
		return broker.ErrClosed
	}
	if ss.idle {
		ss.idle = false
		ss.opened.Send()
	}
	ss.lastID++
	st.id, ss.open[ss.lastID] = ss.lastID, st
	return nil
}

func (ss *streams) get(id uint64) *Stream {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	return ss.open[id]
}

func (ss *streams) remove(id uint64) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	delete(ss.open, id)
}

func (ss *streams) list() []*Stream {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	ss.idle = len(ss.open) == 0
	return slices.Collect(maps.Values(ss.open))
}

// close returns the open streams, and refuses new ones.
func (ss *streams) close() []*Stream {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	open := slices.Collect(maps.Values(ss.open))
	ss.open = nil
	return open
}

// sweep ends the streams that have run out of time or will never finish. It
// sleeps while no stream is open.
func (ep *Endpoint) sweep(ctx context.Context) {
	for wait.Sleep(ctx, min(sweepInterval, ep.Timeout.Duration/16), nil) {
		open := ep.streams.list()
		if len(open) == 0 {
			_ = wait.On(ctx).For(ep.streams.opened) // the loop's condition sees the end of ctx
			continue
		}
		view, now, waiting := ep.Roster.View(), time.Now(), false
		for _, st := range open {
			st.update(func(c *collector) { waiting = c.check(tempView{view, ep.Roster}, now, ep.Timeout.Duration) || waiting })
		}
		if waiting {
			ep.Roster.Hurry()
		}
	}
}
