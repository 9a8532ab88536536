package replica

import (
	"maps"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wire"
)

// A census compares the nodes that this replica counts with those that its peers
// count. Two replicas that have heard each other both arrive at the size of their
// two lists together, so their majorities overlap even if the lists differ. It has
// no I/O, lock or clock of its own. The zero value is ready to use.
type census struct {
	ids     map[*broker.Node]uint64 // the last identity of each node that has ever connected
	seen    map[uint64]bool         // every identity that one of those nodes has had
	reports map[uint64]*report      // by the peer's token
}

// A report is what a peer counts beyond this replica's own nodes.
type report struct {
	size      int             // how many nodes it counts, or 0 once this replica has known as many
	strangers map[uint64]bool // its nodes to which this replica has never connected
	// expires is zero if the lists differ because of Config.NSQD. Time does not mend
	// that, and a silent peer may be running on the nodes that only it knows.
	expires time.Time
}

// hear records the nodes that a peer counts. A sibling is a replica of the same
// service. Any other peer shows only that nsqlookupd's list may be incomplete, as it
// is until the nodes have registered again after its restart.
func (c *census) hear(cluster broker.Snapshot, token uint64, sibling bool, note *wire.Note, now time.Time) {
	lasting := sibling && (cluster.Named || note.Named)
	switch {
	case note.Gone:
		if r := c.reports[token]; r != nil && r.expires.IsZero() {
			delete(c.reports, token)
		}
		return
	case !sibling && cluster.OnlyNamed():
		return
	}
	c.observe(cluster, now)
	r := c.reports[token]
	if r == nil {
		r = &report{strangers: map[uint64]bool{}}
	}
	if r.size = note.Nodes; !lasting {
		r.expires = now.Add(broker.RegistrationDelay)
	}
	for _, id := range note.NodeIDs {
		r.strangers[id] = true
	}
	if !c.settle(r, cluster) {
		c.reports[token] = r
	} else {
		delete(c.reports, token)
	}
}

// observe learns the identities of the connected nodes, and drops the reports that
// have expired or no longer add anything.
func (c *census) observe(cluster broker.Snapshot, now time.Time) {
	if c.ids == nil {
		c.ids, c.seen, c.reports = map[*broker.Node]uint64{}, map[uint64]bool{}, map[uint64]*report{}
	}
	for _, n := range cluster.Nodes {
		if n.ID != 0 {
			c.ids[n.Node], c.seen[n.ID] = n.ID, true
		}
	}
	maps.DeleteFunc(c.ids, func(node *broker.Node, _ uint64) bool {
		return !slices.ContainsFunc(cluster.Nodes, func(n broker.NodeStatus) bool { return n.Node == node })
	})
	maps.DeleteFunc(c.reports, func(_ uint64, r *report) bool {
		return c.settle(r, cluster) || !r.expires.IsZero() && !now.Before(r.expires)
	})
}

// settle removes from a report what this replica knows itself, and reports whether
// that was all. The replica's own list decides when such a node stops counting.
func (c *census) settle(r *report, cluster broker.Snapshot) bool {
	maps.DeleteFunc(r.strangers, func(id uint64, _ bool) bool { return c.seen[id] })
	if r.size <= len(c.distinct(cluster)) {
		r.size = 0
	}
	return r.size == 0 && len(r.strangers) == 0
}

// distinct returns the nodes, with one that has several addresses only once. Each
// has its last known ID, or 0 if it has never connected.
func (c *census) distinct(cluster broker.Snapshot) []broker.NodeStatus {
	nodes := make([]broker.NodeStatus, 0, len(cluster.Nodes))
	for _, n := range cluster.Nodes {
		n.ID = c.ids[n.Node]
		switch i := slices.IndexFunc(nodes, func(other broker.NodeStatus) bool { return other.ID == n.ID }); {
		case i < 0 || n.ID == 0:
			nodes = append(nodes, n)
		case nodes[i].Stopped:
			nodes[i] = n
		}
	}
	return nodes
}

// count returns this replica's nodes, and the most that any one peer counts beyond
// them. A node that has never connected may be one of the peer's strangers.
func (c *census) count(cluster broker.Snapshot, now time.Time) (nodes []broker.NodeStatus, unknown int) {
	c.observe(cluster, now)
	nodes = c.distinct(cluster)
	unidentified := len(cluster.Nodes) - len(c.ids)
	for _, r := range c.reports {
		unknown = max(unknown, r.size-len(nodes), len(r.strangers)-unidentified)
	}
	return nodes, unknown
}

// outvoted reports whether Config.NSQD, here or at a sibling, leaves this replica
// without a quorum even if it reaches all its nodes.
func (c *census) outvoted(cluster broker.Snapshot, now time.Time) bool {
	nodes, unknown := c.count(cluster, now)
	for _, r := range c.reports {
		if r.expires.IsZero() {
			return unknown >= len(nodes)
		}
	}
	return false
}
