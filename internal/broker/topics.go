package broker

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
)

// TopicStats is a topic on one node. All counts are of NSQ messages.
type TopicStats struct {
	Name     string         `json:"topic_name"`
	Depth    int            `json:"depth"`
	Messages int            `json:"message_count"` // since the process started, as is Bytes
	Bytes    int            `json:"message_bytes"`
	Paused   bool           `json:"paused"`
	Channels []ChannelStats `json:"channels"`
}

// ChannelStats is a channel on one node.
type ChannelStats struct {
	Name     string `json:"channel_name"`
	Depth    int    `json:"depth"`
	InFlight int    `json:"in_flight_count"`
	Deferred int    `json:"deferred_count"`
	Messages int    `json:"message_count"`
	Clients  int    `json:"client_count"`
	Paused   bool   `json:"paused"`
}

// Topics returns all topics of the node.
func (n *Node) Topics(ctx context.Context) ([]TopicStats, error) { return n.Stats(ctx, "", "") }

// Channels returns the channels of one topic, which need not exist.
func (n *Node) Channels(ctx context.Context, topic string) ([]ChannelStats, error) {
	p := n.publisher.Load()
	if p == nil {
		return nil, fmt.Errorf("nsqd %s: %w", n, errDown)
	}
	topics, err := n.Stats(ctx, p.limits.name(topic), "")
	if len(topics) == 0 {
		return nil, err
	}
	return topics[0].Channels, nil
}

// Owners returns the tokens of the instances that are connected to their own
// channel of a topic.
func (n *Node) Owners(ctx context.Context, topic string) (map[uint64]bool, error) {
	channels, err := n.Channels(ctx, topic)
	tokens := make(map[uint64]bool, len(channels))
	for _, channel := range channels {
		if token, ok := names.Owner(channel.Name); ok && channel.Clients > 0 {
			tokens[token] = true
		}
	}
	return tokens, err
}

// Stats returns the node's topics. A topic or channel that is not empty narrows them to
// those with that name.
func (n *Node) Stats(ctx context.Context, topic, channel string) ([]TopicStats, error) {
	r, err := n.report(ctx, topic, channel)
	return r.Topics, err
}

// A report is nsqd's answer to a request for statistics.
type report struct {
	Health  string
	Started int64 `json:"start_time"`
	Topics  []TopicStats
}

func (n *Node) report(ctx context.Context, topic, channel string) (report, error) {
	stats, err := get[report](ctx, n.api, "/stats", url.Values{
		"format": {"json"}, "topic": {topic}, "channel": {channel},
		"include_clients": {"false"}, "include_mem": {"false"},
	})
	if err == nil && stats.Health != "OK" {
		n.diskFailed(ctx, stats.Health)
	}
	return stats, n.wrapError(err)
}

// wrapError adds the node's address to the error of a request, and marks the
// node as stalled if the request timed out.
func (n *Node) wrapError(err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, context.DeadlineExceeded) {
		n.slowUntil.Store(new(time.Now().Add(httpTimeout)))
	}
	return fmt.Errorf("nsqd %s: %w", n, err)
}

// Delete removes a channel or, if channel is empty, a topic, with its messages,
// from every connected node and from every nsqlookupd, which would otherwise
// bring it back on new nodes.
func (c *Cluster) Delete(ctx context.Context, topic, channel string) error {
	var errs []error
	for _, n := range c.Nodes() {
		if n.Connected() {
			errs = append(errs, n.wrapError(n.api.change(ctx, "delete", topic, channel)))
		}
	}
	return errors.Join(append(errs, c.Unregister(ctx, topic, channel))...)
}

// Unregister removes a channel or, if channel is empty, a topic from every nsqlookupd, so
// that new nodes do not copy it.
func (c *Cluster) Unregister(ctx context.Context, topic, channel string) error {
	var errs []error
	for _, l := range *c.lookupds.Load() {
		if err := l.change(ctx, "delete", topic, channel); err != nil {
			errs = append(errs, fmt.Errorf("nsqlookupd %s: %w", l, err))
		}
	}
	return errors.Join(errs...)
}

// MayPublish reports whether nsqd lets this instance publish to a topic. If there is an
// auth server, it finds out by publishing the probe, which readers must ignore.
func (c *Cluster) MayPublish(ctx context.Context, topic string, probe []byte) bool {
	if !c.authenticated.Load() {
		return true
	}
	for _, n := range c.Nodes() {
		if n.Attachment() != 0 && !n.Stalled(time.Now()) {
			_, err := n.Publish(wait.On(ctx), topic, Message{Body: probe})
			return err == nil
		}
	}
	return false
}

// IsSoleReader reports whether a topic has only the given channel, and is not paused,
// on every node that answers. It is false if none does.
func (c *Cluster) IsSoleReader(ctx context.Context, topic, channel string) (sole bool) {
	now := time.Now()
	for _, n := range c.Nodes() {
		if !n.Connected() || n.Stalled(now) {
			continue
		}
		topics, err := n.Stats(ctx, topic, "")
		for _, t := range topics {
			if t.Paused || slices.ContainsFunc(t.Channels, func(c ChannelStats) bool { return c.Name != channel || c.Paused }) {
				return false
			}
		}
		sole = sole || err == nil
	}
	return sole
}
