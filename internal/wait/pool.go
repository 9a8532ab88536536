package wait

import (
	"sync"
	"sync/atomic"
	"time"
)

// maxIdle is how long a goroutine of a Pool waits for more work before it ends.
const maxIdle = time.Second

// A Pool is a [Group] whose goroutines are used again, because a new one would have to
// grow its stack while a message waits.
type Pool struct {
	group    Group
	next     chan func() // nil tells a goroutine to end
	closed   chan struct{}
	closing  sync.Once
	expiring atomic.Bool
}

// NewPool returns a Pool without goroutines.
func NewPool() *Pool { return &Pool{next: make(chan func()), closed: make(chan struct{})} }

// Go runs f on an idle goroutine, or else on a new one. It never blocks.
func (p *Pool) Go(f func()) {
	select {
	case p.next <- f:
	default:
		p.group.Go(func() { p.run(f) })
	}
}

func (p *Pool) run(f func()) {
	for f != nil {
		f()
		if !p.expiring.Load() && !p.expiring.Swap(true) {
			time.AfterFunc(maxIdle, p.expire)
		}
		select {
		case f = <-p.next:
		case <-p.closed:
			return
		}
	}
}

// expire ends the goroutines that have nothing to do.
func (p *Pool) expire() {
	p.expiring.Store(false)
	for {
		select {
		case p.next <- nil:
		default:
			return
		}
	}
}

// Close returns nil once no goroutine runs. From now on, each ends with its function.
func (p *Pool) Close(l Limit) error {
	p.closing.Do(func() { close(p.closed) })
	return p.group.Wait(l)
}
