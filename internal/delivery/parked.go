package delivery

import (
	"maps"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
)

// maxParked is how many parked bundles a link's RDY count makes room for. nsqd allows
// a count of 2,500 by default.
const maxParked = 2000

// parking is the part of a queue that counts the bundles which are in flight without
// having jobs: those with a claim, and checkpoints. The queue's lock guards it.
type parking struct {
	parked      map[*bundle]bool // whether its link's RDY count has been raised for it
	parkedBytes int
	checkpoints map[uint64]*bundle // the bundles whose checkpoint has yet to arrive
	sweeper     *time.Timer        // nil unless it is running
}

// park counts a bundle until unpark.
func (q *queue) park(b *bundle) {
	q.mu.Lock()
	defer q.unlock()
	q.parkLocked(b)
}

func (q *queue) parkLocked(b *bundle) {
	q.parked[b] = false
	q.parkedBytes += b.size
	q.startSweeper()
}

// stepAside lets the link of a parked bundle deliver one more, since this one may
// stay for long. It reports false if too many are parked for that.
func (q *queue) stepAside(b *bundle) bool {
	q.mu.Lock()
	defer q.unlock()
	q.stepAsideLocked(b)
	return q.parked[b]
}

func (q *queue) stepAsideLocked(b *bundle) {
	if raised, parked := q.parked[b]; parked && !raised && q.parkedBytes <= maxWaitingBytes && len(q.parked) <= maxParked {
		q.parked[b] = true
		q.laneFor(b.link).parked++
	}
}

// unpark undoes park, and does nothing for any other bundle.
func (q *queue) unpark(b *bundle) {
	q.mu.Lock()
	defer q.unlock()
	if raised, parked := q.parked[b]; parked {
		delete(q.parked, b)
		q.parkedBytes -= b.size
		if l := q.lane(b.link); raised && l != nil {
			l.parked = max(l.parked-1, 0)
		}
	}
}

func (q *queue) listParked() []*bundle {
	q.mu.Lock()
	defer q.unlock()
	return slices.Collect(maps.Keys(q.parked))
}

// expectCheckpoint records the ID of a bundle's latest checkpoint.
func (q *queue) expectCheckpoint(b *bundle, id uint64) {
	q.mu.Lock()
	defer q.unlock()
	delete(q.checkpoints, b.expected)
	q.checkpoints[id], b.expected = b, id
}

// adoptCheckpoint parks a checkpoint for its bundle, and returns whose NSQ message
// is no longer needed. That is the checkpoint itself if no bundle expects it.
func (q *queue) adoptCheckpoint(c *bundle) (replaced *bundle) {
	q.mu.Lock()
	defer q.unlock()
	b := q.checkpoints[c.Checkpoint]
	if b == nil {
		return c
	}
	delete(q.checkpoints, c.Checkpoint)
	if replaced = b.checkpoint; replaced == nil {
		replaced = b
	}
	b.checkpoint = c
	q.parkLocked(c)
	q.stepAsideLocked(c)
	return replaced
}

// passed says that a link has delivered a bundle that did not stay in flight. Such
// bundles are bounded by other means, so the link may deliver many.
func (q *queue) passed(link *broker.Link) {
	q.mu.Lock()
	defer q.unlock()
	if l := q.laneFor(link); len(l.bundles) == 0 {
		l.ready = max(l.ready, passingReady)
	}
}

func (q *queue) startSweeper() {
	if q.sweeper == nil && !q.stopped.Load() {
		q.sweeper = time.AfterFunc(sweepInterval, q.runSweep)
	}
}

func (q *queue) runSweep() {
	var tracked []*bundle
	q.mu.Lock()
	for b := range q.bundles {
		if b.tracked {
			tracked = append(tracked, b)
		}
	}
	q.unlock()

	q.sweep(tracked)

	q.mu.Lock()
	defer q.unlock()
	if q.sweeper = nil; len(q.bundles)+len(q.parked) > 0 {
		q.startSweeper()
	}
}
