// Package backlog tells how many events wait in NSQ, and since when, without reading any.
//
// nsqd counts NSQ messages, each of which may be a bundle, and does not know their age.
// Nor can a message be looked at: nsqd would count a delivery, and a paused channel
// delivers nothing. So each publisher's [Reporter] sends reports to the report topic of each
// nsqd, which say how many messages and events it has published there, and when. [Measure]
// assumes that a queue of n messages holds the latest n of those.
//
// Whoever reads the reports replaces them by one summary, so the topic stays small.
package backlog

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
)

// Topic is the report topic. Each nsqd has its own, which all namespaces share.
var Topic = names.Space("colony-internal").Topic("reports")

// A Precision says how far a count can be trusted. A sum has the greatest of its parts'.
type Precision int

// The precisions.
const (
	Exact    Precision = iota
	Estimate           // good if bundles are of even size, or are delivered in order
	AtLeast            // no publisher has reported some messages, which count as one event each
)

// MarshalText implements encoding.TextMarshaler.
func (p Precision) MarshalText() ([]byte, error) {
	return []byte([]string{"exact", "estimate", "at_least"}[p]), nil
}

// A Count is a number of events.
type Count struct {
	Events    int       `json:"events"`
	Precision Precision `json:"precision"`
}

// Plus returns the sum of two counts.
func (c Count) Plus(other Count) Count {
	return Count{c.Events + other.Events, max(c.Precision, other.Precision)}
}

// A Backlog is the unfinished events of one or more queues.
type Backlog struct {
	Waiting  Count `json:"waiting"`
	InFlight Count `json:"in_flight"`
	Deferred Count `json:"deferred"`
	// Since is about when the oldest waiting event was published, or became due. It is
	// zero if none waits or nothing is known. If Waiting is only AtLeast, it may be too late.
	Since time.Time `json:"waiting_since,omitzero"`
}

// Total returns the number of all the events.
func (b Backlog) Total() Count { return b.Waiting.Plus(b.InFlight).Plus(b.Deferred) }

// Add adds another queue's backlog.
func (b *Backlog) Add(other Backlog) {
	b.Waiting, b.InFlight, b.Deferred = b.Waiting.Plus(other.Waiting), b.InFlight.Plus(other.InFlight), b.Deferred.Plus(other.Deferred)
	if b.Since.IsZero() || !other.Since.IsZero() && other.Since.Before(b.Since) {
		b.Since = other.Since
	}
}

// A Queue is a channel. Without one, it is what a topic keeps for its first channel.
type Queue struct{ Topic, Channel string }

// Measure returns the backlog of each queue, summed over the connected nodes. The error
// names the nodes that are left out because they did not answer.
//
// It costs each node a request for all its statistics and, if a queue is not empty there,
// a short connection to read the reports. Callers take turns at that, so call it every few
// seconds at most.
func Measure(ctx context.Context, cluster *broker.Cluster, queues ...Queue) ([]Backlog, error) {
	var (
		asking   sync.WaitGroup
		asked    []uint64 // One nsqd may be known under two addresses.
		mu       sync.Mutex
		backlogs = make([]Backlog, len(queues))
		errs     []error
	)
	for _, n := range cluster.Nodes() {
		id := n.Run().Node
		if id == 0 || slices.Contains(asked, id) {
			continue
		}
		asked = append(asked, id)
		asking.Go(func() {
			parts, err := measureNode(ctx, cluster, n, queues)
			mu.Lock()
			defer mu.Unlock()
			for i, part := range parts {
				backlogs[i].Add(part)
			}
			errs = append(errs, err)
		})
	}
	asking.Wait()
	return backlogs, errors.Join(errs...)
}

func measureNode(ctx context.Context, cluster *broker.Cluster, n *broker.Node, queues []Queue) ([]Backlog, error) {
	topics, err := topicsOf(ctx, n)
	if err != nil {
		return nil, err
	}
	var wanted []string
	for _, q := range queues {
		if depthOf(topics[q.Topic], q.Channel).total() > 0 {
			wanted = append(wanted, q.Topic)
		}
	}
	var summary report
	if len(wanted) > 0 {
		// If the reports cannot be read, the counts say that they are lower bounds.
		if read, later, err := summarize(ctx, cluster, n, wanted); err == nil {
			summary, topics = read, later
		}
	}
	backlogs, now := make([]Backlog, len(queues)), time.Now()
	for i, q := range queues {
		backlogs[i] = summary.Topics[q.Topic].Spans.backlog(depthOf(topics[q.Topic], q.Channel), now)
	}
	return backlogs, nil
}

func topicsOf(ctx context.Context, n *broker.Node) (map[string]broker.TopicStats, error) {
	list, err := n.Topics(ctx)
	topics := make(map[string]broker.TopicStats, len(list))
	for _, t := range list {
		topics[t.Name] = t
	}
	return topics, err
}

// A depth is a queue's unfinished NSQ messages on one node.
type depth struct{ waiting, inFlight, deferred int }

func (d depth) total() int { return d.waiting + d.inFlight + d.deferred }

func depthOf(t broker.TopicStats, channel string) depth {
	for _, c := range t.Channels {
		if c.Name == channel {
			return depth{t.Depth + c.Depth, c.InFlight, c.Deferred}
		}
	}
	if channel == "" && len(t.Channels) == 0 {
		return depth{waiting: t.Depth}
	}
	return depth{}
}
