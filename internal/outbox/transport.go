package outbox

import (
	"github.com/colonymq/colony/internal/backlog"
	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A Transport takes messages to NSQ.
type Transport interface {
	// MaxMessage returns the size of the largest message that NSQ accepts.
	MaxMessage() int
	// Publish makes one attempt, and returns how many messages, from the first
	// on, were surely accepted.
	Publish(l wait.Limit, r *Route, messages []broker.Message) (accepted int, err error)
}

// A Route is a destination in NSQ's terms.
type Route struct {
	Topic    string
	Channels []string       // the durable channels that the topic must have
	Twin     *Twin          // nil if the messages need no standby copy
	Meter    *backlog.Meter // nil if the topic keeps no backlog
	roster.Audience
}

// durable returns the route for messages that must outlive an nsqd.
func (r Route) durable() Route {
	if r.Instance == 0 && names.IsDurable(r.Topic) {
		r.Twin = &Twin{topic: names.Twin(r.Topic), surveys: map[*broker.Node]survey{}}
	}
	return r
}

// Unconfirmed is the error of a publish that nsqd may have accepted all the same.
type Unconfirmed struct{ error }

func (u Unconfirmed) Unwrap() error { return u.error }

func routeTo(space names.Space, d Dest) Route {
	r := Route{Audience: roster.Audience{
		Instance: d.Instance, ContentType: d.ContentType, Service: d.Service, Via: d.Via, SameNode: d.SameNode,
	}}
	if names.IsDeadLetters(d.ContentType) {
		r.Channels = []string{names.DeadChannel}
	}
	switch {
	case d.Instance != 0:
		r.Topic = names.Inbox(d.Instance)
	case d.Service != "":
		r.Topic = space.Private(d.Service, d.ContentType)
	default:
		r.Topic = space.Topic(d.ContentType)
	}
	if d.Instance == 0 && names.IsDurable(r.Topic) {
		r.Meter = &backlog.Meter{Topic: r.Topic}
	}
	return r
}

// NSQ is the Transport that publishes on the node that the roster picks.
type NSQ struct {
	*broker.Cluster
	Roster   *roster.Roster
	Copies   *Copies // nil if it writes none
	Reporter *backlog.Reporter
}

// Publish implements [Transport].
func (t NSQ) Publish(l wait.Limit, r *Route, messages []broker.Message) (accepted int, err error) {
	node, generation, err := t.Roster.Pick(r.Topic, r.Audience)
	if err == nil && r.Instance == 0 {
		err = node.Prepare(l, r.Topic, generation, r.Channels...)
	}
	if err != nil {
		return 0, err
	}
	if r.Twin != nil && t.Copies != nil {
		return (&pair{NSQ: t, limit: l, route: r, generation: generation, first: node}).publish(messages)
	}
	return t.publishOn(l, node, r, messages)
}

func (t NSQ) publishOn(l wait.Limit, node *broker.Node, r *Route, messages []broker.Message) (accepted int, err error) {
	if t.Roster.View().Outdated(&r.Audience) {
		for i := range messages {
			messages[i].Body = wire.Downgrade(messages[i].Body)
		}
	}
	accepted, err = node.Publish(l, r.Topic, messages...)
	if r.Meter != nil {
		t.Reporter.Add(r.Meter, node, messages[:accepted])
	}
	if err != nil {
		return accepted, Unconfirmed{err}
	}
	return accepted, nil
}
