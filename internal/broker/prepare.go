package broker

import (
	"context"
	"errors"
	"net/url"
	"slices"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
)

// Prepare makes sure that a topic has, on this node, the given durable
// channels and all that it has anywhere else in the cluster. Only channels
// that exist get a copy, and nsqd's own copying from nsqlookupd races, so a
// service that is down would otherwise miss what is published here.
//
// It prepares the other responsive nodes too, so that failing over is quick.
// The work is done once per connection and generation.
func (n *Node) Prepare(l wait.Limit, topic string, generation int, channels ...string) error {
	if p := n.publisher.Load(); p != nil {
		if done, ok := p.limits.prepared.Load(topic); ok && done == generation {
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
			err = n.wrapError(n.api.change(ctx, "create", topic, ""))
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
	survey, cancel := context.WithTimeout(ctx, httpTimeout/2)
	defer cancel()
	var asking sync.WaitGroup
	asking.Go(func() { has[len(nodes)] = c.registeredChannels(survey, topic) })
	for i, n := range nodes {
		publishers[i] = n.publisher.Load()
		asking.Go(func() {
			var stats []ChannelStats
			stats, errs[i] = n.Channels(survey, topic)
			for _, channel := range stats {
				has[i] = append(has[i], channel.Name)
			}
		})
	}
	asking.Wait()

	wanted := slices.DeleteFunc(slices.Concat(append(has, channels)...), func(name string) bool { return !names.IsDurable(name) })
	slices.Sort(wanted)
	wanted = slices.Compact(wanted)
	results := make(map[*Node]error, len(nodes))
	for i, n := range nodes {
		err := errs[i]
		for _, channel := range wanted {
			if err == nil && !slices.Contains(has[i], channel) {
				err = n.wrapError(errors.Join(n.api.change(ctx, "create", topic, ""), n.api.change(ctx, "create", topic, channel)))
			}
		}
		// A survey that the caller cut short may have missed a channel.
		if err == nil {
			err = ctx.Err()
		}
		results[n] = err
		if err == nil && publishers[i] != nil && generation >= 0 {
			publishers[i].limits.prepared.Store(topic, generation)
		}
	}
	return results
}

// registeredChannels returns the channels of a topic that any working
// nsqlookupd knows.
func (c *Cluster) registeredChannels(ctx context.Context, topic string) []string {
	var channels []string
	for _, l := range c.lookupds {
		if l.answered.Load() {
			answer, _ := get[struct{ Channels []string }](ctx, l.api, "/channels", url.Values{"topic": {topic}})
			channels = append(channels, answer.Channels...)
		}
	}
	return channels
}
