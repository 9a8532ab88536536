// Package ops does for the command line what the public API cannot: it counts
// what waits in NSQ, watches a topic without consuming it, lists and replays
// dead letters, pauses handlers, and removes channels.
package ops

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/instance"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
)

// Name is the service name of the command line's own instances. Reports leave
// them out.
const Name = "colony-cli"

// Config says how to reach a colony.
type Config struct {
	broker.Config
	Namespace string
	// Timeout limits each wait for nsqd after connecting.
	Timeout time.Duration
}

// A Client is a member of the colony that consumes nothing.
type Client struct {
	space   names.Space
	token   uint64
	timeout time.Duration

	instance *instance.Instance
	cluster  *broker.Cluster
	roster   *roster.Roster
	outbox   *outbox.Outbox

	clocks sync.Map // probe → the time at which its node stamped it
	probes atomic.Uint64
	probed wait.Signal
}

// Join connects, and returns once the live instances are known.
func Join(ctx context.Context, config Config) (*Client, error) {
	self := instance.Identify(config.Namespace, Name, "")
	in, err := instance.New(self, config.Config, &outbox.Copies{Logger: config.Logger, Single: func(string, int) {}})
	if err != nil {
		return nil, err
	}
	c := &Client{
		space: self.Space, token: self.Token, timeout: config.Timeout,
		instance: in, cluster: in.Cluster, roster: in.Roster, outbox: in.Outbox,
	}
	in.Start(instance.Receivers{Plain: func(via *broker.Node, m *nsq.Message) {
		c.clocks.LoadOrStore(probe{via, string(m.Body)}, m.Timestamp)
		c.probed.Broadcast()
	}})
	if err := c.roster.Join(wait.On(ctx)); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// Close says goodbye and disconnects.
func (c *Client) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	_ = c.instance.Close(ctx, ctx) // it sends nothing that is acknowledged
}

// A probe is a message that a client sends itself, to read a node's clock.
type probe struct {
	node *broker.Node
	body string
}

// began returns when this client first asked, by the node's own clock. That
// tells old messages from new ones however far the hosts' clocks disagree.
func (c *Client) began(ctx context.Context, n *broker.Node) (int64, error) {
	return c.readClock(ctx, probe{n, "probe"})
}

// now returns the present time on the node's clock.
func (c *Client) now(ctx context.Context, n *broker.Node) (int64, error) {
	return c.readClock(ctx, probe{n, fmt.Sprint("probe ", c.probes.Add(1))})
}

func (c *Client) readClock(ctx context.Context, p probe) (int64, error) {
	if stamp, ok := c.clocks.Load(p); ok {
		return stamp.(int64), nil
	}
	n := p.node
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	if _, err := n.Publish(wait.On(ctx), names.Inbox(c.token), broker.Message{Body: []byte(p.body)}); err != nil {
		return 0, err
	}
	var stamp any
	if err := c.probed.Until(wait.On(ctx), func() (ok bool) { stamp, ok = c.clocks.Load(p); return ok }); err != nil {
		return 0, fmt.Errorf("nsqd %s: read its clock: %w", n, err)
	}
	return stamp.(int64), nil
}

// A mailbox takes messages from links, which must not block, to a reader that
// may. The links' RDY counts bound it.
type mailbox struct {
	wakeup wait.Wakeup

	mu       sync.Mutex
	messages []*nsq.Message
}

func newMailbox() *mailbox { return &mailbox{wakeup: wait.NewWakeup()} }

func (b *mailbox) put(_ *broker.Link, m *nsq.Message) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.messages = append(b.messages, m)
	b.wakeup.Send()
}

func (b *mailbox) take() (messages []*nsq.Message) {
	b.mu.Lock()
	defer b.mu.Unlock()
	messages, b.messages = b.messages, nil
	return messages
}
