package roster

import (
	"cmp"
	"encoding/binary"
	"errors"
	"hash/fnv"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
)

// ErrGone means that the instance to which a message was addressed has left or is lost.
var ErrGone = errors.New("the instance is gone")

var errPending = errors.New("waiting for the receivers to connect to nsqd")

// An Audience says who must receive what is published.
type Audience struct {
	Instance    uint64 // if not 0, only the instance with this token
	ContentType string // if Instance is 0, the consumers of this content type
	Service     string // if not empty, only the consumers in this service

	Via *broker.Node // if not nil, the node to prefer among equally good ones
	// SameNode makes every instance prefer the same node. Otherwise instances
	// spread over the cluster.
	SameNode bool
}

// Pick chooses the node on which to publish to a topic: one on which the whole
// audience is subscribed and, if the topic is durable, whose disk works. If there is
// none yet, Pick fails and the caller should soon try again. The generation changes
// when a new service starts to share the content type.
func (r *Roster) Pick(topic string, a Audience) (n *broker.Node, generation int, err error) {
	var buffer [4]candidate[*broker.Node] // keeps the list off the heap in a small cluster
	now, synced, candidates := time.Now(), r.synced.Load(), buffer[:0]
	for _, at := range *synced {
		if !at.alive(now) || at.node.Unhealthy() != nil && names.IsDurable(topic) {
			continue
		}
		c := candidate[*broker.Node]{node: at.node, attached: at.opened}
		if len(*synced) > 1 {
			c.lag, c.rank = at.node.Lag(now), r.rank(at.node, topic, a)
		}
		candidates = append(candidates, c)
	}
	if len(candidates) == 0 { // the roster holds no lease, or no disk works
		return nil, 0, cmp.Or(r.Err(), r.config.Cluster.DiskErr(), errPending)
	}

	var consumers []Consumer
	r.mu.Lock()
	switch {
	case r.synced.Load() != synced:
		// If a candidate was detached meanwhile, the table no longer says who is on it.
		r.mu.Unlock()
		return r.Pick(topic, a)
	case a.Instance == 0:
		consumers = r.viewLocked().Consumers(a.ContentType)
	case r.goneLocked(a.Instance, a.Via):
		r.mu.Unlock()
		return nil, 0, ErrGone
	case r.table.members[a.Instance] == nil:
		r.mu.Unlock()
		return nil, 0, errPending
	}
	n, ok := r.table.choose(candidates, &a, consumers, r.config.Token, now)
	generation = len(r.table.services[a.ContentType])
	r.mu.Unlock()

	if !ok {
		r.PollSoon()
		return nil, 0, errPending
	}
	return n, generation, nil
}

// Post sends messages to an instance's inbox without waiting, and they may be lost.
// Consecutive turns use different nodes, so a node that loses them cannot do so
// for long.
func (r *Roster) Post(token uint64, turn int, bodies ...[]byte) {
	var nodes []*broker.Node
	r.mu.Lock()
	if m := r.table.members[token]; m != nil {
		for _, n := range r.config.Cluster.Nodes() {
			if _, on := m.on[n]; n.Connected() && (on || token == r.config.Token && r.attachments[n] != nil) {
				nodes = append(nodes, n)
			}
		}
	}
	r.mu.Unlock()
	now := time.Now()
	if quick := slices.DeleteFunc(slices.Clone(nodes), func(n *broker.Node) bool { return n.Stalled(now) }); len(quick) > 0 {
		nodes = quick
	}
	if len(nodes) == 0 {
		return
	}
	for _, body := range bodies {
		nodes[turn%len(nodes)].Post(names.Inbox(token), body)
	}
}

// Gone reports whether an instance has left or is lost. via is the node that
// delivered the instance's message, or nil.
func (r *Roster) Gone(token uint64, via *broker.Node) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.goneLocked(token, via)
}

func (r *Roster) goneLocked(token uint64, via *broker.Node) bool {
	if r.table.saidGoodbye(token) {
		return true
	}
	// A request can arrive before the handshake on its node has finished. Until
	// then, a sender that is not in the table may well be alive.
	synced := *r.synced.Load()
	syncing := len(synced) < len(r.attachments) ||
		via != nil && via.Connected() && !slices.ContainsFunc(synced, func(at *attachment) bool { return at.node == via })
	return r.table.members[token] == nil && !syncing
}

// rank orders equally good nodes, lowest first. It is stable, so that one
// publisher's messages to one topic stay on one node, and mostly in order.
func (r *Roster) rank(n *broker.Node, topic string, a Audience) uint64 {
	if n == a.Via {
		return 0
	}
	hash := fnv.New64a()
	// Instances may spell the node's address differently, so the hash is of its identity.
	_, _ = hash.Write(append(binary.BigEndian.AppendUint64(make([]byte, 0, 72), n.Run().Node), topic...)) // never fails
	rank := hash.Sum64()
	if !a.SameNode {
		rank ^= r.config.Token
	}
	return rank | 1
}

// PickSecond chooses the node for the standby copies of what goes to a topic on the
// first node. It leaves out those that have been tried, and those that have left a
// request unanswered for maxLag. It returns nil if none is left.
func (r *Roster) PickSecond(topic string, first *broker.Node, maxLag time.Duration, tried []*broker.Node) (second *broker.Node) {
	var best score
	now, run := time.Now(), first.Run()
	for _, n := range r.config.Cluster.Nodes() {
		if other := n.Run().Node; other == 0 || other == run.Node || n.Unhealthy() != nil || slices.Contains(tried, n) {
			continue
		}
		if s := (score{lag: n.Lag(now), rank: r.rank(n, topic, Audience{})}); s.lag < maxLag && (second == nil || s.better(best)) {
			second, best = n, s
		}
	}
	return second
}
