package standby

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// A link delivers spareReady more copies while it has fewer than maxHeld bytes of
	// them in flight. The rest stays in nsqd, and on its disk.
	spareReady, maxHeld = 32, 4 << 20
	// tick is how often a Collector looks at the copies that it holds.
	tick = 50 * time.Millisecond
	// A copy that comes more than earlyBy before its time goes back to nsqd.
	earlyBy = 3 * time.Second
	// reportDelay is about the longest that a replica takes to say what it has finished.
	reportDelay = 350 * time.Millisecond
	// maxCatchUp bounds each of the two steps of Close.
	maxCatchUp = 750 * time.Millisecond
)

// A Queue is a service's channel on a durable topic.
type Queue struct {
	Topic, Channel string
	// Handover, if not empty, is a twin that only this service reads.
	Handover string
	// Promote publishes a bundle for the service, and tells the listener the result.
	Promote func(wire.Bundle, outbox.Listener)
}

// A Collector reads the copies of one Queue.
type Collector struct {
	*Standby
	queue    Queue
	feed     atomic.Pointer[broker.Subscription] // nil while the cluster needs no copies
	arrived  wait.Wakeup
	disposed atomic.Int64 // copies so far
	promoted sync.Once    // logs the first promotion
	stop     context.CancelFunc
	running  sync.WaitGroup

	mu    sync.Mutex
	rule  rule
	links map[*broker.Link]*held
}

// held is the copies that one link has in flight.
type held struct {
	copies map[*copied]struct{}
	bytes  int
}

func (h *held) ready() int {
	if h.bytes >= maxHeld {
		return len(h.copies)
	}
	// Rounding spares a RDY command for most copies.
	return (len(h.copies)/(spareReady/2) + 2) * (spareReady / 2)
}

// Collect starts to read a queue's twin, as soon as the cluster has several nodes.
func (s *Standby) Collect(q Queue) *Collector {
	c := &Collector{
		Standby: s, queue: q, arrived: wait.NewWakeup(),
		rule: newRule(s.Waits), links: map[*broker.Link]*held{},
	}
	var ctx context.Context
	ctx, c.stop = context.WithCancel(s.ctx)
	several := func() bool { return len(s.Cluster.Nodes()) > 1 }
	if several() {
		c.subscribe()
	}
	c.running.Go(func() {
		if c.feed.Load() == nil {
			// A cluster that is down to one node may have copies on it.
			if !c.hasChannel(ctx) && s.Cluster.Changed.Until(wait.On(ctx), several) != nil {
				return
			}
			c.subscribe()
		}
		if err := c.feed.Load().Await(wait.On(ctx)); broker.IsFinal(err) && ctx.Err() == nil {
			c.Logger.Warn("colony: cannot read standby copies, so this service's events do not survive the loss of an nsqd",
				"topic", names.Twin(q.Topic), "error", err)
		}
		c.running.Go(func() { c.poll(ctx) })
		c.run(ctx)
	})
	return c
}

func (c *Collector) hasChannel(ctx context.Context) bool {
	for failures := 0; ; failures++ {
		for _, n := range c.Cluster.Nodes() {
			if twin, _, err := n.Queue(ctx, names.Twin(c.queue.Topic), c.queue.Channel); err == nil {
				return len(twin.Channels) > 0
			}
		}
		if !wait.Sleep(ctx, wait.Backoff(tick, c.Waits.Drained, failures), nil) {
			return false
		}
	}
}

func (c *Collector) subscribe() {
	c.watch()
	c.feed.Store(c.Cluster.Subscribe(broker.Feed{
		Topic: names.Twin(c.queue.Topic), Channel: c.queue.Channel, Ready: spareReady, Optional: true, Receive: c.receive,
	}))
}

// Await returns once the twin has the queue's channel, so that publishers write
// copies, or once it is clear that it will not.
func (c *Collector) Await(l wait.Limit) {
	if feed := c.feed.Load(); feed != nil {
		_ = feed.Await(l) // a refusal is logged, and the service works without copies
	}
}

func (c *Collector) receive(link *broker.Link, m *nsq.Message) {
	b, original, err := wire.DecodeCopy(m.Body)
	if b.Numbers.Sequence == 0 {
		b.Numbers = numbers.List{Sequence: numbers.NewSequence(), Set: numbers.Set{{First: 1, End: 1 + uint64(len(b.Records))}}}
	}
	ready := link.LocalTime(m.Timestamp).Add(original.Delay)
	switch early := time.Until(ready); {
	case errors.Is(err, wire.ErrLater):
		m.RequeueWithoutBackoff(c.Waits.Drained) // perhaps to a replica that can read it
	case err != nil:
		c.Logger.Warn("colony: dropped a standby copy that cannot be read", "topic", c.queue.Topic, "error", err)
		m.Finish()
	case b.Kind == wire.Ledger:
		_ = c.Ledger.Receive(b) // damage loses only knowledge, which may repeat an event
		m.Finish()
	case len(b.Records) == 0 || c.Ledger.IsFinished(b.Numbers):
		link.Recycle(m)
		c.disposed.Add(1)
	case early > earlyBy && link.Node.MaxDelay() > earlyBy: // nsqd forgets a delay when it restarts
		m.RequeueWithoutBackoff(min(early, link.Node.MaxDelay()))
	default:
		c.hold(&copied{collector: c, link: link, message: m, numbers: b.Numbers, original: original, ready: ready})
	}
}

func (c *Collector) hold(k *copied) {
	c.mu.Lock()
	h := c.links[k.link]
	if h == nil {
		h = &held{copies: map[*copied]struct{}{}}
		c.links[k.link] = h
	}
	k.arrived = time.Now()
	h.copies[k] = struct{}{}
	h.bytes += len(k.message.Body)
	ready := h.ready()
	c.mu.Unlock()
	k.link.SetReady(ready)
	c.arrived.Send()
}

// forget undoes hold. The next sweep corrects the link's RDY count.
func (c *Collector) forget(k *copied) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if h := c.links[k.link]; h != nil {
		if _, ok := h.copies[k]; ok {
			delete(h.copies, k)
			h.bytes -= len(k.message.Body)
		}
	}
}

func (c *Collector) list() (copies []*copied) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, h := range c.links {
		copies = slices.AppendSeq(copies, maps.Keys(h.copies))
	}
	return copies
}

// run sweeps while there are copies, until ctx ends.
func (c *Collector) run(ctx context.Context) {
	for wait.On(ctx).For(c.arrived) == nil {
		for wait.Sleep(ctx, tick, nil) && c.sweep() {
		}
	}
}

// sweep disposes of the copies for which it is time, and reports whether any is left.
func (c *Collector) sweep() (left bool) {
	now := time.Now()
	for _, k := range c.list() {
		k.advance(now)
	}
	counts := map[*broker.Link]int{}
	c.mu.Lock()
	for link, h := range c.links {
		if counts[link] = h.ready(); len(h.copies) == 0 {
			delete(c.links, link)
		}
	}
	left = len(c.links) > 0
	c.mu.Unlock()
	for link, ready := range counts {
		link.SetReady(ready)
	}
	return left
}

// poll samples the nodes while some copy stays, until ctx ends.
func (c *Collector) poll(ctx context.Context) {
	for wait.Sleep(ctx, c.Waits.poll(), nil) {
		copies := c.list()
		if !slices.ContainsFunc(copies, func(k *copied) bool { return time.Since(k.arrived) > c.Waits.poll()/2 }) {
			continue
		}
		var asking sync.WaitGroup
		for _, n := range c.Cluster.Nodes() {
			if run := n.Run(); run.Node != 0 {
				asking.Go(func() {
					if slices.ContainsFunc(copies, func(k *copied) bool { return k.original.Node == run.Node && k.original.Started != run.Started }) {
						n.NoteRestart(ctx) // before anything is promoted to it
					}
					if s, err := c.sample(ctx, n, c.queue.Topic, c.queue.Channel); err == nil {
						c.mu.Lock()
						defer c.mu.Unlock()
						c.rule.observe(run.Node, s)
					}
				})
			}
		}
		asking.Wait()
	}
}

// Close drops the copies of what is finished, for as long as nsqd has any ready, and
// returns the others. A later replica may not know what this one has finished.
func (c *Collector) Close(ctx context.Context) {
	c.stop()
	c.running.Wait()
	feed := c.feed.Load()
	if feed == nil {
		return
	}
	catchUp, cancel := context.WithTimeout(ctx, maxCatchUp)
	defer cancel()
	for before, start := int64(-1), time.Now(); catchUp.Err() == nil; wait.Sleep(catchUp, tick/5, nil) {
		disposed := c.disposed.Load()
		// Another replica may have finished some, and be about to say so.
		if awaited := c.sweep() && time.Since(start) < reportDelay; disposed == before && !awaited {
			break
		}
		before = disposed
	}
	ctx, cancel = context.WithTimeout(ctx, maxCatchUp)
	defer cancel()
	l := wait.On(ctx)
	feed.Drain(l)
	c.sweep()
	left := c.list()
	for _, k := range left {
		c.Ledger.Withdraw(k)
	}
	if len(left) > 0 && c.queue.Handover != "" {
		c.handOver(l)
	}
	feed.Close(l)
}

// handOver leaves what is finished in NSQ, if no other replica knows it. Copies of
// finished events may wait behind those that this collector has had to keep.
func (c *Collector) handOver(l wait.Limit) {
	var messages []broker.Message
	for _, body := range c.Ledger.Export() {
		messages = append(messages, broker.Message{Body: wire.Original{}.Append(body)})
	}
	for _, n := range c.Cluster.Nodes() {
		if n.Connected() && !n.Stalled(time.Now()) {
			// A failure may repeat some events, if their nsqd restarts too.
			if _, err := n.Publish(l, c.queue.Handover, messages...); err == nil {
				return
			}
		}
	}
}
