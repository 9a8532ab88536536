package rpc

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wire"
)

// A cancellation is remembered for at least cancelledFor, unless maxCancelled later
// ones come first. Forgetting one only lets its request run.
const cancelledFor, maxCancelled = time.Minute, 1 << 18

// A requestID names a request among those of all callers.
type requestID struct{ caller, ask uint64 }

// cancellations knows which requests their callers have given up.
type cancellations struct {
	any atomic.Bool // spares the lock while there are none

	mu         sync.Mutex
	young, old map[requestID]struct{}
	timer      *time.Timer
	watching   map[requestID]*requestContext // those that somebody waits on
}

// add records a cancellation, and ends the context of a handler that is running.
func (cs *cancellations) add(id requestID) {
	cs.mu.Lock()
	if cs.young == nil || len(cs.young) >= maxCancelled {
		cs.young, cs.old = map[requestID]struct{}{}, cs.young
	}
	cs.young[id] = struct{}{}
	if !cs.any.Swap(true) {
		cs.timer = time.AfterFunc(cancelledFor, cs.age)
	}
	running := cs.watching[id]
	cs.mu.Unlock()
	if running != nil {
		running.abort()
	}
}

func (cs *cancellations) age() {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if cs.young, cs.old = nil, cs.young; cs.old == nil {
		cs.any.Store(false)
	} else {
		cs.timer.Reset(cancelledFor)
	}
}

func (cs *cancellations) has(id requestID) bool {
	if !cs.any.Load() {
		return false
	}
	cs.mu.Lock()
	defer cs.mu.Unlock()
	_, young := cs.young[id]
	_, old := cs.old[id]
	return young || old
}

// watch has a later cancellation of a request end its context. A nil one undoes that.
func (cs *cancellations) watch(id requestID, c *requestContext) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	if c == nil {
		delete(cs.watching, id)
		return
	}
	if cs.watching == nil {
		cs.watching = map[requestID]*requestContext{}
	}
	cs.watching[id] = c
}

// Cancel tells the responders that have not finished that nobody waits for them any
// more. Close the stream afterwards.
func (st *Stream) Cancel() {
	view := st.endpoint.Roster.View()
	st.mu.Lock()
	st.cancelAndUnlock(view)
}

func (st *Stream) cancelAndUnlock(view *roster.View) {
	var tokens []uint64
	ask := st.id
	expired := (!st.done || st.err != nil) && time.Now().After(st.deadline) // the responders know that
	for _, p := range st.peers {
		switch {
		case p.done || expired:
		case p.token != 0:
			if m := view.Recall(p.token); m != nil && !m.Outdated() {
				tokens = append(tokens, p.token)
			}
		default: // a hand-back may have taken the request to any replica
			for _, m := range view.Siblings(p.name, 0) {
				if !m.Outdated() {
					tokens = append(tokens, m.Token)
				}
			}
		}
	}
	st.mu.Unlock()
	for _, token := range tokens {
		st.endpoint.Outbox.Notify(wire.Replies, token, &wire.Envelope{Step: wire.Cancel, Answer: ask})
	}
}
