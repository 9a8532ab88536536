package rpc

import (
	"maps"
	"sync"
)

// blocked holds the responders that have used their credit, until their readers answer.
type blocked struct {
	mu      sync.Mutex
	byRun   map[uint64]*Responder
	pruneAt int // the size at which those whose reader has died are removed
}

func (b *blocked) add(run uint64, r *Responder) {
	var all map[uint64]*Responder
	b.mu.Lock()
	if len(b.byRun) >= b.pruneAt {
		all, b.pruneAt = maps.Clone(b.byRun), 2*len(b.byRun)+16
	}
	if b.byRun == nil {
		b.byRun = map[uint64]*Responder{}
	}
	b.byRun[run] = r
	b.mu.Unlock()

	for run, r := range all {
		if r.readerIsGone() && b.remove(run) != nil {
			r.resume(0)
		}
	}
}

// remove returns the responder of a run, or nil if it is not blocked.
func (b *blocked) remove(run uint64) *Responder {
	b.mu.Lock()
	defer b.mu.Unlock()
	r := b.byRun[run]
	delete(b.byRun, run)
	return r
}
