package colony

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A subscription is one Handle or Consume: two NSQ subscriptions, to the
// content type's topic and to the service's private one, that feed one queue.
type subscription struct {
	options
	s           *Service
	contentType string
	deadLetters bool    // the content type is one of DeadLetters
	f           Func    // for Handle, or else
	reader      *reader // for Consume

	feeds     []*broker.Subscription
	queue     *intake.Queue
	computing sync.Map // intake.Job → chan computed, for cached queries that must run
	waiting   waitingRoom
	sawLater  atomic.Bool

	ctx         context.Context // the handlers'; ends when they are out of time
	cancel      context.CancelFunc
	closing     sync.Once
	closed      chan struct{}
	interrupted atomic.Bool // a handler ran out of time
}

func (s *Service) subscribe(contentType string, opts []Option, f Func, r *reader) (*subscription, error) {
	o, err := newOptions(opts)
	if err = cmp.Or(s.invalid, err); err != nil {
		return nil, err
	}
	if contentType == "" {
		return nil, errNoContentType
	}
	sub := &subscription{
		options: o, s: s, contentType: contentType, deadLetters: names.IsDeadLetters(contentType),
		f: f, reader: r, closed: make(chan struct{}),
	}

	l, err := s.ready(s.accepting)
	if err == nil {
		err = sub.open()
	}
	if err == nil {
		if err = sub.goLive(l); err != nil {
			if r != nil {
				close(r.returned)
			}
			sub.unsubscribe()
		}
	}
	if err != nil && s.accepting.Err() != nil {
		return nil, ErrClosed
	}
	return sub, err
}

// open registers the subscription and starts its feeds.
func (sub *subscription) open() error {
	s := sub.s
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.accepting.Err() != nil {
		return ErrClosed
	}
	if s.subs[sub.contentType] != nil {
		return errors.New("this instance already has a handler for the content type")
	}
	s.subs[sub.contentType] = sub

	config := intake.Config{
		Workers: sub.concurrency, Work: sub.work, HandBack: sub.handBack, Shared: !sub.broadcast,
		Alone: func() bool { return s.roster.View().Replicas(s.Name, sub.contentType) <= 1 },
	}
	if sub.reader != nil {
		config.Workers = 1
	}
	sub.queue = intake.New(config)
	sub.ctx, sub.cancel = context.WithCancel(s.working)

	feed := broker.Feed{Channel: names.Shared(s.Name, sub.contentType), Ready: 1}
	if sub.broadcast {
		// A new name each time: nsqd may still be deleting the last channel.
		feed.Channel, feed.Dropped = names.Own(strconv.FormatUint(s.serial.Add(1), 36)+"."+s.Name, s.token), sub.dropped
	}
	for _, topic := range slices.Compact([]string{s.labels.topic(sub.contentType), s.space.Private(s.Name, sub.contentType)}) {
		feed.Topic, feed.Receive = topic, sub.receiver(topic)
		sub.feeds = append(sub.feeds, s.cluster.Subscribe(feed))
	}
	return nil
}

// goLive waits until nsqd, and then every other instance, knows the subscription.
func (sub *subscription) goLive(l wait.Limit) error {
	for _, feed := range sub.feeds {
		if err := feed.Await(l); err != nil {
			return err
		}
	}
	return sub.s.roster.Update(sub.s.accepting, func(p *wire.Profile) {
		p.Subs = append(p.Subs, wire.Sub{ContentType: sub.contentType, Shared: !sub.broadcast, Endless: sub.reader != nil})
	})
}

func (sub *subscription) dropped(node *broker.Node, count int) {
	sub.s.log.Error("colony: nsqd dropped multicast messages, because this replica fell too far behind",
		"content_type", sub.contentType, "nsqd", node.String(), "nsq_messages", count)
	sub.s.count(Dropped, sub.contentType, count)
}

// unsubscribe ends the subscription while the service goes on.
func (sub *subscription) unsubscribe() {
	s := sub.s
	if s.accepting.Err() == nil { // or else Shutdown closes it
		ctx, cancel := context.WithTimeout(s.working, s.timeout.Duration)
		defer cancel()
		_ = s.roster.Update(s.accepting, func(p *wire.Profile) { // fails only if the profile grows
			p.Subs = slices.DeleteFunc(p.Subs, func(other wire.Sub) bool { return other.ContentType == sub.contentType })
		})
		sub.close(ctx)
	}
	<-sub.closed
}

// close starts to drain the subscription, unless that has begun already.
func (sub *subscription) close(ctx context.Context) {
	sub.closing.Do(func() { go sub.drain(ctx) })
}

// drain stops the intake, lets the handlers finish until ctx ends, and hands
// back the rest.
func (sub *subscription) drain(ctx context.Context) {
	defer close(sub.closed)
	defer context.AfterFunc(ctx, sub.cancel)()
	late, cancelLate := withOvertime(ctx)
	defer cancelLate()
	eachFeed := func(do func(*broker.Subscription, wait.Limit)) {
		polite, cancel := context.WithTimeout(late, politeWait)
		defer cancel()
		var feeds sync.WaitGroup
		for _, feed := range sub.feeds {
			feeds.Go(func() { do(feed, wait.On(polite)) })
		}
		feeds.Wait()
	}

	if sub.broadcast && sub.s.accepting.Err() != nil {
		// No other replica will get this copy of what was published before now.
		for _, feed := range sub.feeds {
			feed.CatchUp(ctx)
		}
	}
	eachFeed((*broker.Subscription).Drain)
	sub.queue.Drain()
	sub.waiting.close(sub)
	var err error
	if sub.reader != nil {
		err = sub.reader.finish(ctx, sub)
	} else {
		err = sub.queue.AwaitSettled(wait.On(ctx))
	}
	if err != nil {
		sub.interrupted.Store(true)
	}
	sub.cancel()
	sub.queue.Stop()
	_ = sub.queue.AwaitSettled(wait.On(late)) // Close requeues what is left
	eachFeed((*broker.Subscription).Close)
	if err == nil {
		_ = sub.queue.AwaitStopped(wait.On(late)) // the workers are idle, and end at once
	}

	sub.s.mu.Lock()
	defer sub.s.mu.Unlock()
	delete(sub.s.subs, sub.contentType)
}
