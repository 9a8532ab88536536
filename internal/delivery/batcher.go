package delivery

import (
	"sync"
	"time"

	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/window"
	"github.com/colonymq/colony/internal/wire"
)

// maxBatchBytes is the size at which a batch runs without being full. No further batch
// starts while those that have started hold as much.
const maxBatchBytes = 128 << 20

// A batcher gathers a subscription's events into batches, and runs those on a pool of workers.
//
// To the subscription's queue it is a handler with one worker, which takes events at once
// until the open batch is full, and then waits until that has started. So the queue's rules
// prefetch one batch ahead of those that run, and treat what comes after it as usual.
type batcher struct {
	Batching
	sub  *Subscription
	pool *queue      // it has no bundles, only tasks
	room wait.Signal // fires when add may be able to go on

	mu        sync.Mutex
	open      *batch // the one that is being gathered, or nil
	narrowing narrowing
	running   int
	lastSize  int  // of the open batch when it last started
	jammed    bool // batches have been handed back for lack of a worker; none is gathered until a run ends
	draining  bool
	stopped   bool
	paused    bool
	timer     *time.Timer // calls poll while any batch waits
}

func newBatcher(sub *Subscription, config Batching) *batcher {
	bt := &batcher{Batching: config, sub: sub, narrowing: newNarrowing(sub.options)}
	bt.pool = newQueue(queueConfig{cork: sub.engine.Cork, ctx: sub.ctx, workers: sub.options.Concurrency, work: bt.run, watch: sub.watch})
	bt.timer = time.AfterFunc(time.Hour, bt.poll)
	bt.timer.Stop()
	return bt
}

// gather is the work of the subscription's one worker. It leaves events to be decoded when
// their batch runs, and takes those of a bundle together.
func (bt *batcher) gather(t task, d *Delivery) {
	if t.work != nil || wire.MayAsk(t.job.record()) {
		bt.sub.work(t, d)
	} else if room := bt.addJob(t.job); room > 0 {
		if more := bt.sub.queue.takeEvents(t.job.bundle, room); len(more) > 0 {
			bt.add(more)
		}
	}
}

func (bt *batcher) addJob(job *Job) (room int) { return bt.add(job.bundle.jobs[job.index:][:1]) }

// add puts some jobs of one bundle in the open batch, and returns for how many more that
// has room. They must be one job, or fit the room that add last returned.
func (bt *batcher) add(jobs []Job) (room int) {
	from := jobs[0].bundle
	bt.mu.Lock()
	if !bt.hasRoom(from) && !bt.awaitRoom(jobs) {
		return 0
	}
	if bt.open == nil {
		bt.open = bt.newBatch(from)
	}
	b, weight := bt.open, len(jobs)*jobs[0].weight()
	for i := range jobs {
		b.jobs = append(b.jobs, &jobs[i])
	}
	b.bytes += weight
	bt.sub.queue.batched.Add(int64(weight))
	// A message that may have crashed the process must run alone.
	if b.closed = len(b.jobs) == bt.Size || b.bytes >= maxBatchBytes || from.Isolated; !b.closed {
		room = bt.Size - len(b.jobs)
	}
	if b.closed || len(b.jobs) == len(jobs) {
		bt.advance()
	} else {
		bt.mu.Unlock()
	}
	return room
}

func (bt *batcher) hasRoom(from *bundle) bool {
	return !bt.jammed && !bt.stopped && (bt.open == nil || !bt.open.closed && !from.Isolated)
}

// awaitRoom is called with mu held, and returns true with it held. If it returns false,
// mu is released, and the jobs are handed back here or when the subscription stops.
func (bt *batcher) awaitRoom(jobs []Job) bool {
	from := jobs[0].bundle
	for !bt.hasRoom(from) {
		if bt.stopped {
			bt.mu.Unlock()
			return false
		}
		if bt.open != nil {
			bt.open.closed = true
		}
		room, jammed := bt.room.Next(), bt.jammed
		bt.advance()
		if !jammed {
			<-room
		} else if wait.Sleep(bt.sub.ctx, tick, room) && bt.sub.queue.shouldHandBack(from) {
			for i := range jobs {
				jobs[i].HandBack()
			}
			return false
		}
		bt.mu.Lock()
	}
	return true
}

func (bt *batcher) newBatch(first *bundle) *batch {
	longest := bt.Wait
	if first.link != nil {
		longest = min(longest, first.link.MaxHold()/2) // the rest of that time is for the handler
	}
	n := min(max(bt.lastSize, len(first.jobs)), bt.Size)
	return &batch{jobs: make([]*Job, 0, n), due: time.Now().Add(longest)}
}

// advance starts the batches that may run, and sets the timer. It is called with mu held,
// and releases it.
func (bt *batcher) advance() {
	now, n := time.Now(), &bt.narrowing
	if b := bt.open; b != nil && b.closed && b.readyAt.IsZero() {
		b.readyAt = now
	}
	var start, leave []*batch
	if bt.draining {
		// A drain cannot wait for a database to come back. Events that no other replica can take
		// would become dead letters, so they leave only when bad events are an unlikely cause.
		leave = n.remove(func(part *batch) bool { return part.due.After(now) || n.outage() || n.paced() && !part.own() })
	}
	if bt.paused {
		leave = append(leave, bt.evict()...)
	}
	for !bt.stopped && !bt.paused && bt.running < bt.pool.workers {
		b := bt.next(now)
		if b == nil {
			break
		}
		if b == bt.open {
			bt.open, bt.lastSize = nil, len(b.jobs)
		}
		b.startedAt, start = now, append(start, b)
		bt.running++
	}
	if !bt.stopped && (bt.open != nil || len(n.parts) > 0) {
		bt.timer.Reset(bt.untilPoll(now))
	}
	room := bt.open == nil && !bt.jammed
	bt.mu.Unlock()

	for _, b := range start {
		bt.pool.resume(task{job: b.jobs[0], batch: b})
	}
	for _, b := range leave {
		bt.handBack(b)
	}
	if room {
		bt.room.Broadcast()
	}
}

// next returns the batch to run now, or nil.
func (bt *batcher) next(now time.Time) *batch {
	fresh := bt.open
	switch {
	case fresh == nil || fresh.readyAt.IsZero():
		fresh = nil
	case bt.draining:
		return fresh
	case bt.narrowing.events >= max(4*bt.Size, maxWaiting), int(bt.sub.queue.batched.Load())-fresh.bytes >= maxBatchBytes:
		fresh = nil
	}
	return bt.narrowing.next(fresh, now)
}

func (bt *batcher) untilPoll(now time.Time) time.Duration {
	d := tick
	if pause := bt.narrowing.resumeAt().Sub(now); pause > 0 {
		d = min(d, pause)
	}
	switch b := bt.open; {
	case b == nil || !b.readyAt.IsZero():
	case !bt.isDue(b, now):
		d = min(d, b.due.Sub(now))
	case b.polled == 0:
		d = 0
	default:
		d = time.Millisecond
	}
	return d
}

func (bt *batcher) isDue(b *batch, now time.Time) bool { return bt.draining || !now.Before(b.due) }

// poll decides when a batch that is not full is ready, and leaves to other replicas what
// has waited for too long.
func (bt *batcher) poll() {
	q := bt.sub.queue
	waiting, saturated := q.intake()
	starved := !waiting && (saturated || bt.sub.credit.Used() >= window.MaxHeld)
	now, shared := time.Now(), q.shared && !q.alone()
	hung := shared && bt.pool.hung()

	var leave []*batch
	bt.mu.Lock()
	switch b := bt.open; {
	case b == nil:
	case b.readyAt.IsZero():
		// A batch that is due still takes the events that have arrived. One that is not due runs
		// early if NSQ will deliver no more until it has. Two polls must find that, as RDY may be rising.
		growing, starved := waiting && len(b.jobs) > b.polled, starved && bt.running == 0
		if bt.isDue(b, now) && !growing || starved && b.starved {
			b.readyAt = now
		}
		b.polled, b.starved = len(b.jobs), starved
	case shared && !bt.draining && bt.running > 0 && now.Sub(b.readyAt) > maxHandBackAfter && b.movable():
		leave, bt.open, bt.jammed = append(leave, b), nil, true
		defer bt.room.Broadcast()
	}
	if hung && bt.running == bt.pool.workers { // perhaps no worker will ever be free again
		leave, bt.jammed = append(leave, bt.evict()...), true
		defer bt.room.Broadcast()
	} else if q.shared && bt.narrowing.paced() { // another replica may be well, and later events may be good
		leave = append(leave, bt.narrowing.remove(func(part *batch) bool {
			return now.Sub(part.due) > loneHandBackAfter && part.movable()
		})...)
	}
	bt.advance()
	for _, b := range leave {
		bt.handBack(b)
	}
}

// drain has every batch run as soon as it can, full or not.
func (bt *batcher) drain() {
	bt.mu.Lock()
	bt.draining, bt.jammed = true, false
	bt.advance()
}

// stop starts no more runs. The subscription's queue hands back the jobs.
func (bt *batcher) stop() {
	bt.mu.Lock()
	bt.stopped = true
	bt.timer.Stop()
	bt.mu.Unlock()
	bt.room.Broadcast()
	bt.pool.stop()
}
