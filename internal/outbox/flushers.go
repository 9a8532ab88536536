package outbox

import (
	"sync"
	"sync/atomic"
	"time"
)

// maxIdle is how long a flusher waits for another queue before it ends.
const maxIdle = time.Second

// flushers are the goroutines that publish. One that has finished with a queue takes
// the next, because a new one would have to grow its stack while a message waits.
type flushers struct {
	next     chan *queue // nil tells a flusher to end
	closed   chan struct{}
	expiring atomic.Bool
	running  sync.WaitGroup
}

// start has a queue flushed. It never blocks.
func (f *flushers) start(q *queue) {
	select {
	case f.next <- q:
	default:
		f.running.Go(func() { f.run(q) })
	}
}

func (f *flushers) run(q *queue) {
	for q != nil {
		q.flush()
		if !f.expiring.Load() && !f.expiring.Swap(true) {
			time.AfterFunc(maxIdle, f.expire)
		}
		select {
		case q = <-f.next:
		case <-f.closed:
			return
		}
	}
}

// expire ends the flushers that have nothing to do.
func (f *flushers) expire() {
	f.expiring.Store(false)
	for {
		select {
		case f.next <- nil:
		default:
			return
		}
	}
}

// close waits for the flushers. No queue may be started afterwards.
func (f *flushers) close() {
	close(f.closed)
	f.running.Wait()
}
