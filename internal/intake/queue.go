// Package intake is the one way in for messages. It holds the bundles that a
// subscription has received, gives their envelopes to a bounded number of
// workers, and asks nsqd for as much as those workers can soon start.
package intake

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/wait"
)

const layoffInterval = 5 * time.Second

// Config connects a Queue to its subscription.
type Config struct {
	Workers int
	// Work runs one job. The job is to be settled then or later.
	Work func(Job)
	// HandBack publishes claimed records again, in bundles of the given size,
	// and releases them.
	HandBack func(p *Parcel, records [][]byte, size int)
	// Shared says that the messages are a service's, not this instance's.
	Shared bool
	// Alone reports whether no other replica could take them over.
	Alone func() bool
}

// A Queue is the received work of one subscription.
type Queue struct {
	config Config
	quiet  wait.Signal // once draining, fires when a parcel is settled or a worker rests

	mu        sync.Mutex
	wake      sync.Cond
	lanes     []*lane
	turn      int   // the lane to serve next
	resumed   []Job // go before any lane
	parcels   map[*Parcel]struct{}
	waiting   int // envelopes in lanes
	bytes     int // of the parcels in lanes
	held      int // bytes of all parcels
	largest   int // parcel so far
	workers   int
	busy      int
	parked    int
	rousing   bool // a worker has been woken and has not yet looked
	layoffs   int
	layoffDue bool
	draining  bool
	stopped   atomic.Bool // set under mu
	flow
}

// New returns an empty queue. It has no goroutine until there is work.
func New(config Config) *Queue {
	q := &Queue{config: config, parcels: map[*Parcel]struct{}{}}
	q.wake.L = &q.mu
	return q
}

// Put adds a parcel with at least one record. It never blocks.
func (q *Queue) Put(p *Parcel) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.adopt(p)
	if q.stopped.Load() || q.draining && q.transferable(p) {
		go q.handBack([]rest{{p, 0}}, uncut) // AwaitStopped waits for the parcel, and so for this
		return
	}
	l := q.lane(p.Link)
	l.parcels = append(l.parcels, p)
	q.waiting += len(p.Records)
	q.bytes += p.Size
	q.arrived(l, p)
	q.rouse()
}

// Divert takes a parcel that is not to run. On a goroutine of its own, it gives
// all records, claimed, to a function that is to release them.
func (q *Queue) Divert(p *Parcel, dispose func(records [][]byte)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.adopt(p)
	go dispose(p.claimFrom(0))
}

func (q *Queue) adopt(p *Parcel) {
	p.queue, p.claimed = q, make([]atomic.Bool, len(p.Records))
	p.open.Store(int32(len(p.Records)))
	q.parcels[p] = struct{}{}
	q.held += p.Size
	q.largest = max(q.largest, p.Size)
}

// Full reports whether the queue holds all that it should.
func (q *Queue) Full() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.full()
}

// Resume gives a job that a worker has set aside to the next free worker.
func (q *Queue) Resume(j Job) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.resumed = append(q.resumed, j)
	q.rouse()
}

// rouse wakes one worker, who will wake the next if work remains when it runs.
// Fast handlers thus get as many workers as there are cores, and slow ones as
// many as they are allowed.
func (q *Queue) rouse() {
	switch {
	case q.rousing || q.stopped.Load():
	case q.parked > 0:
		q.rousing = true
		q.wake.Signal()
	case q.workers < q.config.Workers:
		q.rousing = true
		q.workers++
		go q.work()
	}
}

func (q *Queue) work() {
	running := false
	defer func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.workers--
		if running {
			q.busy-- // the handler called runtime.Goexit
		}
		if q.waiting+len(q.resumed) > 0 {
			q.rouse() // it came while this worker still counted
		}
		q.quiet.Broadcast()
	}()

	q.mu.Lock()
	for q.rousing = false; !q.stopped.Load(); {
		job, ok := q.take()
		if !ok {
			if !q.park() {
				break
			}
			continue
		}
		q.busy++
		if q.waiting+len(q.resumed) > 0 {
			q.rouse()
		} else if q.busy < q.config.Workers {
			q.starved()
		}
		q.mu.Unlock()
		running = true
		q.config.Work(job)
		running = false
		q.mu.Lock()
		q.busy--
	}
	q.mu.Unlock()
}

// park waits for work, and reports whether the worker is to go on.
func (q *Queue) park() bool {
	q.starved()
	if q.draining {
		q.quiet.Broadcast()
	}
	if !q.layoffDue {
		q.layoffDue = true
		time.AfterFunc(layoffInterval, q.layOff)
	}
	layoffs := q.layoffs
	q.parked++
	q.wake.Wait()
	q.parked--
	q.rousing = false
	return q.layoffs == layoffs || q.waiting+len(q.resumed) > 0
}

// layOff ends the workers that are idle.
func (q *Queue) layOff() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.layoffDue = false
	q.layoffs++
	q.wake.Broadcast()
}

// take returns the next job. Lanes take turns, so that a backlog on one nsqd
// does not starve the others.
func (q *Queue) take() (Job, bool) {
	q.reopen()
	if len(q.resumed) > 0 {
		job := q.resumed[0]
		q.resumed = slices.Delete(q.resumed, 0, 1)
		return job, true
	}
	if q.waiting == 0 {
		return Job{}, false
	}
	for ; ; q.turn++ {
		if q.turn >= len(q.lanes) {
			q.turn = 0
		}
		if l := q.lanes[q.turn]; len(l.parcels) > 0 {
			p := l.parcels[0]
			p.next++
			if p.next == len(p.Records) {
				l.pop()
				q.bytes -= p.Size
			}
			q.turn++
			q.waiting--
			q.started++
			return Job{p, p.next - 1}, true
		}
	}
}

func (q *Queue) settled(p *Parcel) {
	q.mu.Lock()
	throttled := q.overloaded()
	delete(q.parcels, p)
	q.held -= p.Size
	if throttled && q.waiting == 0 && q.busy < q.config.Workers {
		q.starved()
	}
	draining := q.draining
	q.mu.Unlock()
	if draining {
		q.quiet.Broadcast()
	}
}
