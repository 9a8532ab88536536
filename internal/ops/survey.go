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
	"github.com/colonymq/colony/internal/wire"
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

// resolveNames finds the service and content type of each queue, and removes the
// queues of other namespaces and the ephemeral channels of unknown clients. When
// the names do not reveal the content type of a dead-letter queue, it calls peek.
func (s *Survey) resolveNames(space names.Space, hint Filter, peek func(*Queue) string) {
	s.hasChannel = map[string]bool{}
	r := &nameResolver{space: space}
	r.addCandidates(hint.Service, hint.ContentType)
	for _, m := range s.Members {
		r.addCandidates(m.Name, m.Announces...)
		for _, sub := range m.Subs {
			r.addCandidates(m.Name, sub.ContentType)
		}
	}
	// A name that one queue reveals can resolve another queue, and so can the header
	// of a dead letter. So the resolver collects names first, and decides afterwards.
	for _, q := range s.Queues {
		r.resolve(q, s.Members)
		s.hasChannel[q.Topic] = s.hasChannel[q.Topic] || q.Channel != ""
	}
	for _, q := range s.Queues {
		if q.Dead && !r.resolve(q, s.Members) && r.mayBeInNamespace(q) {
			r.addCandidates("", peek(q))
		}
	}
	s.Queues = slices.DeleteFunc(s.Queues, func(q *Queue) bool {
		known := r.resolve(q, s.Members)
		unknownEphemeral := q.Channel != "" && !names.IsDurable(q.Channel) && q.Service == "" // such as a tail
		return unknownEphemeral || !known && !r.mayBeInNamespace(q)
	})
	for _, q := range s.Queues {
		q.Leftover = !q.Dead && q.Channel == names.Shared(q.Service, "") && s.onlyMulticast(q.Service, q.ContentType)
	}
}

// onlyMulticast reports whether a service has live replicas that consume a content
// type, and all of them do so by multicast.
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
			// An ephemeral topic with nothing in it is no queue. One such marks a failed disk.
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

// peekContentType returns the content type in the header of one dead letter of a
// queue. If it cannot read one, it returns "", and the queue keeps its NSQ name.
func (c *Client) peekContentType(ctx context.Context, q *Queue) (contentType string) {
	for _, from := range []*Queue{q, q.copies} {
		for _, n := range c.cluster.Nodes() {
			if from == nil || contentType != "" {
				break
			}
			_, _ = c.scanNode(ctx, from, n, func(letters []deadLetter) error {
				b, err := wire.Decode(letters[0].Body)
				if err != nil {
					b, _, _ = wire.DecodeCopy(letters[0].Body)
				}
				contentType = b.ContentType
				return errors.New("one is enough")
			})
		}
	}
	return contentType
}

// A nameResolver maps NSQ topics and channels back to services and content types.
// A derived name holds a hash, so the resolver collects candidates and tries them.
type nameResolver struct {
	space           names.Space
	types, services []string
}

// addCandidates remembers a service and content types, ignoring empty names.
func (r *nameResolver) addCandidates(service string, contentTypes ...string) {
	r.services = addSorted(r.services, service)
	for _, contentType := range contentTypes {
		r.types = addSorted(r.types, contentType)
		if service, original, ok := names.ParseDeadLetters(contentType); ok {
			r.addCandidates(service, original)
		}
	}
}

// resolve sets the queue's service and content type where it can find them, and
// reports whether the content type is known.
func (r *nameResolver) resolve(q *Queue, members []*roster.Member) bool {
	if token, ok := names.Owner(q.Channel); ok {
		if i := slices.IndexFunc(members, func(m *roster.Member) bool { return m.Token == token }); i >= 0 {
			q.Service = members[i].Name
		}
	} else if q.Service == "" && q.Channel != "" && !q.Dead {
		q.Service, _ = names.ServiceOf(q.Channel, r.services)
	}
	if q.ContentType == "" {
		meaning, ok := r.space.Explain(q.Topic, r.types, r.services)
		if ok {
			q.ContentType, q.Private = meaning.ContentType, meaning.Service != "" && !meaning.Dead
		}
		if meaning.Twin {
			q.holdOnlyCopies()
		}
		if ok && (q.Dead || q.Private && (q.Channel == "" || q.Channel == names.Shared(meaning.Service, ""))) {
			q.Service = meaning.Service
		}
	}
	r.addCandidates(q.Service, q.ContentType)
	return q.ContentType != ""
}

// mayBeInNamespace reports whether an unresolved topic may belong to this namespace.
func (r *nameResolver) mayBeInNamespace(q *Queue) bool {
	return r.space.MayOwn(q.Topic, r.types, r.services)
}

// addSorted adds a name to a sorted set, unless the name is empty.
func addSorted(set []string, name string) []string {
	if i, found := slices.BinarySearch(set, name); !found && name != "" {
		return slices.Insert(set, i, name)
	}
	return set
}
