package standby

import (
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wire"
)

// A verdict says what is to become of a copy whose numbers are not finished.
type verdict int

const (
	keep    verdict = iota
	drop            // nsqd has delivered the original, or an operator has removed it
	promote         // the original may be lost
)

// nsqd may release a deferred original up to lateTimer times Waits.Drained late, because
// it scans only a few channels at a time.
const lateTimer = 4

// A sample is what one nsqd has said of the originals' queue.
type sample struct {
	broker.Record
	drained  bool // nothing waits in the queue
	paused   bool
	deferred bool // some message waits for its time
	// nsqd has looked at some time between these two.
	asked, answered time.Time
}

// A history is what the samples of one node add up to.
type history struct {
	broker.Record          // the latest
	recent        []sample // those that were drained, and have no second one yet
	// What was in the queue before this time has left it.
	drainedBefore time.Time
	// At this time the queue was drained, and had no deferred message either.
	emptyAt time.Time
}

// A rule judges the copies of one queue. It has no lock, clock or I/O of its own.
type rule struct {
	Waits
	nodes map[uint64]*history
	// These are when any node has last answered, and last said that the queue is paused.
	sampled, paused time.Time
}

func newRule(w Waits) rule { return rule{Waits: w, nodes: map[uint64]*history{}} }

// observe takes a sample. One alone proves nothing, since nsqd shows no depth for a
// message that is on its way to a channel, or that waits for a late timer.
func (r *rule) observe(node uint64, s sample) {
	if r.sampled = s.answered; s.paused {
		r.paused = s.answered
	}
	h := r.nodes[node]
	// Markers go only with a restart, which may be too quick to change Started.
	if h == nil || h.Started != s.Started || slices.ContainsFunc(h.Markers, func(m string) bool { return !slices.Contains(s.Markers, m) }) {
		h = new(history)
		r.nodes[node] = h
	}
	s.Damaged = s.Damaged || h.Damaged
	if h.Record = s.Record; !s.drained || s.paused {
		return
	}
	if !s.deferred {
		h.emptyAt = s.asked
	}
	h.recent = append(slices.DeleteFunc(h.recent, func(first sample) bool {
		confirmed := s.asked.Sub(first.answered) >= r.Drained
		if confirmed {
			h.drainedBefore = first.asked
		}
		return confirmed
	}), s)
}

// judge returns the verdict on a copy. ready is when its original was written and
// due, and gone is how long the original's node has been out of use.
//
// A restart alone promotes nothing, because the originals usually return from disk.
func (r *rule) judge(o wire.Original, ready time.Time, gone time.Duration, now time.Time) verdict {
	// A promotion would get round a pause, which the node that is lost may have shared.
	lost := promote
	if now.Sub(r.sampled) > r.Drained/2 || now.Sub(r.paused) < r.Drained {
		lost = keep
	}
	switch h := r.nodes[o.Node]; {
	case gone >= r.Gone:
		return lost
	case h == nil || !ready.Before(h.drainedBefore):
		return keep
	case !h.Kept(o.Started, o.Marker):
		return lost
	case o.Delay > 0 && !ready.Before(h.emptyAt) && !ready.Add(lateTimer*r.Drained).Before(h.drainedBefore):
		return keep
	}
	return drop
}

// absences knows for how long each node has been out of use. It has no lock, clock or
// I/O of its own.
type absences struct {
	since    time.Time // this instance has been able to observe the cluster since then
	last     time.Time // of the latest observation
	lastSeen map[uint64]time.Time
}

// observe takes the nodes that are in use now. If there are none, or this process has
// not looked for longer than maxPause, the fault may be its own.
func (a *absences) observe(usable []uint64, now time.Time, maxPause time.Duration) {
	if len(usable) == 0 || now.Sub(a.last) > maxPause {
		a.since, a.lastSeen = now, map[uint64]time.Time{}
	}
	a.last = now
	for _, node := range usable {
		a.lastSeen[node] = now
	}
}

// of returns for how long a node had been out of use at the latest observation.
func (a *absences) of(node uint64) time.Duration {
	if seen, ok := a.lastSeen[node]; ok {
		return a.last.Sub(seen)
	}
	return a.last.Sub(a.since)
}
