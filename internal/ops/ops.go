// Package ops does for the command line what the public API cannot: it counts
// what waits in NSQ, watches a topic without consuming it, borrows and replays
// dead letters, and removes channels.
package ops

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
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

	cluster *broker.Cluster
	roster  *roster.Roster
	outbox  *outbox.Outbox
	inbox   *broker.Subscription

	clocks sync.Map // *broker.Node → the time at which it stamped a probe
	probed wait.Signal
}

// Join connects, and returns once the live instances are known.
func Join(ctx context.Context, config Config) (*Client, error) {
	c := &Client{space: names.Space(config.Namespace), token: rand.Uint64(), timeout: config.Timeout}
	self := wire.Header{Token: c.token, Name: Name, ID: strconv.FormatUint(c.token, 36)}
	var err error
	if c.cluster, err = broker.New(config.Config); err != nil {
		return nil, err
	}
	c.roster = roster.New(roster.Config{
		Cluster: c.cluster, Space: c.space, Token: c.token, Name: self.Name, ID: self.ID,
		Logger: config.Logger, CacheUsed: func() {}, ClusterSizeHeard: func(int) {},
	})
	c.outbox = outbox.New(c.cluster, c.roster, c.space, self)
	c.inbox = c.cluster.Subscribe(broker.Feed{
		Topic: names.Inbox(c.token), Channel: names.Own(Name, c.token), Ready: 1024, Essential: true, Receive: c.receive,
	})
	c.cluster.Start()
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
	c.roster.Close(wait.On(ctx))
	c.inbox.Close(wait.On(ctx))
	c.cluster.Close()
	c.outbox.Close()
}

// receive takes what comes to the inbox: the roster's answers, and probes.
func (c *Client) receive(link *broker.Link, m *nsq.Message) {
	defer m.Finish()
	if !wire.IsBundle(m.Body) {
		c.clocks.LoadOrStore(link.Node, m.Timestamp)
		c.probed.Broadcast()
	} else if b, err := wire.Decode(m.Body); err == nil {
		c.roster.Receive(link.Node, b)
	}
}

// began returns when this client first asked, by the node's own clock. That
// tells old messages from new ones however far the hosts' clocks disagree.
func (c *Client) began(ctx context.Context, n *broker.Node) (int64, error) {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	if _, err := n.Publish(wait.On(ctx), names.Inbox(c.token), broker.Message{Body: []byte("probe")}); err != nil {
		return 0, err
	}
	var stamp any
	if err := c.probed.Until(wait.On(ctx), func() (ok bool) { stamp, ok = c.clocks.Load(n); return ok }); err != nil {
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
