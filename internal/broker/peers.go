package broker

import (
	"context"
	"fmt"
	"maps"
	"net"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
)

const (
	// peersInterval is how often the marks are read.
	peersInterval = 2 * time.Second
	// recopyAfter is when a node copies the marks from nsqlookupd for the second time,
	// to find an instance that started at the same moment as this one.
	recopyAfter = time.Second
)

// peersTopic never has a message. Its channels, called marks, name the nsqd that are
// used together with the one that has them. Instances whose Config.NSQD differ find
// each other's nodes there, even if they never run at the same time. It has a
// namespace of its own, which keeps it out of every colony's listings.
var peersTopic = names.Space("colony-internal").Topic("nsqd")

var markPattern = regexp.MustCompile(`^(.*)_(\d+)_([0-9a-f]{8})$`)

// peers is the state of followPeers.
type peers struct {
	wakeup  wait.Wakeup
	wanted  atomic.Bool // nsqlookupd has listed peersTopic, so some instance has Config.NSQD
	advised atomic.Bool // the log has advised Config.Lookupd
	passed  atomic.Bool // the marks have been exchanged, and no node has been added since

	// Only followPeers uses these.
	copyAt map[*Node]time.Time // when a node is next to copy the marks; zero after the second time
	warned map[string]bool     // by key
}

// markKey is the part of a mark that says which nsqd it names.
func markKey(node uint64) string { return fmt.Sprintf("%08x", uint32(node)) }

// mark returns the channel name for an nsqd at an address. It leaves out a host that
// does not fit.
func mark(a address, node uint64) string {
	suffix := "_" + a.port + "_" + markKey(node)
	if name := strings.ReplaceAll(a.host, ":", "_") + suffix; nsq.IsValidChannelName(name) {
		return name
	}
	return suffix
}

func parseMark(name string) (a address, key string, ok bool) {
	match := markPattern.FindStringSubmatch(name)
	if match == nil {
		return address{}, "", false
	}
	if v6 := strings.ReplaceAll(match[1], "_", ":"); net.ParseIP(v6) != nil {
		match[1] = v6
	}
	return address{host: match[1], port: match[2]}, match[3], true
}

func (c *Cluster) usesMarks() bool { return len(c.static) > 0 || c.peers.wanted.Load() }

// AwaitPeers waits until the nodes that other instances use have been added and this
// instance's own have been made known, or until ctx ends.
func (c *Cluster) AwaitPeers(ctx context.Context) {
	_ = c.Changed.Until(wait.On(ctx), func() bool { return !c.usesMarks() || c.peers.passed.Load() }) // followPeers goes on
}

// followPeers exchanges marks with the nodes until the Cluster closes. A cluster in
// which no instance has Config.NSQD gets none.
func (c *Cluster) followPeers() {
	c.peers.copyAt, c.peers.warned = map[*Node]time.Time{}, map[string]bool{}
	for wait.Sleep(c.ctx, wait.Jitter(peersInterval), c.peers.wakeup) {
		if c.usesMarks() {
			c.peers.passed.Store(c.exchangeMarks())
			c.Changed.Broadcast()
		}
	}
}

// exchangeMarks writes the marks of the connected nodes on each of them, and adds the
// nodes that other marks name. It reports whether every node has had its turn.
func (c *Cluster) exchangeMarks() (complete bool) {
	var own []string
	var responsive []*Node
	known, complete := map[string]bool{}, true
	c.mu.Lock()
	for _, n := range c.Nodes() {
		known[markKey(n.id)] = true
		if p := n.publisher.Load(); p != nil {
			own = append(own, mark(n.api.address, n.id), mark(p.limits.broadcast, n.id))
			responsive = append(responsive, n)
		} else if n.Err() == nil {
			complete = false
		}
	}
	c.mu.Unlock()
	responsive = slices.DeleteFunc(responsive, func(n *Node) bool { return n.Stalled(time.Now()) })

	found := make([][]string, len(responsive))
	var asking sync.WaitGroup
	for i, n := range responsive {
		at, seen := c.peers.copyAt[n]
		due := !at.IsZero() && time.Now().After(at)
		if !seen {
			c.peers.copyAt[n] = time.Now().Add(recopyAfter)
		} else if due {
			c.peers.copyAt[n] = time.Time{}
		}
		asking.Go(func() { found[i] = n.swapMarks(own, !seen || due) })
	}
	asking.Wait()
	maps.DeleteFunc(c.peers.copyAt, func(n *Node, _ time.Time) bool { return !n.Connected() })
	if !complete || len(c.static) == 0 {
		return complete
	}

	others := map[string][]string{}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(found...)))) {
		if _, key, ok := parseMark(name); ok && !known[key] {
			others[key] = append(others[key], name)
		}
	}
	for key, marks := range others {
		complete = !c.adopt(key, marks) && complete
	}
	return complete && len(responsive) > 0
}

// swapMarks adds marks to the node, and returns all that it has. Failures are left
// to the next exchange.
//
// nsqd copies a topic's channels from nsqlookupd when it creates the topic. So
// recreating the topic on a node that has an nsqlookupd brings the marks of instances
// that have no node in common with this one.
func (n *Node) swapMarks(own []string, recreate bool) []string {
	ctx, cancel := context.WithTimeout(n.ctx, httpTimeout)
	defer cancel()
	read := func() (marks []string, err error) {
		channels, err := n.Channels(ctx, peersTopic)
		for _, channel := range channels {
			marks = append(marks, channel.Name)
		}
		return marks, err
	}
	has, err := read()
	had := has
	if recreate && len(n.cluster.named) == 0 {
		if lookupds, _ := get[[]string](ctx, n.api, "/config/nsqlookupd_tcp_addresses", nil); err == nil && len(lookupds) > 0 {
			if !n.cluster.peers.advised.Swap(true) {
				n.outage.logger().Warn("colony: this nsqd has an nsqlookupd; set Config.Lookupd, or what other NSQ clients "+
					"publish on an nsqd that Config.NSQD omits will not arrive", "nsqlookupd", lookupds)
			}
			_ = n.api.change(ctx, "delete", peersTopic, "")
			_ = n.createTopic(ctx, peersTopic)
			has, err = read()
		}
	}
	for _, name := range slices.Concat(own, had) {
		if err == nil && !slices.Contains(has, name) {
			has, err = append(has, name), n.createChannel(ctx, peersTopic, name)
		}
	}
	return has
}

// adopt adds the nsqd with a key, if it is at an address that one of its marks gives,
// and reports whether it did. Otherwise that nsqd is down, gone or out of reach.
func (c *Cluster) adopt(key string, marks []string) bool {
	ctx, cancel := context.WithTimeout(c.ctx, httpTimeout/2)
	defer cancel()
	found := make([]address, len(marks))
	var asking sync.WaitGroup
	for i, name := range marks {
		if a, _, _ := parseMark(name); a.host != "" {
			asking.Go(func() {
				for _, a.secure = range slices.Compact([]bool{false, c.static[0].secure}) {
					if node, err := identityAt(ctx, c.newAPI(a)); err == nil && markKey(node) == key {
						found[i] = a
						return
					}
				}
			})
		}
	}
	asking.Wait()

	for _, a := range found {
		if a.host != "" {
			var added bool
			c.update(func() { before := len(c.all); c.node(a, 0); added = len(c.all) > before })
			if added {
				c.config.Logger.Warn("colony: Config.NSQD omits an nsqd that other instances use, so this one uses it too", "address", a.String())
			}
			return added
		}
	}
	c.reportUnreached(key, marks)
	return false
}

// reportUnreached warns once of an nsqd that marks name and this instance cannot use.
// If another nsqd has taken its address, as when a container is replaced, it also
// deletes the marks. An instance that still uses that nsqd writes them again.
func (c *Cluster) reportUnreached(key string, marks []string) {
	nodes := c.Nodes()
	i := slices.IndexFunc(nodes, func(n *Node) bool {
		return slices.ContainsFunc(marks, func(name string) bool {
			a, _, _ := parseMark(name)
			return a.String() == n.String()
		})
	})
	if c.peers.warned[key] || c.ctx.Err() != nil || i >= 0 && !nodes[i].Connected() { // an outage is in the log already
		return
	}
	c.peers.warned[key] = true
	c.config.Logger.Warn("colony: other instances have used an nsqd that this one cannot reach, and what they publish there will not arrive; "+
		"add it to Config.NSQD or, if it is gone for good, delete these channels", "topic", peersTopic, "channels", marks)
	if i >= 0 && markKey(nodes[i].Run().Node) != key {
		for _, name := range marks {
			_ = c.Delete(c.ctx, peersTopic, name) // the next instance to start tries again
		}
	}
}
