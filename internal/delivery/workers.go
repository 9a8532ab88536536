package delivery

import (
	"sync"
	"time"
)

// idleTimeout is the longest that a worker sleeps before it ends.
const idleTimeout = 5 * time.Second

// workerPool is the part of a queue that counts its workers. The queue's lock guards it.
type workerPool struct {
	wake     sync.Cond
	running  int
	busy     int  // workers that have a task
	asleep   int  // workers that wait on wake
	waking   bool // a worker has been woken or started, and has not yet looked for work
	ran      bool // that worker has now, and unlock is to tell the cork
	expiries int  // how often the sleeping workers have been told to end
	expiring bool // the timer for that is running
}

// idleWorker reports whether a new job could start at once.
func (q *queue) idleWorker() bool { return q.waiting == 0 && q.busy < q.workers }

// wakeWorker wakes or starts one worker, which does the same if work remains
// when it runs. Fast handlers thus get as many workers as there are cores, and
// slow ones as many as they are allowed.
func (q *queue) wakeWorker() {
	switch {
	case q.waking || q.stopped.Load():
	case q.asleep > 0:
		q.waking = true
		q.cork.Woke()
		q.wake.Signal()
	case q.running < q.workers:
		q.waking = true
		q.cork.Woke()
		q.running++
		go q.runWorker()
	}
}

// awoke says that a worker is about to look for work.
func (q *queue) awoke() {
	q.waking, q.ran = false, q.ran || q.waking
}

func (q *queue) runWorker() {
	inHandler := false
	q.mu.Lock()
	s := q.occupy()
	defer func() {
		q.mu.Lock()
		q.vacate(s)
		q.running--
		if inHandler { // it has called runtime.Goexit
			q.busy--
		}
		if q.hasWork() {
			q.wakeWorker() // the work came while this worker still counted
		}
		q.unlock()
		q.progress.Broadcast()
	}()

	d := Delivery{slot: s}
	for q.awoke(); !q.stopped.Load(); {
		t, ok := q.take()
		if !ok {
			if d, s.task = (Delivery{slot: s}), (task{}); !q.sleep() {
				break
			}
			continue
		}
		q.busy++
		s.task, s.phase = t, begun
		if q.hasWork() {
			q.wakeWorker()
		} else if q.busy < q.workers {
			q.askForMore()
		}
		q.unlock()
		inHandler = true
		q.work(t, &d)
		inHandler = false
		q.mu.Lock()
		q.busy--
		q.endRun(s)
	}
	q.unlock()
}

// sleep waits for work, and reports whether the worker is to go on.
func (q *queue) sleep() bool {
	q.askForMore()
	if q.draining {
		q.progress.Broadcast()
	}
	if !q.expiring {
		q.expiring = true
		time.AfterFunc(idleTimeout, q.expireWorkers)
	}
	expiries := q.expiries
	q.asleep++
	q.wake.Wait()
	q.asleep--
	q.awoke()
	return q.expiries == expiries || q.hasWork()
}

// expireWorkers ends the workers that are asleep.
func (q *queue) expireWorkers() {
	q.mu.Lock()
	defer q.unlock()
	q.expiring = false
	q.expiries++
	q.wake.Broadcast()
}
