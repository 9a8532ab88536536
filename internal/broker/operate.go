package broker

import (
	"context"
	"errors"
	"fmt"
	"net/url"

	"github.com/colonymq/colony/internal/wait"
)

// A Tap is one Link to one node, for tools that must choose where they
// subscribe. Unlike a Subscription it does not reconnect.
type Tap struct {
	*Link
	served chan struct{}
}

// Tap subscribes on this node alone, and returns once nsqd has confirmed it.
func (n *Node) Tap(feed Feed) (*Tap, error) {
	p := n.publisher.Load()
	if p == nil {
		return nil, n.wrapError(errDown)
	}
	c, err := n.dial(n.ctx, p.limits, slowHeartbeat, feed.Topic, feed.Channel)
	if err != nil {
		return nil, n.wrapError(err)
	}
	t := &Tap{Link: newLink(c, n, p.limits, &feed), served: make(chan struct{})}
	go func() { // Close waits for it
		defer close(t.served)
		_ = t.serve() // Err has the reason
	}()
	return t, nil
}

// Err returns why the connection has ended, or nil.
func (t *Tap) Err() error { return t.Node.wrapError(context.Cause(t.life)) }

// Close requeues what is still in flight, and disconnects.
func (t *Tap) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), handshakeTimeout)
	defer cancel()
	l := wait.On(ctx)
	t.startClose()
	_ = l.For(t.drained) // past the limit, nsqd's timeout recovers the messages
	t.disconnect()
	_ = l.For(t.served)
	t.fail(errUnsubscribed)
	t.Node.removeStandIns(l, t.Link)
}

// Registered returns the channels of each wanted topic as nsqlookupd has them.
// nsqlookupd remembers the channels of nodes that are gone, and new nodes copy
// them from it.
func (c *Cluster) Registered(ctx context.Context, wanted func(topic string) bool) (map[string][]string, error) {
	registered := map[string][]string{}
	var errs []error
	for _, l := range *c.lookupds.Load() {
		all, err := get[struct{ Topics []string }](ctx, l.api, "/topics", nil)
		for _, topic := range all.Topics {
			if err == nil && wanted(topic) {
				var one struct{ Channels []string }
				one, err = get[struct{ Channels []string }](ctx, l.api, "/channels", url.Values{"topic": {topic}})
				registered[topic] = append(registered[topic], one.Channels...)
			}
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("nsqlookupd %s: %w", l, err))
		}
	}
	return registered, errors.Join(errs...)
}
