package pause

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

// A Store reads and writes the pause flags and markers of one service, on all nodes.
type Store struct {
	cluster        *broker.Cluster
	space          names.Space
	service        string
	topic, channel string // the topic that has the markers, and the channel that has the flags
}

// NewStore returns the Store of a service.
func NewStore(cluster *broker.Cluster, space names.Space, service string) *Store {
	return &Store{cluster, space, service, space.Pauses(service), names.Shared(service, "")}
}

// A target is what has an epoch: a content type, or the whole service.
type target struct {
	key    string
	topics []string // on which the service's channel has a flag
}

var wholeService = target{key: names.WholeService}

func (st *Store) target(contentType string, shared bool) target {
	t := target{key: names.PauseKey(contentType)}
	if shared && !names.IsDeadLetters(contentType) { // other services read that channel too
		// An ephemeral topic would lose its flag, which would look like a resume.
		t.topics = slices.DeleteFunc([]string{st.space.Topic(contentType), st.space.Private(st.service, contentType)},
			func(topic string) bool { return !names.IsDurable(topic) })
	}
	return t
}

// A reading is what one node has said.
type reading struct {
	node    *broker.Node
	markers map[string][]marker // by key
	flags   map[string]flag     // by topic
}

func (r reading) state(t target) state {
	s := state{markers: r.markers[t.key]}
	for _, topic := range t.topics {
		s.flags = append(s.flags, r.flags[topic])
	}
	return s
}

// readings are those of the nodes that have answered.
type readings []reading

// latest returns a target's epoch, which is at least that of the whole service.
func (rs readings) latest(t target, known wire.Epoch) wire.Epoch {
	for _, t := range []target{wholeService, t} {
		states := make([]state, len(rs))
		for i, r := range rs {
			states[i] = r.state(t)
		}
		known = latest(known, states)
	}
	return known
}

// read asks the nodes about some targets. Without markers it takes one request for each node.
func (st *Store) read(ctx context.Context, nodes []*broker.Node, targets []target, markers bool) (readings, error) {
	var topics []string
	for _, t := range targets {
		topics = append(topics, t.topics...)
	}
	if len(topics) > 2 || len(topics) > 0 && !markers {
		topics = []string{""}
	}
	rs, errs := make(readings, len(nodes)), make([]error, len(nodes))
	var asking sync.WaitGroup
	for i, n := range nodes {
		asking.Go(func() { rs[i], errs[i] = st.readNode(ctx, n, topics, markers) })
	}
	asking.Wait()
	return slices.DeleteFunc(rs, func(r reading) bool { return r.node == nil }), errors.Join(errs...)
}

func (st *Store) readNode(ctx context.Context, n *broker.Node, topics []string, markers bool) (reading, error) {
	r, run := reading{n, map[string][]marker{}, map[string]flag{}}, n.Run()
	if markers {
		channels, err := n.Channels(ctx, st.topic)
		if err != nil {
			return reading{}, err
		}
		for _, c := range channels {
			if key, epoch, ok := names.ParsePauseMarker(c.Name); ok {
				r.markers[key] = append(r.markers[key], marker{wire.Epoch(epoch), c.Paused})
			}
		}
	}
	for _, topic := range topics {
		stats, err := n.Stats(ctx, topic, st.channel)
		if err != nil {
			return reading{}, err
		}
		for _, t := range stats {
			for _, c := range t.Channels {
				if r.flags[t.Name] = running; c.Paused {
					r.flags[t.Name] = paused
				}
			}
		}
	}
	if n.Run() != run { // the flags may be those of an empty disk
		return reading{}, errors.New("nsqd " + n.String() + " has restarted")
	}
	return r, nil
}

// A change is a target with the epoch that it is to have.
type change struct {
	target
	epoch wire.Epoch
}

// write brings the nodes up to date. It reports whether any was out of date, and returns an
// error or nil for each.
func (st *Store) write(ctx context.Context, rs readings, changes []change) (needed bool, errs []error) {
	errs, removed := make([]error, len(rs)), map[string]bool{}
	var writing sync.WaitGroup
	for i, r := range rs {
		var requests []func() error
		for _, c := range changes {
			for _, s := range r.state(c.target).steps(c.epoch) {
				if s.op == remove {
					removed[names.PauseMarker(c.key, uint64(s.epoch))] = true
				}
				requests = append(requests, func() error { return st.perform(ctx, r.node, c.target, s) })
			}
		}
		needed = needed || len(requests) > 0
		writing.Go(func() {
			for _, request := range requests {
				if errs[i] = request(); errs[i] != nil {
					return
				}
			}
		})
	}
	writing.Wait()
	ctx, cancel := context.WithTimeout(ctx, broker.Stall)
	defer cancel()
	for name := range removed {
		_ = st.cluster.Unregister(ctx, st.topic, name) // if a new node copies it, it is removed again
	}
	return needed, errs
}

// perform sends the request for one step.
func (st *Store) perform(ctx context.Context, n *broker.Node, t target, s step) error {
	switch name := names.PauseMarker(t.key, uint64(s.epoch)); {
	case s.op == open:
		return n.Unpause(ctx, st.topic, name, true)
	case s.op == remove:
		return n.DeleteChannel(ctx, st.topic, name)
	case s.op == seal:
		return n.Pause(ctx, st.topic, name)
	case s.epoch.Paused():
		return n.Pause(ctx, t.topics[s.flag], st.channel)
	}
	return n.Unpause(ctx, t.topics[s.flag], st.channel, false)
}

// A Command pauses or resumes some of a service's handlers.
type Command struct {
	Pause bool
	// Whole makes it apply to the content types that Subs leaves out too, now and later.
	Whole bool
	// Subs has the content types, whether they are unicast, and the epochs that replicas know.
	Subs []wire.Sub
}

// Apply records a command on every connected node, and fails if none has taken it. Running
// replicas find it at their next poll.
func (st *Store) Apply(ctx context.Context, c Command) error {
	var targets []target
	var known wire.Epoch
	for _, sub := range c.Subs {
		targets, known = append(targets, st.target(sub.ContentType, sub.Shared)), max(known, sub.Pause)
	}
	if c.Whole {
		targets = append(targets, wholeService)
	}
	rs, err := st.read(ctx, st.cluster.Nodes(), targets, true)
	for _, r := range rs {
		for key := range r.markers {
			known = rs.latest(target{key: key}, known)
		}
	}
	epoch, changes := commandEpoch(known, c.Pause, time.Now()), make([]change, len(targets))
	for i, t := range targets {
		changes[i] = change{t, epoch}
	}
	if _, errs := st.write(ctx, rs, changes); !slices.Contains(errs, nil) {
		return errors.Join(append(errs, err)...)
	}
	return nil
}

// Has reports whether some node has a marker of a content type or, if that is empty, any marker.
func (st *Store) Has(ctx context.Context, contentType string) bool {
	rs, _ := st.read(ctx, st.cluster.Nodes(), nil, true)
	return slices.ContainsFunc(rs, func(r reading) bool {
		return contentType == "" && len(r.markers) > 0 || len(r.markers[names.PauseKey(contentType)]) > 0
	})
}

// Forget removes the markers of a content type or, if that is empty, all markers.
func (st *Store) Forget(ctx context.Context, contentType string) error {
	if contentType == "" {
		return st.cluster.Delete(ctx, st.topic, "")
	}
	rs, err := st.read(ctx, st.cluster.Nodes(), nil, true)
	key := names.PauseKey(contentType)
	for _, r := range rs {
		for _, m := range r.markers[key] {
			err = errors.Join(err, st.cluster.Delete(ctx, st.topic, names.PauseMarker(key, uint64(m.epoch))))
		}
	}
	return err
}
