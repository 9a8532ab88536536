package delivery

import (
	"errors"
	"sync"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// DirectDelay is how long a direct message that cannot be taken yet goes back
	// to nsqd, so that the responses behind it keep flowing.
	DirectDelay = 250 * time.Millisecond
	// maxDeferrals is how often that happens while there is no handler, as
	// between two calls of Consume.
	maxDeferrals = 40

	maxDelayedBytes = 16 << 20
	// bundleOverhead is about what a bundle and its timer take, beside the body.
	bundleOverhead = 512
)

// ErrBusy means that a direct message is to be delivered again after DirectDelay.
var ErrBusy = errors.New("its handler is busy or not there")

// ReceiveDirect takes a bundle that only this instance can handle. nsqd need not
// hold it meanwhile, since it would not outlive the instance there either.
func (e *Engine) ReceiveDirect(via *broker.Node, decoded wire.Bundle, m *nsq.Message) error {
	switch sub := e.subscription(decoded.ContentType); {
	case sub != nil && sub.ctx.Err() == nil && !sub.queue.isFull():
		sub.admit(&bundle{Bundle: decoded, sub: sub, topic: names.Inbox(e.Self.Token), size: len(m.Body)}, via)
	case !e.leaving() && (sub != nil || m.Attempts < maxDeferrals):
		if !decoded.Requeued {
			// An ephemeral channel drops what does not fit, so the sender must wait.
			e.Outbox.Notify(decoded.Token, &wire.Envelope{Step: wire.Busy, ContentType: decoded.ContentType})
		}
		e.deferredAt.Store(time.Now().UnixNano())
		return ErrBusy
	default:
		e.abandon(&decoded)
	}
	return nil
}

// delayed keeps multicast and direct messages until their retry or their
// NotBefore is due. In nsqd they would wait on an ephemeral channel, and vanish
// with a lost connection.
type delayed struct {
	mu     sync.Mutex
	timers map[*bundle]*time.Timer
	bytes  int
	closed bool
}

// add has a copy of next admitted when it is due. It reports false if there is
// no room.
func (d *delayed) add(parent *bundle, next wire.Bundle) bool {
	body := next.Encode()
	next, err := wire.Decode(body) // now it points into a buffer of its own
	b := &bundle{Bundle: next, sub: parent.sub, from: parent.from, topic: parent.topic, size: len(body) + bundleOverhead}

	d.mu.Lock()
	defer d.mu.Unlock()
	if err != nil || d.closed || d.bytes > maxDelayedBytes {
		return false
	}
	if d.timers == nil {
		d.timers = map[*bundle]*time.Timer{}
	}
	d.bytes += b.size
	d.timers[b] = time.AfterFunc(time.Until(wire.Time(b.Due)), func() {
		if d.remove(b) {
			b.sub.admit(b, b.from.Via)
		}
	})
	return true
}

func (d *delayed) remove(b *bundle) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	_, found := d.timers[b]
	delete(d.timers, b)
	d.bytes -= b.size
	return found
}

// close returns the bundles that are not due yet, and accepts no more.
func (d *delayed) close() (bundles []*bundle) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for b, timer := range d.timers {
		timer.Stop()
		bundles = append(bundles, b)
	}
	d.timers, d.closed = nil, true
	return bundles
}

func (d *delayed) isClosed() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.closed
}
