package delivery

import (
	"time"

	"github.com/colonymq/colony/internal/wire"
)

// The functions here are what a batcher needs of its subscription's queue.

// takeEvents returns up to n of the events that are next in a bundle. It leaves the
// bundle's last job to take, which also removes the bundle from its lane.
func (q *queue) takeEvents(b *bundle, n int) []Job {
	q.mu.Lock()
	defer q.unlock()
	if l := q.lane(b.link); l == nil || len(l.bundles) == 0 || l.bundles[0] != b {
		return nil
	}
	first := b.next
	for b.next < min(first+n, len(b.jobs)-1) && !wire.MayAsk(b.Records[b.next]) {
		b.next++
	}
	q.waiting -= b.next - first
	q.started += b.next - first
	return b.jobs[first:b.next]
}

// intake reports whether jobs wait for a worker, and whether some link has as many messages
// in flight as nsqd allows (--max-rdy-count).
func (q *queue) intake() (waiting, saturated bool) {
	var lanes []*lane
	q.mu.Lock()
	waiting, lanes = q.hasWork(), append(lanes, q.lanes...)
	q.unlock()
	for _, l := range lanes {
		if l.link != nil && l.link.Alive(time.Now()) {
			inFlight, ready := l.link.Load()
			saturated = saturated || inFlight >= ready && int64(ready) < l.wanted.Load()
		}
	}
	return waiting, saturated
}
