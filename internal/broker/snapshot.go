package broker

import (
	"slices"
	"time"
)

// RegistrationDelay is how long a restarted nsqlookupd may omit nodes that are
// running, because they have yet to register with it again.
const RegistrationDelay = 45 * time.Second

// A Snapshot is what a Cluster knew about its nodes at one moment.
type Snapshot struct {
	// Nodes are sorted by address.
	Nodes []NodeStatus
	// ListedAt is when nsqlookupd last answered with at least one node. It is
	// zero if that has never happened, as when no nsqlookupd is configured.
	ListedAt time.Time
	// Named means that Config.NSQD names some nodes. Another instance may name
	// others, or spell their addresses differently.
	Named bool
}

// A NodeStatus describes one node in a Snapshot.
type NodeStatus struct {
	Node *Node
	// ID is the node's [Run.Node]. It is zero while the node is not connected.
	ID uint64
	// Stopped means that, going by nsqlookupd's list, the node is not running.
	// It is never true of a node that is connected or that Config.NSQD names.
	Stopped bool
	// Started is when the nsqd process started, on this process's clock and to
	// within a second. It is zero while the node is not connected.
	Started time.Time
	// JustListed means that the node appeared after nsqlookupd's first list, and
	// that the first attempt to connect to it has not finished.
	JustListed bool
}

// Snapshot returns the present state of the nodes.
func (c *Cluster) Snapshot() Snapshot { return c.snapshot(time.Now()) }

func (c *Cluster) snapshot(now time.Time) Snapshot {
	c.mu.Lock()
	defer c.mu.Unlock()
	nodes := c.Nodes()
	snapshot := Snapshot{Nodes: make([]NodeStatus, len(nodes)), ListedAt: c.listedAt, Named: len(c.static) > 0}
	for i, n := range nodes {
		status := NodeStatus{Node: n, Stopped: n.stopped(now), JustListed: n.newlyListed && n.Err() == nil}
		if p := n.publisher.Load(); p != nil {
			status.ID, status.Started = p.limits.run.Node, p.limits.started
		}
		snapshot.Nodes[i] = status
	}
	return snapshot
}

// OnlyNamed reports whether no node has come from an nsqlookupd.
func (s Snapshot) OnlyNamed() bool { return s.Named && s.ListedAt.IsZero() }

// Census returns the number of nodes that may be running, and the IDs of those
// that are connected.
func (s Snapshot) Census() (size int, ids []uint64) {
	for _, n := range s.Nodes {
		if n.Stopped || slices.Contains(ids, n.ID) {
			continue
		}
		if size++; n.ID != 0 {
			ids = append(ids, n.ID)
		}
	}
	return size, ids
}

// stopped reports whether a node is known not to be running: either nsqlookupd
// saw it disconnect, or it has had time to register again and has not. The
// caller holds cluster.mu.
func (n *Node) stopped(now time.Time) bool {
	return n.tcpPort != 0 && !n.listed && !n.Connected() && (n.unregistered || now.Sub(n.lastSeen) > RegistrationDelay)
}
