package broker

import (
	"context"
	"net/url"
	"slices"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
)

// A survey records which nodes were asked for the channels of a topic.
type survey struct {
	generation int
	// asked has the limits of each connection that was asked, with the time at which
	// to ask again. That is zero if the node answered.
	asked map[*limits]time.Time
}

// covers reports whether a new survey could learn nothing more.
func (s *survey) covers(nodes []*Node, generation int) bool {
	for _, n := range nodes {
		if p := n.publisher.Load(); p != nil {
			again, asked := s.asked[p.limits]
			if (!asked || !again.IsZero() && time.Now().After(again)) && !n.Stalled(time.Now()) {
				return false
			}
		}
	}
	return s.generation == generation
}

// Prepare makes sure that a topic has, on this node, the given durable
// channels and all that it has anywhere else in the cluster. Only channels
// that exist get a copy, and nsqd's own copying from nsqlookupd races, so a
// service that is down would otherwise miss what is published here.
//
// It prepares the other responsive nodes too, so that failing over is quick.
// The work is done once per connection and generation, and again when a node can
// be asked that was not asked before.
func (n *Node) Prepare(l wait.Limit, topic string, generation int, channels ...string) error {
	if !n.written.Load() {
		n.written.Store(true)
		n.checkDisk.Send()
	}
	if p := n.publisher.Load(); p != nil {
		if last, ok := p.limits.prepared.Load(topic); ok && last.(*survey).covers(n.cluster.Nodes(), generation) {
			return nil
		}
	}
	ctx, cancel := l.Within(httpTimeout)
	defer cancel()
	return n.cluster.syncChannels(ctx, n, topic, generation, channels)[n]
}

// Create makes a topic, with its durable channels, on every responsive node.
// It fails only if it reaches none.
func (c *Cluster) Create(l wait.Limit, topic string) error {
	ctx, cancel := l.Within(httpTimeout)
	defer cancel()
	failure := errDown
	for n, err := range c.syncChannels(ctx, nil, topic, -1, nil) {
		if err == nil {
			err = n.wrapError(n.createTopic(ctx, topic))
		}
		if failure != nil {
			failure = err
		}
	}
	return failure
}

// syncChannels creates the given channels, and the durable channels that the
// topic has anywhere, on each responsive node and on required even if that is
// stalled. It returns each node's result.
func (c *Cluster) syncChannels(ctx context.Context, required *Node, topic string, generation int, channels []string) map[*Node]error {
	now := time.Now()
	nodes := slices.DeleteFunc(slices.Clone(c.Nodes()), func(n *Node) bool { return n != required && n.Stalled(now) })
	publishers := make([]*publisher, len(nodes))
	has := make([][]string, len(nodes)+1)
	errs := make([]error, len(nodes))

	// Asking gets half of the time, so that one frozen server leaves enough to
	// create the channels on the others.
	brief, cancel := context.WithTimeout(ctx, httpTimeout/2)
	defer cancel()
	var asking sync.WaitGroup
	asking.Go(func() { has[len(nodes)] = c.registeredChannels(brief, topic) })
	for i, n := range nodes {
		publishers[i] = n.publisher.Load()
		asking.Go(func() {
			var stats []ChannelStats
			stats, errs[i] = n.Channels(brief, topic)
			for _, channel := range stats {
				has[i] = append(has[i], channel.Name)
			}
		})
	}
	asking.Wait()
	done := &survey{generation, map[*limits]time.Time{}}
	for i, p := range publishers {
		if p != nil && errs[i] == nil {
			done.asked[p.limits] = time.Time{}
		} else if p != nil {
			done.asked[p.limits] = time.Now().Add(2 * httpTimeout)
		}
	}

	wanted := slices.DeleteFunc(slices.Concat(append(has, channels)...), func(name string) bool { return !names.IsDurable(name) })
	slices.Sort(wanted)
	wanted = slices.Compact(wanted)
	results := make(map[*Node]error, len(nodes))
	for i, n := range nodes {
		err := errs[i]
		for _, channel := range wanted {
			if err == nil && !slices.Contains(has[i], channel) {
				err = n.wrapError(n.createChannel(ctx, topic, channel))
			}
		}
		// A survey that the caller cut short may have missed a channel.
		if err == nil {
			err = ctx.Err()
		}
		results[n] = err
		if err == nil && publishers[i] != nil && generation >= 0 {
			publishers[i].limits.prepared.Store(topic, done)
		}
	}
	return results
}

// registeredChannels returns the channels of a topic that any working
// nsqlookupd knows.
func (c *Cluster) registeredChannels(ctx context.Context, topic string) []string {
	lookupds := *c.lookupds.Load()
	channels := make([][]string, len(lookupds))
	var asking sync.WaitGroup
	for i, l := range lookupds {
		if l.answered.Load() {
			asking.Go(func() {
				answer, _ := get[struct{ Channels []string }](ctx, l.api, "/channels", url.Values{"topic": {topic}})
				channels[i] = answer.Channels
			})
		}
	}
	asking.Wait()
	return slices.Concat(channels...)
}
