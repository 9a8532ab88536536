package delivery

import (
	"container/heap"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/window"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// maxUnsubscribed is how long messages wait for a handler, as between two calls
	// of Consume.
	maxUnsubscribed = 10 * time.Second
	// leavingWait takes its place during Shutdown. It lets dead letters share bundles.
	leavingWait = 10 * time.Millisecond

	// These are about what a bundle and an envelope take in memory, beside their bytes.
	bundleOverhead, envelopeOverhead = 256, 64
)

// backlogs holds the messages that only this instance can handle, while they are
// not due or have no handler. In nsqd they would wait on an ephemeral queue, and
// vanish with a lost connection.
type backlogs struct {
	engine     *Engine
	abandoning sync.WaitGroup

	mu     sync.Mutex
	byType map[string]*backlog
	added  uint64
	closed bool
}

// A backlog is that of one content type. It outlives a subscription.
type backlog struct {
	contentType string
	credit      window.Credit // also covers what the subscription has taken and not finished

	sub       *Subscription // nil while there is none
	idleSince time.Time     // when sub became nil
	waiting   byDue
	timer     *time.Timer
}

// A stored bundle waits in a backlog.
type stored struct {
	body   []byte
	via    *broker.Node
	due    int64
	serial uint64 // keeps the order of those that are due together
	charge int
}

// byDue is a heap of stored bundles.
type byDue []stored

func (h byDue) Len() int      { return len(h) }
func (h byDue) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *byDue) Push(x any)   { *h = append(*h, x.(stored)) }

func (h byDue) Less(i, j int) bool {
	return h[i].due < h[j].due || h[i].due == h[j].due && h[i].serial < h[j].serial
}

func (h *byDue) Pop() any {
	last := (*h)[len(*h)-1]
	(*h)[len(*h)-1], *h = stored{}, (*h)[:len(*h)-1]
	return last
}

// of returns the backlog of a content type. The caller holds mu.
func (bs *backlogs) of(contentType string) *backlog {
	bl := bs.byType[contentType]
	if bl == nil {
		bl = &backlog{contentType: contentType, idleSince: time.Now()}
		bl.timer = time.AfterFunc(maxUnsubscribed, func() { bs.wake(bl) })
		bs.byType[contentType] = bl
	}
	return bl
}

// credit returns the count of what this instance holds of a content type.
func (bs *backlogs) credit(contentType string) *window.Credit {
	bs.mu.Lock()
	defer bs.mu.Unlock()
	return &bs.of(contentType).credit
}

// take gives a new bundle to its subscription, now or when it can. frame is the pooled
// buffer that the bundle is in, or nil.
func (bs *backlogs) take(contentType string, b wire.Bundle, size int, frame []byte, via *broker.Node) {
	if b.Due > time.Now().UnixNano() || !bs.pass(contentType, &b, size, frame, via) {
		bs.add(contentType, b, via)
	}
}

// add stores a copy of a bundle until it is due and has a subscription.
func (bs *backlogs) add(contentType string, b wire.Bundle, via *broker.Node) {
	body := b.Encode()
	s := stored{body: body, via: via, due: b.Due, charge: charge(&b, len(body))}
	bs.mu.Lock()
	closed := bs.closed
	if !closed {
		bl := bs.of(contentType)
		bs.added++
		s.serial = bs.added
		bl.credit.Use(s.charge)
		if heap.Push(&bl.waiting, s); bl.waiting[0].serial == s.serial {
			bs.schedule(bl)
		}
	}
	bs.mu.Unlock()
	if closed {
		bs.engine.abandon(contentType, []stored{s}, bs.engine.stoppedHandling())
	}
}

func charge(b *wire.Bundle, size int) int {
	return size + bundleOverhead + envelopeOverhead*len(b.Records)
}

// pass gives a bundle to its subscription, and reports false if there is none.
func (bs *backlogs) pass(contentType string, b *wire.Bundle, size int, frame []byte, via *broker.Node) bool {
	bs.mu.Lock()
	bl := bs.of(contentType)
	sub := bl.sub
	if sub != nil {
		sub.passing.Add(1)
	}
	bs.mu.Unlock()
	if sub != nil {
		defer sub.passing.Done()
		bl.credit.Use(charge(b, size))
		sub.takeOwn(*b, size, frame, via)
	}
	return sub != nil
}

// schedule sets a backlog's timer. The caller holds mu.
func (bs *backlogs) schedule(bl *backlog) {
	switch {
	case bl.sub == nil:
		bl.timer.Reset(time.Until(bs.expiry(bl)))
	case len(bl.waiting) > 0:
		bl.timer.Reset(time.Until(wire.Time(max(bl.waiting[0].due, 1))))
	default:
		bl.timer.Stop()
	}
}

// expiry returns when a backlog without a subscription is given up.
func (bs *backlogs) expiry(bl *backlog) time.Time {
	if bs.engine.leaving() {
		return bl.idleSince.Add(leavingWait)
	}
	return bl.idleSince.Add(maxUnsubscribed)
}

// wake passes on what is due, or gives up a backlog that has no subscription.
func (bs *backlogs) wake(bl *backlog) {
	var due []stored
	now := time.Now()
	bs.mu.Lock()
	sub := bl.sub
	switch {
	case bs.closed || bs.byType[bl.contentType] != bl:
	case sub != nil:
		for len(bl.waiting) > 0 && bl.waiting[0].due <= now.UnixNano() {
			due = append(due, heap.Pop(&bl.waiting).(stored))
		}
		bs.schedule(bl)
		sub.passing.Add(1)
		defer sub.passing.Done()
	case now.Before(bs.expiry(bl)):
		bs.schedule(bl)
	default:
		bs.giveUp(bl)
	}
	bs.mu.Unlock()

	for _, s := range due {
		b, _ := wire.Decode(s.body) // add has encoded it
		sub.takeOwn(b, len(s.body), nil, s.via)
	}
}

// giveUp removes a backlog, and abandons its messages. The caller holds mu.
func (bs *backlogs) giveUp(bl *backlog) {
	bl.timer.Stop()
	delete(bs.byType, bl.contentType)
	bs.abandoning.Go(func() {
		bs.engine.abandon(bl.contentType, bl.waiting, bs.engine.stoppedHandling())
		for _, s := range bl.waiting {
			bs.engine.Window.Release(&bl.credit, s.charge)
		}
	})
}

// attach has a subscription get the messages of its content type.
func (bs *backlogs) attach(sub *Subscription) {
	bs.mu.Lock()
	defer bs.mu.Unlock()
	bl := bs.of(sub.contentType)
	bl.sub, sub.credit = sub, &bl.credit
	bs.schedule(bl)
}

// detach undoes attach, and returns when nothing more is being passed on.
func (bs *backlogs) detach(sub *Subscription) {
	bs.mu.Lock()
	if bl := bs.byType[sub.contentType]; bl != nil && bl.sub == sub { // or else it has a successor already
		bl.sub, bl.idleSince = nil, time.Now()
		bs.schedule(bl)
	}
	bs.mu.Unlock()
	sub.passing.Wait()
}

// close abandons all that waits, and whatever is added later.
func (bs *backlogs) close() {
	bs.mu.Lock()
	bs.closed = true
	for _, bl := range bs.byType {
		bs.giveUp(bl)
	}
	bs.mu.Unlock()
	bs.abandoning.Wait()
}
