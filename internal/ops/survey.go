package ops

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/colonymq/colony/internal/backlog"
	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
)

// A Count is in NSQ messages, each of which may be a bundle.
type Count struct {
	Waiting  int `json:"waiting"`
	InFlight int `json:"in_flight"`
	Deferred int `json:"deferred"`
}

// Total returns the number of messages that no consumer has finished.
func (c Count) Total() int { return c.Waiting + c.InFlight + c.Deferred }

func (c *Count) add(other Count) {
	c.Waiting += other.Waiting
	c.InFlight += other.InFlight
	c.Deferred += other.Deferred
}

// A Queue is one channel, or a topic where it has none, summed over the nodes.
type Queue struct {
	Topic, Channel string
	// Service and ContentType are empty if they cannot be told from the names.
	Service, ContentType string
	// Private marks the topic of a service's retries and ToName messages, and Dead
	// that of its dead letters.
	Private, Dead bool
	// Leftover marks a unicast channel of a service that now gets the content
	// type by multicast alone.
	Leftover bool
	Count
	Clients int
	// Paused is set if the channel or its topic is paused on some node.
	Paused bool
	// Events is zero until [Client.CountEvents].
	Events backlog.Backlog

	nodes    map[*broker.Node]int  // Count.Total for each node
	answered map[*broker.Node]bool // the nodes that the survey has counted
	copies   *Queue                // the same channel of the twin, or nil
	onlyTwin bool                  // the channel exists on the twin alone

	topicPaused bool // on some node
}

// A Survey is a snapshot of the live instances and of the queues in NSQ.
type Survey struct {
	Members []*roster.Member
	Queues  []*Queue // sorted by topic and channel
	// Err names the servers that did not answer, and so are not counted.
	Err error

	hasChannel map[string]bool // by topic; a channel counts even if Queues leaves it out
	// nodes counts the known nsqd, and usable those that answer and can write.
	nodes, usable int
	failedDisks   []FailedDisk
	unreachable   []string
}

// A Filter selects the queues of one service, or of one service and content type.
// To select a queue whose content type is unknown, set ContentType to the name of
// its NSQ topic.
type Filter struct{ Service, ContentType string }

func (f Filter) matches(q *Queue) bool {
	switch {
	case q.ContentType == "" && q.Topic == f.ContentType:
		return q.Service == f.Service || q.Service == ""
	case f.Service == "":
		return true
	}
	// An unrecognised topic may belong to another namespace, so the service alone does
	// not select it.
	return q.Service == f.Service && q.ContentType != "" && cmp.Or(f.ContentType, q.ContentType) == q.ContentType
}

// Survey asks every server what it holds. It uses the names in hint to recognise
// topics, and does not filter by them.
func (c *Client) Survey(ctx context.Context, hint Filter) *Survey {
	s := &Survey{}
	for _, m := range c.roster.View().Members {
		if m.Name != Name || len(m.Subs) > 0 {
			s.Members = append(s.Members, m)
		}
	}
	nodes, answered := c.cluster.Nodes(), map[*broker.Node]bool{}
	s.Queues, s.Err = c.listQueues(ctx, nodes, answered)
	s.Queues = foldTwins(s.Queues)
	s.surveyNodes(ctx, nodes, answered)
	s.resolveNames(c.space, hint, func(q *Queue) string { return c.peekContentType(ctx, q) })
	return s
}

// listQueues returns the queues of every durable topic, with their counts but
// without their services and content types. It adds the nodes that answer to answered.
func (c *Client) listQueues(ctx context.Context, nodes []*broker.Node, answered map[*broker.Node]bool) ([]*Queue, error) {
	queues := map[[2]string]*Queue{}
	queue := func(topic, channel string) *Queue {
		key := [2]string{topic, channel}
		if queues[key] == nil {
			queues[key] = &Queue{Topic: topic, Channel: channel, Dead: isDead(topic, channel), nodes: map[*broker.Node]int{}, answered: answered}
		}
		return queues[key]
	}
	isSurveyed := func(topic string) bool {
		return !names.IsTransient(topic) && topic != broker.MarkerTopic && topic != backlog.Topic && !names.IsPauses(topic)
	}

	registered, err := c.cluster.Registered(ctx, isSurveyed)
	for topic, channels := range registered {
		for _, channel := range channels {
			if names.IsDurable(channel) {
				queue(topic, channel)
			}
		}
	}
	errs := []error{err}
	for _, n := range nodes {
		if n.Attachment() == 0 {
			errs = append(errs, cmp.Or(n.Err(), fmt.Errorf("nsqd %s: still connecting", n)))
			continue
		}
		topics, err := n.Topics(ctx)
		errs, answered[n] = append(errs, err), err == nil
		for _, topic := range topics {
			if !isSurveyed(topic.Name) {
				continue
			}
			if len(topic.Channels) == 0 {
				topic.Channels = []broker.ChannelStats{{}}
			}
			for _, channel := range topic.Channels {
				count := Count{topic.Depth + channel.Depth, channel.InFlight, channel.Deferred}
				q := queue(topic.Name, channel.Name)
				q.add(count)
				q.Clients += channel.Clients
				q.Paused = q.Paused || channel.Paused || topic.Paused
				q.topicPaused = q.topicPaused || topic.Paused
				q.nodes[n] = count.Total()
			}
		}
	}
	return slices.Collect(maps.Values(queues)), errors.Join(errs...)
}

func isDead(topic, channel string) bool {
	return channel == names.DeadChannel && names.MayBeDead(topic)
}

func compareQueues(a, b *Queue) int {
	return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Channel, b.Channel))
}
