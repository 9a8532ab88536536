package broker

import (
	"context"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
)

// ReapInterval is how often Reap should run.
const ReapInterval = 10 * time.Second

// A Reaper removes the transient topics and channels that nobody is connected
// to: the stand-ins of dead instances, inboxes that a late response brought
// back, and what nsqlookupd still lists of either. It touches no other name.
// Failures are left to the next round.
type Reaper struct {
	Cluster *Cluster

	idle map[orphan]bool // as of the last round
}

// An orphan is a transient topic or channel to which no client is connected.
type orphan struct {
	node           *Node // nil for nsqlookupd
	topic, channel string
}

// Reap removes what has been idle in this round and the one before.
func (r *Reaper) Reap(ctx context.Context) {
	c := r.Cluster
	before := r.idle
	r.idle = map[orphan]bool{}
	exists := map[string]bool{}
	stillIdle := func(l orphan) bool {
		r.idle[l] = true
		return before[l]
	}

	for _, n := range c.Nodes() {
		if !n.Connected() {
			continue
		}
		topics, _ := n.Topics(ctx)
		for _, topic := range topics {
			if names.IsTransient(topic.Name) && !inUse(topic.Channels) {
				if stillIdle(orphan{n, topic.Name, ""}) {
					_ = n.api.change(ctx, "delete", topic.Name, "")
				}
				continue
			}
			exists[topic.Name] = true
			for _, channel := range topic.Channels {
				if channel.Clients > 0 {
					exists[topic.Name+" "+channel.Name] = true
				} else if names.IsTransient(channel.Name) && stillIdle(orphan{n, topic.Name, channel.Name}) {
					_ = n.api.change(ctx, "delete", topic.Name, channel.Name)
				}
			}
		}
	}

	for _, l := range *c.lookupds.Load() {
		if !l.answered.Load() {
			continue
		}
		registered, _ := get[struct{ Topics []string }](ctx, l.api, "/topics", nil)
		for _, topic := range registered.Topics {
			// nsqlookupd would keep the markers of every run that has ended, and nobody asks it for any.
			if names.IsTransient(topic) && !exists[topic] || topic == MarkerTopic {
				if stillIdle(orphan{nil, topic, ""}) {
					_ = l.change(ctx, "delete", topic, "")
				}
				continue
			}
			if names.IsInbox(topic) {
				continue // its one channel goes with it
			}
			for _, channel := range c.registeredChannels(ctx, topic) {
				if names.IsTransient(channel) && !exists[topic+" "+channel] && stillIdle(orphan{nil, topic, channel}) {
					_ = l.change(ctx, "delete", topic, channel)
				}
			}
		}
	}
}

func inUse(channels []ChannelStats) bool {
	return slices.ContainsFunc(channels, func(c ChannelStats) bool { return c.Clients > 0 })
}

// removeStandIns does for a closed link what nsqd does for ephemeral names: it
// removes the channel, and a topic that this leaves empty.
func (n *Node) removeStandIns(l wait.Limit, link *Link) {
	topic, channel := link.limits.name(link.feed.Topic), link.limits.name(link.feed.Channel)
	if channel == link.feed.Channel {
		return
	}
	ctx, cancel := l.Within(httpTimeout)
	defer cancel()
	_ = n.api.change(ctx, "delete", topic, channel)
	if left, err := n.Channels(ctx, topic); err == nil && len(left) == 0 && names.IsTransient(topic) {
		channel = ""
		_ = n.api.change(ctx, "delete", topic, channel)
	}
	_ = n.cluster.Unregister(ctx, topic, channel)
}
