package delivery

import (
	"context"
	"math"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/pause"
	"github.com/colonymq/colony/internal/standby"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/window"
	"github.com/colonymq/colony/internal/wire"
)

// closeTimeout is how long a closing subscription waits for one answer of nsqd.
const closeTimeout = 750 * time.Millisecond

// Options are the settings of one subscription.
type Options struct {
	Broadcast   bool
	Concurrency int
	Attempts    int           // runs of a failing event, in all
	Backoff     time.Duration // before the second attempt
	Timeout     time.Duration // for one run of an event handler; 0 for nsqd's limit
}

// Work takes one delivery on a worker's goroutine, and settles its job then or
// later. It must not keep the Delivery, which the worker uses again.
type Work func(*Delivery)

// A Handler says what a subscription does with its messages.
type Handler struct {
	Event, Request Work
	// Reader is not nil if both pass their messages on to a [Channel].
	Reader Reader
	// Batching, if not nil, takes the place of Event.
	Batching *Batching
}

// A Subscription is one Handle, HandleBatch or Consume. It has two NSQ subscriptions,
// to the content type's topic and to the service's private topic, that feed one queue.
type Subscription struct {
	engine              *Engine
	contentType         string
	name                string // in the paths of nested calls
	topic, privateTopic string
	options             Options
	started             time.Time
	handler             Handler
	deadLetters         bool // the content type is that of some service's dead letters

	feeds      []*broker.Subscription
	collectors []*standby.Collector
	pause      *pause.Watch
	subscribed chan struct{} // closed once feeds, collectors and pause are set
	announced  chan struct{} // closed once start has returned
	queue      *queue
	batcher    *batcher       // nil unless the handler takes batches
	credit     *window.Credit // of the content type's backlog
	passing    sync.WaitGroup // counts the goroutines that bring bundles from there
	sawLater   atomic.Bool    // a bundle of a later format has been logged
	sawPlain   atomic.Bool    // a multicast message without numbers has come

	ctx            context.Context // of the handlers; it ends when they are out of time
	cancel         context.CancelFunc
	drainCtx       context.Context // it ends with any context that startDrain was given
	endDrain       context.CancelFunc
	left, draining sync.Once
	unsubscribed   atomic.Bool   // see Engine.Unsubscribe
	detached       chan struct{} // closed when it gets nothing more, from nsqd or the backlog
	emptied        chan struct{} // closed when the backlog has all that only this instance could handle
	closed         chan struct{}
	interrupted    atomic.Bool // a handler ran out of time
}

func newSubscription(e *Engine, contentType string, o Options, h Handler) *Subscription {
	sub := &Subscription{
		engine: e, contentType: contentType, options: o, handler: h, deadLetters: names.IsDeadLetters(contentType),
		topic: e.Self.Space.Topic(contentType), privateTopic: e.Self.Space.Private(e.Self.Name, contentType),
		subscribed: make(chan struct{}), emptied: make(chan struct{}), closed: make(chan struct{}), started: time.Now(),
		announced: make(chan struct{}), detached: make(chan struct{}),
	}
	sub.name = e.Self.Name + "/" + contentType
	sub.ctx, sub.cancel = context.WithCancel(context.WithValue(context.Background(), CallerKey{}, Caller{sub: sub}))
	sub.drainCtx, sub.endDrain = context.WithCancel(context.Background())
	config := queueConfig{
		ctx: sub.ctx, watch: sub.watch, cork: e.Cork,
		workers: o.Concurrency, work: sub.work, handBack: sub.handBack, sweep: sub.sweep, shared: !o.Broadcast,
		alone: func() bool { return e.Roster.View().Replicas(e.Self.Name, contentType) <= 1 },
	}
	if h.Reader != nil {
		config.workers, config.watch = 1, nil
	}
	if h.Batching != nil {
		sub.batcher = newBatcher(sub, *h.Batching)
		sub.handler.Event = func(d *Delivery) { sub.batcher.addJob(d.Job) }
		config.work = sub.batcher.gather
		config.workers, config.watch = 1, nil
		config.handBack = func(jobs []*Job, size int) { sub.handBack(jobs, max(size, h.Batching.Size)) }
	}
	sub.queue = newQueue(config)
	return sub
}

// start subscribes, and waits until nsqd and then every other instance know.
func (sub *Subscription) start(l wait.Limit) error {
	defer close(sub.announced)
	e, self := sub.engine, sub.engine.Self
	feed := broker.Feed{Channel: names.Shared(self.Name, sub.contentType), Ready: 1}
	if sub.options.Broadcast {
		// The name is new each time, because nsqd may still be deleting the last channel.
		feed.Channel = names.Own(strconv.FormatUint(e.channels.Add(1), 36)+"."+self.Name, self.Token)
		feed.Dropped = sub.dropped
	} else {
		e.Ledger.Prepare()
	}
	sub.pause = e.Pauses.Watch(l, sub.contentType, !sub.options.Broadcast, sub.setPaused)
	e.backlogs.attach(sub)
	topics := slices.Compact([]string{sub.topic, sub.privateTopic})
	for _, topic := range topics {
		feed.Topic, feed.Receive = topic, sub.receiver(topic)
		sub.feeds = append(sub.feeds, e.Broker.Subscribe(feed))
	}
	for _, topic := range topics {
		if !sub.options.Broadcast && names.IsDurable(topic) {
			q := standby.Queue{Topic: topic, Channel: feed.Channel, Promote: sub.publishCopy}
			if !sub.deadLetters {
				q.Handover = names.Twin(sub.privateTopic)
			}
			sub.collectors = append(sub.collectors, e.Standby.Collect(q))
		}
	}
	close(sub.subscribed)

	for _, feed := range sub.feeds {
		if err := feed.Await(l); err != nil {
			return err
		}
	}
	for _, c := range sub.collectors {
		c.Await(l)
	}
	return e.Roster.Update(e.accepting, func(p *wire.Profile) {
		p.Subs = append(p.Subs, wire.Sub{
			ContentType: sub.contentType, Shared: !sub.options.Broadcast, Endless: sub.handler.Reader != nil, Workers: min(sub.workers(), math.MaxInt32),
			Pause: sub.pause.Epoch(),
		})
	})
}

// openFeeds returns the NSQ subscriptions, which start makes without waiting.
func (sub *Subscription) openFeeds() []*broker.Subscription {
	<-sub.subscribed
	return sub.feeds
}

// Close drains the subscription while the instance goes on. If the instance is
// shutting down, Close waits until that has drained it.
func (sub *Subscription) Close() {
	if e := sub.engine; !e.leaving() {
		ctx, cancel := context.WithTimeout(context.Background(), e.Timeout)
		defer cancel()
		sub.leave(e.accepting)
		sub.startDrain(ctx)
	}
	<-sub.closed
}

// startDrain starts to drain the subscription. If that has begun already, the
// handlers get until the earlier of the two contexts ends.
func (sub *Subscription) startDrain(ctx context.Context) {
	context.AfterFunc(ctx, func() {
		sub.cancel()
		sub.endDrain()
	})
	sub.draining.Do(func() { go sub.drain(sub.drainCtx) })
}

// drain stops receiving, lets the handlers finish until ctx ends, and hands back
// what is left.
func (sub *Subscription) drain(ctx context.Context) {
	defer close(sub.closed)
	defer sub.engine.unregister(sub)
	late, cancel := wait.WithGracePeriod(ctx)
	defer cancel()

	if sub.options.Broadcast && (sub.engine.leaving() || sub.unsubscribed.Load()) {
		// Nobody would send plain NSQ messages again.
		for _, feed := range sub.openFeeds() {
			feed.CatchUp(ctx)
		}
	}
	sub.eachFeed(ctx, (*broker.Subscription).Drain)
	sub.queue.drain()
	if sub.batcher != nil {
		sub.batcher.drain()
	}

	var err error
	if sub.handler.Reader == nil && sub.engine.leaving() {
		err = sub.awaitHandlers(ctx) // meanwhile retries that fall due still run
	}
	sub.engine.backlogs.detach(sub)
	close(sub.detached)
	if sub.handler.Reader != nil {
		err = sub.handler.Reader.drain(ctx, sub)
	} else if err == nil {
		err = sub.awaitHandlers(ctx)
	}
	if err != nil {
		sub.interrupted.Store(true)
	}
	sub.cancel()
	if sub.batcher != nil {
		sub.batcher.stop()
	}
	sub.queue.stop()
	sub.pause.Close()
	close(sub.emptied)
	if e := sub.engine; !e.leaving() { // nobody waits for the rest, and what is not handed back costs an attempt
		late, cancel = context.WithTimeout(context.Background(), e.Timeout)
		defer cancel()
	}
	if ctx.Err() != nil { // nsqd may have yet to agree, for which the hand-backs must not wait
		sub.eachFeed(late, (*broker.Subscription).Drain)
	}
	_ = sub.queue.awaitSettled(wait.On(late)) // closing the feeds requeues what is left
	sub.handBackParked()                      // only now is it known what this replica has finished
	_ = sub.queue.awaitSettled(wait.On(late))
	var collecting sync.WaitGroup
	for _, c := range sub.collectors {
		collecting.Go(func() { c.Close(late) })
	}
	sub.eachFeed(late, (*broker.Subscription).Close)
	collecting.Wait()
	if err == nil {
		_ = sub.queue.awaitStopped(wait.On(late)) // the workers are idle, and end at once
		if sub.batcher != nil {
			_ = sub.batcher.pool.awaitStopped(wait.On(late))
		}
	}
}

func (sub *Subscription) eachFeed(ctx context.Context, do func(*broker.Subscription, wait.Limit)) {
	ctx, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	var feeds sync.WaitGroup
	for _, feed := range sub.openFeeds() {
		feeds.Go(func() { do(feed, wait.On(ctx)) })
	}
	feeds.Wait()
}
