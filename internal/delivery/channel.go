package delivery

import (
	"context"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A Reader is a [Channel] of any message type.
type Reader interface {
	// Returned reports that the handler has returned, or will never run.
	Returned(err error)

	drain(context.Context, *Subscription) error
}

// A Channel gives messages to a handler that reads them from a Go channel.
// Nothing shows that the handler is done with a message, except that it takes
// the next one or returns. So the last message that it took stays unsettled.
type Channel[M any] struct {
	C chan M

	returned chan struct{}
	err      error        // what the handler returned; set before returned is closed
	ticker   *time.Ticker // used by Offer alone

	mu       sync.Mutex
	last     *Job        // what the handler took last
	expiry   *time.Timer // finishes last before nsqd would deliver it again
	offering bool
	offered  sync.Cond // on mu: offering has become false
	closing  bool      // C is closed, or will be when the offer ends
}

// NewChannel returns a Channel for the Reader field of a [Handler].
func NewChannel[M any]() *Channel[M] {
	c := &Channel[M]{C: make(chan M), returned: make(chan struct{})}
	c.offered.L = &c.mu
	return c
}

// Returned implements [Reader].
func (c *Channel[M]) Returned(err error) {
	c.err = err
	close(c.returned)
}

// Offer waits until the handler takes m, the message of d, and reports whether
// it did. If not, the job is settled here or when the subscription stops.
func (c *Channel[M]) Offer(d *Delivery, m *M) (taken bool) {
	c.mu.Lock()
	open := !c.closing
	c.offering = open
	c.mu.Unlock()
	if !open {
		return false
	}

	taken = c.send(d, m)

	var done *Job
	c.mu.Lock()
	if taken {
		done = c.hold(d.Job)
	}
	if c.offering = false; c.closing {
		close(c.C)
		c.offered.Signal()
	}
	c.mu.Unlock()
	if done != nil {
		done.Finish()
	}
	return taken
}

func (c *Channel[M]) send(d *Delivery, m *M) bool {
	select {
	case c.C <- *m:
		return true
	default:
	}
	if c.ticker == nil {
		c.ticker = time.NewTicker(tick) // it costs nothing while nobody waits on it
	}
	var expired <-chan time.Time
	if d.Ask != 0 && d.Deadline != 0 {
		expired = time.After(time.Until(wire.Time(d.Deadline)))
	}
	for b := d.Job.bundle; ; {
		select {
		case c.C <- *m:
			return true
		case <-expired:
			d.Job.Finish()
			return false
		case <-c.returned:
			return false
		case <-c.ticker.C:
			if b.sub.ctx.Err() != nil || b.sub.queue.setAside(d.Job) {
				return false
			}
			if b.sub.queue.shouldHandBack(b) {
				d.Job.HandBack()
				return false
			}
		}
	}
}

// hold makes a job the last one, and returns the one before. The caller holds mu.
func (c *Channel[M]) hold(job *Job) (before *Job) {
	before, c.last = c.last, job
	if b := job.bundle; b.link != nil && (before == nil || before.bundle != b) && !c.closing {
		if c.expiry == nil {
			c.expiry = time.AfterFunc(time.Hour, c.expire)
		}
		c.expiry.Reset(time.Until(holdUntil(b)))
	}
	return before
}

// expire finishes the last message if nsqd is about to deliver it again.
func (c *Channel[M]) expire() {
	c.mu.Lock()
	last, closing := c.last, c.closing
	c.mu.Unlock()
	if !closing && last.bundle.link != nil && !time.Now().Before(holdUntil(last.bundle)) {
		last.Finish()
	}
}

func holdUntil(b *bundle) time.Time { return b.arrived.Add(shortOf(b.link.MaxHold())) }

// drain lets the handler take what only this instance can handle, closes the
// channel, and settles the last message by what the handler returns.
func (c *Channel[M]) drain(ctx context.Context, sub *Subscription) error {
	l := wait.On(ctx)
	if sub.queue.awaitIdle(l) != nil {
		sub.cancel() // this ends the offer
	}
	c.mu.Lock()
	if c.closing = true; !c.offering {
		close(c.C)
	}
	if c.expiry != nil {
		c.expiry.Stop()
	}
	c.mu.Unlock()

	if err := l.For(c.returned); err != nil {
		select {
		case <-c.returned:
		default:
			return err
		}
	}
	c.mu.Lock()
	for c.offering { // it ends at once, and may yet record what the handler took last
		c.offered.Wait()
	}
	last := c.last
	c.mu.Unlock()
	switch {
	case last == nil:
	case c.err == nil:
		last.Finish()
	default:
		last.Fail(c.err)
	}
	return nil
}
