package ops

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wire"
)

// A Count is in NSQ messages, each of which may be a bundle.
type Count struct {
	Waiting  int `json:"waiting"`
	InFlight int `json:"in_flight"`
	Deferred int `json:"deferred"`
}

// Total returns all that is not finished.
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
	Private, Dead        bool // which of the service's topics it is on, if any
	// Leftover marks a unicast channel of a service that now gets the content
	// type by multicast alone.
	Leftover bool
	Count
	Clients int

	nodes map[*broker.Node]int // the total on each
}

// A Survey is the colony at one moment.
type Survey struct {
	Members []*roster.Member
	Queues  []*Queue // sorted by topic and channel
	// Err names the servers that did not answer, and so are not counted.
	Err error

	claimed map[string]bool // the topics with a channel, even one that Queues leaves out
}

// A Filter selects the queues of one service, or of one service and content
// type. The name of an NSQ topic stands for a content type that is unknown.
type Filter struct{ Service, ContentType string }

func (f Filter) matches(q *Queue) bool {
	switch {
	case q.ContentType == "" && q.Topic == f.ContentType:
		return q.Service == f.Service || q.Service == ""
	case f.Service == "":
		return true
	}
	// A topic that is not understood may belong to another namespace.
	return q.Service == f.Service && q.ContentType != "" && cmp.Or(f.ContentType, q.ContentType) == q.ContentType
}

// Survey asks every server what it holds. The filter's names help to recognise
// topics; it selects nothing.
func (c *Client) Survey(ctx context.Context, hint Filter) *Survey {
	s := &Survey{claimed: map[string]bool{}}
	for _, m := range c.roster.View().Members {
		if m.Name != Name || len(m.Subs) > 0 {
			s.Members = append(s.Members, m)
		}
	}
	s.Queues, s.Err = c.count(ctx)

	g := &glossary{space: c.space}
	g.learn(hint.Service, hint.ContentType)
	for _, m := range s.Members {
		g.learn(m.Name, m.Announces...)
		for _, sub := range m.Subs {
			g.learn(m.Name, sub.ContentType)
		}
	}
	// One name can be the key to another, and so can the header of a letter.
	for _, q := range s.Queues {
		g.explain(q, s.Members)
		s.claimed[q.Topic] = s.claimed[q.Topic] || q.Channel != ""
	}
	for _, q := range s.Queues {
		if q.Dead && !g.explain(q, s.Members) && g.mayOwn(q) {
			g.learn("", c.peek(ctx, q))
		}
	}
	s.Queues = slices.DeleteFunc(s.Queues, func(q *Queue) bool {
		known := g.explain(q, s.Members)
		stranger := q.Channel != "" && !names.IsDurable(q.Channel) && q.Service == "" // such as a tail
		return stranger || !known && !g.mayOwn(q)
	})
	for _, q := range s.Queues {
		q.Leftover = !q.Dead && q.Channel == names.Shared(q.Service, "") && s.onlyMulticast(q.Service, q.ContentType)
	}
	return s
}

// onlyMulticast reports whether replicas consume a content type, none by unicast.
func (s *Survey) onlyMulticast(service, contentType string) (only bool) {
	for _, m := range s.Members {
		if sub, ok := m.Sub(contentType); ok && m.Name == service {
			if sub.Shared {
				return false
			}
			only = true
		}
	}
	return only
}

// count returns the queues of every durable topic, not yet explained.
func (c *Client) count(ctx context.Context) ([]*Queue, error) {
	queues := map[[2]string]*Queue{}
	queue := func(topic, channel string) *Queue {
		key := [2]string{topic, channel}
		if queues[key] == nil {
			dead := channel == names.DeadChannel && names.MayBeDead(topic)
			queues[key] = &Queue{Topic: topic, Channel: channel, Dead: dead, nodes: map[*broker.Node]int{}}
		}
		return queues[key]
	}
	ours := func(topic string) bool { return !names.IsTransient(topic) }

	registered, err := c.cluster.Registered(ctx, ours)
	for topic, channels := range registered {
		for _, channel := range channels {
			if names.IsDurable(channel) {
				queue(topic, channel)
			}
		}
	}
	errs := []error{err}
	for _, n := range c.cluster.Nodes() {
		if n.Attachment() == 0 {
			errs = append(errs, cmp.Or(n.Err(), fmt.Errorf("nsqd %s: still connecting", n)))
			continue
		}
		topics, err := n.Topics(ctx)
		errs = append(errs, err)
		for _, topic := range topics {
			if !ours(topic.Name) {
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
				q.nodes[n] = count.Total()
			}
		}
	}
	return slices.SortedFunc(maps.Values(queues), func(a, b *Queue) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Channel, b.Channel))
	}), errors.Join(errs...)
}

// peek returns the content type of some letter in a queue, or "".
func (c *Client) peek(ctx context.Context, q *Queue) (contentType string) {
	_, _ = c.borrow(ctx, q, func(letters []letter) error { // without one, the queue keeps its NSQ name
		b, _ := wire.Decode(letters[0].Body)
		contentType = b.ContentType
		return errors.New("one is enough")
	})
	return contentType
}

// A glossary holds the names that NSQ's names may have been derived from.
type glossary struct {
	space           names.Space
	types, services []string
}

func (g *glossary) learn(service string, contentTypes ...string) {
	g.services = include(g.services, service)
	for _, contentType := range contentTypes {
		g.types = include(g.types, contentType)
		if service, original, ok := names.ParseDeadLetters(contentType); ok {
			g.learn(service, original)
		}
	}
}

// explain fills in what it can of a queue's meaning, and reports whether it
// knows the topic.
func (g *glossary) explain(q *Queue, members []*roster.Member) bool {
	if token, ok := names.Owner(q.Channel); ok {
		if i := slices.IndexFunc(members, func(m *roster.Member) bool { return m.Token == token }); i >= 0 {
			q.Service = members[i].Name
		}
	} else if q.Service == "" && q.Channel != "" && !q.Dead {
		q.Service, _ = names.ServiceOf(q.Channel, g.services)
	}
	if q.ContentType == "" {
		meaning, ok := g.space.Explain(q.Topic, g.types, g.services)
		if ok {
			q.ContentType, q.Private = meaning.ContentType, meaning.Service != "" && !meaning.Dead
		}
		if ok && (q.Dead || q.Private && (q.Channel == "" || q.Channel == names.Shared(meaning.Service, ""))) {
			q.Service = meaning.Service
		}
	}
	g.learn(q.Service, q.ContentType)
	return q.ContentType != ""
}

func (g *glossary) mayOwn(q *Queue) bool { return g.space.MayOwn(q.Topic, g.types, g.services) }

// include adds a name to a sorted set, unless it is empty.
func include(set []string, name string) []string {
	if i, found := slices.BinarySearch(set, name); !found && name != "" {
		return slices.Insert(set, i, name)
	}
	return set
}
