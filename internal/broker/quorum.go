package broker

import "time"

// Instances learn of changes to the cluster at different times. These durations
// keep the quorums of any two overlapping all the same.
const (
	// listFresh is how long nsqlookupd's answer may excuse a node. An excused node
	// can come back at any time, and only the next answer would tell.
	listFresh = 3 * time.Second
	// youth is how long a node that has started cannot replace an older one in a
	// quorum. It outlasts listFresh and a lease, in whole seconds of nsqd's clock.
	youth = 7 * time.Second
	// registration is how long a restarted nsqlookupd may omit running nodes.
	registration = 45 * time.Second
	// listStale is well below the 300 s after which nsqlookupd drops a silent
	// node, and others may start to count without it.
	listStale = time.Minute
)

// A tally counts the votes of one set of nodes, in the order of their addresses.
type tally struct {
	voters, votes int
	first         bool // the first voter has voted
}

func (t *tally) add(vote bool) {
	t.voters++
	if vote {
		t.votes++
		t.first = t.first || t.voters == 1
	}
}

func (t tally) wins(unknown int, tieBreak bool) bool {
	return 2*t.votes > t.voters+unknown || 2*t.votes == t.voters && t.first && unknown == 0 && tieBreak
}

// Quorum reports whether the nodes for which has is true are sure to overlap
// with anybody else's quorum: more than half of those that may be running, or
// exactly half with the first among them.
//
// While some nodes are young, the others must make a quorum by themselves too.
// has is told when it is asked about a node that is backed up in this way, and
// may then be lenient.
func (c *Cluster) Quorum(has func(n *Node, backedUp bool) bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	now, nodes := time.Now(), c.Nodes()
	var listAge time.Duration
	if !c.lookedUp.IsZero() {
		listAge = now.Sub(c.lookedUp)
	}
	fresh := listAge < listFresh
	excused := func(n *Node) bool { return fresh && n.dead(now) }

	var old, all, unbroken tally
	for _, n := range nodes {
		if excused(n) {
			continue
		}
		young := n.young(now)
		all.add(has(n, young))
		unbroken.add(has(n, false))
		if !young {
			old.add(has(n, false))
		}
	}
	unknown := 0
	if !c.lookedUp.IsZero() && now.Sub(c.heardAt) < registration {
		unknown = max(c.heardOf-len(nodes), 0)
	}
	switch {
	case listAge > listStale && all.votes < all.voters, !all.wins(unknown, fresh):
		return false
	case old.voters > 0:
		return old.wins(0, true)
	}
	// All are young, as in a new cluster or after restarts in turn.
	return unbroken.wins(0, true) || unbroken.votes > 0 && all.votes == all.voters
}

// dead reports whether a node is known not to be running. The caller holds
// cluster.mu.
func (n *Node) dead(now time.Time) bool {
	return n.tcpPort != 0 && !n.listed && !n.Connected() && (n.unregistered || now.Sub(n.lastSeen) > registration)
}

// young reports whether a node has just started. One that has just joined the
// list is taken to have, until it has been tried.
func (n *Node) young(now time.Time) bool {
	if p := n.publisher.Load(); p != nil {
		return now.Sub(p.limits.started) < youth
	}
	return n.newcomer && n.Err() == nil
}

// Size returns the number of nodes that may be running.
func (c *Cluster) Size() (size int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := time.Now()
	for _, n := range c.Nodes() {
		if !n.dead(now) {
			size++
		}
	}
	return size
}

// HeardOf takes another instance's Size. If that is more than we know of, our
// nsqlookupd may have restarted, and Quorum allows for the nodes that it omits.
func (c *Cluster) HeardOf(size int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if size > len(c.Nodes()) && (size >= c.heardOf || time.Since(c.heardAt) > registration) {
		c.heardOf, c.heardAt = size, time.Now()
	}
}
