// Package broker is colony's client for NSQ: it finds the nsqd of a cluster,
// keeps connections to each, publishes and subscribes. It knows colony's names
// and how to pad a bundle, but nothing of services.
//
// It uses go-nsq for commands and frames, but not that library's Consumer and
// Producer. Those do not wait for a subscription to be confirmed, fall back
// from TLS to plain text, take a minute to reconnect and cannot be cancelled.
package broker

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/wait"
)

// Config says how to reach a cluster. The fields are those of colony.Config.
type Config struct {
	Lookupd, NSQD []string
	TLS           *tls.Config
	AuthSecret    string
	Dial          func(ctx context.Context, network, addr string) (net.Conn, error)
	Logger        *slog.Logger
	ClientID      string // shown by nsqadmin
}

// A Cluster is the set of nsqd that one instance uses.
//
// The package has four kinds of lock: the Cluster's, which also guards parts of
// its nodes and subscriptions, and one in each Link, publisher and refusals.
// None is taken while another is held, and none is held during I/O, logging or a
// Feed's callbacks.
type Cluster struct {
	// Changed fires when a node or a connection comes or goes.
	Changed wait.Signal

	config     Config
	http       *http.Client
	named      []address // from Config.Lookupd
	static     []address // from Config.NSQD
	peers      peers
	rediscover wait.Wakeup
	ctx        context.Context
	stop       context.CancelFunc
	running    sync.WaitGroup

	nodes         atomic.Pointer[[]*Node] // all without the aliases, replaced under mu
	lookupds      atomic.Pointer[[]*lookupd]
	maxMessage    atomic.Int64
	authenticated atomic.Bool // some nsqd has accepted the secret

	mu          sync.Mutex
	all         []*Node // one for each address, and sorted by it
	subs        map[*Subscription]struct{}
	attachments uint64
	listed      []nodeInfo // nsqlookupd's last answer that was not empty
	listedAt    time.Time  // when that answer came
}

// New checks the configuration. Nothing connects before Start.
func New(config Config) (*Cluster, error) {
	lookupds, err := parseAddresses(config.Lookupd, "4161")
	if err != nil {
		return nil, fmt.Errorf("nsqlookupd: %w", err)
	}
	static, err := parseAddresses(config.NSQD, "4151")
	if err != nil {
		return nil, fmt.Errorf("nsqd: %w", err)
	}
	if len(lookupds)+len(static) == 0 {
		lookupds = []address{{host: "127.0.0.1", port: "4161"}}
	}
	if config.Dial == nil {
		config.Dial = new(net.Dialer).DialContext
	}
	c := &Cluster{config: config, named: lookupds, static: static, rediscover: wait.NewWakeup(), subs: map[*Subscription]struct{}{}}
	c.ctx, c.stop = context.WithCancel(context.Background())
	c.http = c.newHTTPClient("")
	c.nodes.Store(new([]*Node))
	c.lookupds.Store(new([]*lookupd))
	c.peers.wakeup = wait.NewWakeup()
	return c, nil
}

// Start connects in the background, and keeps trying until Close.
func (c *Cluster) Start() {
	c.update(func() {
		for _, a := range c.static {
			c.node(a, 0)
		}
	})
	if len(c.named) > 0 {
		c.running.Go(c.discover)
	}
	c.running.Go(c.followPeers)
}

// Close drops every connection and waits for the goroutines.
func (c *Cluster) Close() {
	c.update(c.stop)
	c.running.Wait()
	c.http.CloseIdleConnections()
	for _, l := range *c.lookupds.Load() {
		l.client.CloseIdleConnections()
	}
}

// Nodes returns the known nodes, up or down, sorted by address. Addresses that
// have led to the same nsqd count as one. The caller must not change the slice.
func (c *Cluster) Nodes() []*Node { return *c.nodes.Load() }

// MaxMessage returns the size of the largest message that every connected node
// accepts. It is 0 until one has connected.
func (c *Cluster) MaxMessage() int { return int(c.maxMessage.Load()) }

// Err returns why no node is attached (see [Node.Attachment]), or nil if one is.
// [IsFinal] holds for the error only if it holds for every cause.
func (c *Cluster) Err() error {
	if c.ctx.Err() != nil {
		return ErrClosed
	}
	var causes []error
	for _, n := range c.Nodes() {
		if n.Attachment() != 0 {
			return nil
		}
		causes = append(causes, n.Err())
	}
	if len(causes) == 0 {
		for _, l := range *c.lookupds.Load() {
			causes = append(causes, l.err())
		}
	}
	err := errors.Join(causes...)
	switch {
	case err == nil:
		return errors.New("still connecting to NSQ")
	case slices.ContainsFunc(causes, func(err error) bool { return !IsFinal(err) }):
		return temporaryError{err}
	}
	return err
}

// node returns the node at an address, which it starts if it is new. The
// caller holds mu.
func (c *Cluster) node(a address, tcpPort int) *Node {
	i, found := slices.BinarySearchFunc(c.all, a.String(), func(n *Node, s string) int { return strings.Compare(n.String(), s) })
	if found {
		return c.all[i]
	}
	n := &Node{cluster: c, api: c.newAPI(a), tcpPort: tcpPort, lastSeen: time.Now(), newlyListed: !c.listedAt.IsZero()}
	n.outage = outage{log: c.config.Logger, attrs: []any{"address", a.String()}, what: "nsqd"}
	n.disk = outage{log: c.config.Logger, attrs: []any{"address", a.String()}, what: "the disk of an nsqd"}
	n.api.listed, n.creating, n.checkDisk = tcpPort != 0, make(chan struct{}, 1), wait.NewWakeup()
	n.ctx, n.forget = context.WithCancel(c.ctx)
	c.all = slices.Insert(c.all, i, n)
	if c.ctx.Err() == nil {
		c.running.Go(n.run)
		for sub := range c.subs {
			sub.start(n)
		}
	}
	return n
}

// update runs change under mu, and then recomputes the list of nodes, the message
// size limit and which nodes are attached. After unlocking, it logs recoveries and
// fires Changed.
func (c *Cluster) update(change func()) {
	var attached []*Node
	c.mu.Lock()
	change()
	c.nodes.Store(new(slices.DeleteFunc(slices.Clone(c.all), func(n *Node) bool { return n.alias })))
	maxMessage := 0
	for _, n := range c.all {
		p := n.publisher.Load()
		if p != nil && (maxMessage == 0 || p.limits.maxMessage < maxMessage) {
			maxMessage = p.limits.maxMessage
			c.maxMessage.Store(int64(maxMessage))
		}
		switch {
		case p == nil || !c.subscribed(n):
			n.attachment.Store(0)
		case n.Attachment() == 0:
			c.attachments++
			n.attachment.Store(c.attachments)
			attached = append(attached, n)
		}
	}
	c.mu.Unlock()
	for _, n := range attached {
		n.outage.set(nil)
	}
	c.Changed.Broadcast()
}

// subscribed reports whether every required subscription works on a node. The
// caller holds mu.
func (c *Cluster) subscribed(n *Node) bool {
	for sub := range c.subs {
		if sub.blocksAttachment(n) {
			return false
		}
	}
	return true
}
