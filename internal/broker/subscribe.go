package broker

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/wait"
)

// A Feed describes a subscription.
type Feed struct {
	Topic, Channel string
	// Ready is the RDY count with which each link starts.
	Ready int
	// Heartbeat is nsqd's heartbeat interval; 0 is a slow one.
	Heartbeat time.Duration
	// Essential means that a node is not attached until this subscription works on
	// it, even if nsqd refuses the subscription.
	Essential bool
	// Optional means that a node is attached whether or not this subscription works.
	Optional bool
	// Receive gets each message on its link's goroutine, and must not block.
	// The message stays in flight, and is touched, until Finish or Requeue.
	Receive func(*Link, *nsq.Message)
	// Dropped, if not nil, learns of messages that nsqd dropped from a full
	// ephemeral channel.
	Dropped func(node *Node, count int)
}

// A Subscription keeps one Link to each node.
type Subscription struct {
	cluster *Cluster
	feed    Feed
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	// Guarded by cluster.mu.
	states   map[*Node]*linkState
	required bool // a node is attached only while this subscription is live on it
	draining bool
}

// A linkState is the state of a subscription on one node.
type linkState struct {
	link *Link // nil while down
	err  error // why the link is down
}

// Subscribe starts to subscribe on every node, present and future.
func (c *Cluster) Subscribe(feed Feed) *Subscription {
	if feed.Heartbeat == 0 {
		feed.Heartbeat = slowHeartbeat
	}
	s := &Subscription{cluster: c, feed: feed, states: map[*Node]*linkState{}, required: feed.Essential}
	s.ctx, s.stop = context.WithCancel(c.ctx)
	c.update(func() {
		if c.ctx.Err() != nil {
			return
		}
		c.subs[s] = struct{}{}
		for _, n := range c.all {
			s.start(n)
		}
	})
	return s
}

// Await returns once every attached node has confirmed the subscription or
// failed to, and at least one has confirmed it. A refusal is an error.
func (s *Subscription) Await(l wait.Limit) error {
	c := s.cluster
	var cause error
	err := c.Changed.Until(l, func() bool {
		cause = c.Err()
		c.mu.Lock()
		defer c.mu.Unlock()
		live, pending := false, false
		for n, t := range s.states {
			live = live || t.link != nil
			pending = pending || t.link == nil && t.err == nil && n.Attachment() != 0
			if t.err != nil && !n.alias && !IsFinal(cause) {
				cause = fmt.Errorf("nsqd %s: %w", n, t.err)
			}
		}
		return IsFinal(cause) || live && !pending
	})
	switch {
	case err != nil && cause != nil:
		return fmt.Errorf("%w: %w", err, cause)
	case err != nil:
		return err
	case IsFinal(cause):
		return cause
	}
	c.update(func() { s.required = !s.draining && !s.feed.Optional })
	return nil
}

// Links returns the links that are up.
func (s *Subscription) Links() map[*Node]*Link {
	s.cluster.mu.Lock()
	defer s.cluster.mu.Unlock()
	links := make(map[*Node]*Link, len(s.states))
	for n, t := range s.states {
		if t.link != nil {
			links[n] = t.link
		}
	}
	return links
}

// Err returns nsqd's reason if any node currently refuses the subscription.
func (s *Subscription) Err() error {
	s.cluster.mu.Lock()
	defer s.cluster.mu.Unlock()
	for n, t := range s.states {
		if IsFinal(t.err) && !n.alias {
			return fmt.Errorf("nsqd %s: %w", n, t.err)
		}
	}
	return nil
}

// CatchUp waits until the messages that are queued on the channel now have
// been received.
func (s *Subscription) CatchUp(ctx context.Context) {
	var links sync.WaitGroup
	for _, link := range s.Links() {
		links.Go(func() {
			first, err := link.stats(ctx)
			goal := int(link.firstDeliveries.Load()) + first.Depth + first.InFlight
			for now := first; err == nil && now.Depth > 0 && int(link.firstDeliveries.Load()) < goal; now, err = link.stats(ctx) {
				wait.Sleep(ctx, 50*time.Millisecond, nil)
			}
		})
	}
	links.Wait()
}

// Drain asks for no more messages, and waits until nsqd has agreed. Those in
// flight can still be finished.
func (s *Subscription) Drain(l wait.Limit) {
	s.cluster.update(func() { s.draining, s.required = true, false })
	links := s.Links()
	for _, link := range links {
		link.startClose()
	}
	for _, link := range links {
		_ = l.For(link.drained) // if the limit ends the wait, nsqd redelivers after its timeout
	}
}

// Close requeues what is still in flight, and disconnects.
func (s *Subscription) Close(l wait.Limit) {
	s.Drain(l)
	links := s.Links()
	for _, link := range links {
		link.disconnect()
	}
	for _, link := range links {
		_ = l.For(link.life.Done())
	}
	s.cluster.update(func() { delete(s.cluster.subs, s) })
	s.stop()
	s.running.Wait()
	for n, link := range links {
		n.removeStandIns(l, link)
	}
}

// blocksAttachment reports whether this subscription keeps a node from being
// attached. One that nsqd refuses does not, unless it is essential, so that the
// instance can still use the node for its other subscriptions.
func (s *Subscription) blocksAttachment(n *Node) bool {
	t := s.states[n]
	return s.required && t.link == nil && (s.feed.Essential || !IsFinal(t.err))
}

// start runs maintainLink for a node in the background. The caller holds
// cluster.mu.
func (s *Subscription) start(n *Node) {
	t := new(linkState)
	s.states[n] = t
	s.running.Add(1)
	s.cluster.running.Go(func() {
		defer s.running.Done()
		ctx, cancel := context.WithCancel(s.ctx)
		defer cancel()
		defer context.AfterFunc(n.ctx, cancel)()
		s.maintainLink(ctx, n, t)
	})
}

// maintainLink subscribes on one node, and does so again whenever the link
// breaks.
func (s *Subscription) maintainLink(ctx context.Context, n *Node, t *linkState) {
	c := s.cluster
	refused := outage{log: c.config.Logger, attrs: []any{"address", n.String(), "topic", s.feed.Topic}, what: "a subscription"}
	for failures := 0; ; failures++ {
		// While the node is down, only Node.run tries to reconnect. Wait for that.
		var p *publisher
		if c.Changed.Until(wait.On(ctx), func() bool { p = n.publisher.Load(); return p != nil }) != nil {
			return
		}
		link, err := s.open(ctx, n, p.limits)
		var required, draining bool
		if err == nil {
			c.update(func() { t.link, t.err, draining = link, nil, s.draining })
			if draining {
				link.disconnect()
			}
			refused.set(nil)
			failures, err = 0, link.serve()
		}

		c.update(func() { t.link, t.err, required, draining = nil, err, s.required, s.draining })
		switch {
		case draining || ctx.Err() != nil:
			return
		case required && IsFinal(err) && !s.feed.Essential:
			refused.set(err)
		case required:
			n.reportFailure(fmt.Errorf("subscription to %s: %w", s.feed.Topic, err))
		}
		// The pause also lets nsqd finish deleting an ephemeral channel.
		longest := lastRetry
		if s.feed.Optional && IsFinal(err) {
			longest = time.Minute // it may be refused for good
		}
		if !wait.Sleep(ctx, wait.Backoff(firstRetry, longest, failures), nil) {
			return
		}
	}
}

func (s *Subscription) open(ctx context.Context, n *Node, limits *limits) (*Link, error) {
	c, err := n.dial(ctx, limits, s.feed.Heartbeat, s.feed.Topic, s.feed.Channel)
	if err != nil {
		return nil, err
	}
	// The check is costly for nsqd, and nobody answers heartbeats meanwhile. So it is made only
	// for an address that nsqlookupd has not given, and not on a link with quick heartbeats.
	if s.feed.Essential && n.tcpPort == 0 && s.feed.Heartbeat >= slowHeartbeat {
		if err := n.checkRoute(c, limits, limits.name(s.feed.Topic), limits.name(s.feed.Channel)); err != nil {
			return nil, c.end(err)
		}
	}
	return newLink(c, n, limits, &s.feed), nil
}
