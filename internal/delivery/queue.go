package delivery

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wait"
)

// queueConfig connects a queue to its subscription. The queue calls these
// functions without its lock.
type queueConfig struct {
	ctx      context.Context // of the handlers
	workers  int
	cork     *outbox.Cork
	work     func(task, *Delivery)
	handBack func(jobs []*Job, size int)
	sweep    func(tracked []*bundle)
	watch    func(*queue) // limits the time of the runs; nil for no limit
	shared   bool         // the messages are the service's, not this instance's alone
	alone    func() bool  // no other replica could take them over
}

// A task is a job for a worker. If work is nil, it goes to the handler.
type task struct {
	job   *Job
	work  Work
	batch *batch // only in a batcher's pool, where job is its first
}

// A queue holds the bundles that a subscription has received. It has no
// goroutine until there is work.
type queue struct {
	queueConfig
	progress wait.Signal  // while draining, fires when a bundle completes or a worker rests
	stopped  atomic.Bool  // set under mu
	stalled  atomic.Bool  // all workers have long been busy
	batched  atomic.Int64 // the bytes of held that are in a batcher

	mu       sync.Mutex
	lanes    []*lane
	turn     int    // the lane to serve next
	resumed  []task // these go before any lane
	bundles  map[*bundle]struct{}
	waiting  int // envelopes in lanes
	bytes    int // of the bundles in lanes
	held     int // bytes of all bundles
	largest  int // the size of the largest bundle so far
	draining bool
	paused   bool // an operator has paused the subscription

	ticker    *time.Timer // nil unless it is running
	started   int         // envelopes that workers have taken since the last tick
	pace      int         // envelopes per tick, lately
	backedOff bool        // RDY is 0 until a worker comes back
	workerPool
	parking
	slots
}

// A lane holds the bundles of one link that still have jobs for the workers.
type lane struct {
	link    *broker.Link // nil for bundles that nsqd no longer holds
	bundles []*bundle
	prefetch
	parked int          // how many parked bundles the RDY count includes, beside ready
	wanted atomic.Int64 // the RDY count when the queue was last unlocked

	lone      *bundle // the last isolated message to arrive
	loneUntil time.Time
}

func newQueue(config queueConfig) *queue {
	q := &queue{queueConfig: config, bundles: map[*bundle]struct{}{}}
	q.parked, q.checkpoints = map[*bundle]bool{}, map[uint64]*bundle{}
	q.wake.L = (*queueLocker)(q)
	return q
}

// unlock releases mu, and then tells the links of any change to their RDY count.
func (q *queue) unlock() {
	var changed []*lane
	for _, l := range q.lanes {
		if ready := int64(q.readyOf(l)); l.link != nil && l.wanted.Load() != ready {
			l.wanted.Store(ready)
			changed = append(changed, l)
		}
	}
	ran := q.ran
	q.ran = false
	q.mu.Unlock()
	if ran {
		q.cork.Ran()
	}
	for _, l := range changed {
		// Another goroutine may be doing the same with a later count.
		for sent := int64(-1); sent != l.wanted.Load(); {
			sent = l.wanted.Load()
			l.link.SetReady(int(sent))
		}
	}
}

// queueLocker makes a worker that goes to sleep release the lock through unlock.
type queueLocker queue

func (q *queueLocker) Lock()   { q.mu.Lock() }
func (q *queueLocker) Unlock() { (*queue)(q).unlock() }

// put adds a bundle with at least one record. It never blocks.
func (q *queue) put(b *bundle) {
	var load int
	if b.link != nil {
		load, _ = b.link.Load()
	}
	q.mu.Lock()
	defer q.unlock()
	l := q.adopt(b)
	if q.stopped.Load() || q.draining && q.transferable(b) || q.evicts(b) || b.call && q.full() {
		l.inFlight++
		go q.giveUp([]rest{{b, 0}}, len(b.jobs)) // awaitStopped waits for the bundle, and so for this
		return
	}
	l.bundles = append(l.bundles, b)
	q.waiting += len(b.jobs)
	q.bytes += b.size
	l.arrived(load-l.parked, q.full())
	if b.link != nil && b.Isolated {
		l.isolate()
		l.lone, l.loneUntil = b, b.arrived.Add(tick)
		if b.history().crashes > 0 {
			l.loneUntil = b.arrived.Add(longIsolation)
		}
	}
	q.startTicker()
	q.wakeWorker()
}

func (q *queue) startTicker() {
	if q.ticker == nil {
		q.ticker = time.AfterFunc(tick, q.rebalance)
	}
}

// divert takes a bundle that is not to run. On a goroutine of its own, it gives
// all the jobs, settled, to a function that is to complete them.
func (q *queue) divert(b *bundle, dispose func([]*Job)) {
	q.mu.Lock()
	defer q.unlock()
	q.adopt(b).inFlight++
	go dispose(b.settleFrom(0))
}

// adopt counts a bundle as held until it is complete, and returns its lane.
func (q *queue) adopt(b *bundle) *lane {
	b.makeJobs()
	q.bundles[b] = struct{}{}
	q.held += b.size
	q.largest = max(q.largest, b.size)
	if b.tracked {
		q.startSweeper()
	}
	return q.laneFor(b.link)
}

// laneFor returns the lane of a link, which it adds if there is none.
func (q *queue) laneFor(link *broker.Link) *lane {
	if l := q.lane(link); l != nil {
		return l
	}
	q.lanes = slices.DeleteFunc(q.lanes, func(l *lane) bool { return len(l.bundles) == 0 && l.link != nil && !l.link.Alive(time.Now()) })
	l := &lane{link: link, prefetch: prefetch{ready: 1}}
	l.wanted.Store(1)
	q.lanes = append(q.lanes, l)
	return l
}

func (q *queue) lane(link *broker.Link) *lane {
	for _, l := range q.lanes {
		if l.link == link {
			return l
		}
	}
	return nil
}

// resume gives a task to the next free worker.
func (q *queue) resume(t task) {
	q.mu.Lock()
	defer q.unlock()
	q.resumed = append(q.resumed, t)
	q.wakeWorker()
}

// mayStart reports whether jobs may start. Once the handlers are out of time they may not:
// a multicast job that is handed back comes straight back here, and would run again.
func (q *queue) mayStart() bool { return !q.paused && q.ctx.Err() == nil }

func (q *queue) hasWork() bool { return q.waiting+len(q.resumed) > 0 && q.mayStart() }

// take returns the next task. Lanes take turns, so that a backlog on one nsqd
// does not starve the others.
func (q *queue) take() (task, bool) {
	if !q.mayStart() {
		return task{}, false
	}
	if q.backedOff {
		q.backedOff = false
		q.setReady(1)
	}
	if len(q.resumed) > 0 {
		t := q.resumed[0]
		q.resumed = slices.Delete(q.resumed, 0, 1)
		return t, true
	}
	if q.waiting == 0 {
		return task{}, false
	}
	for q.turn >= len(q.lanes) || len(q.lanes[q.turn].bundles) == 0 {
		q.turn = (q.turn + 1) % len(q.lanes)
	}
	l := q.lanes[q.turn]
	b := l.bundles[0]
	b.next++
	if b.next == len(b.jobs) {
		l.bundles[0] = nil
		if len(l.bundles) == 1 {
			l.bundles = l.bundles[:0]
		} else {
			l.bundles = l.bundles[1:]
		}
		q.bytes -= b.size
	}
	if q.turn++; q.turn == len(q.lanes) {
		q.turn = 0
	}
	q.waiting--
	q.started++
	return task{job: &b.jobs[b.next-1]}, true
}

func (q *queue) setReady(n int) {
	for _, l := range q.lanes {
		l.ready = n
	}
}

// askForMore raises the RDY counts, because a worker is free and nothing waits.
func (q *queue) askForMore() {
	if !q.overloaded() {
		for _, l := range q.lanes {
			l.grow()
		}
	}
}

func (q *queue) full() bool {
	return q.waiting > maxWaiting || q.bytes > maxWaitingBytes || q.overloaded()
}

// overloaded reports whether too much is held by jobs that neither wait nor run:
// those that will be resumed, and those whose outcome nsqd has yet to accept.
func (q *queue) overloaded() bool {
	return q.held-int(q.batched.Load()) > maxWaitingBytes+(q.busy+1)*q.largest
}

// completed forgets a bundle whose jobs are all complete.
func (q *queue) completed(b *bundle) {
	q.mu.Lock()
	throttled := q.overloaded()
	delete(q.bundles, b)
	q.held -= b.size
	if l := q.lane(b.link); l != nil {
		l.inFlight--
	}
	if throttled && q.idleWorker() {
		q.askForMore()
	}
	draining := q.draining
	q.unlock()
	if draining {
		q.progress.Broadcast()
	}
}
