package replica

import (
	"time"

	"github.com/colonymq/colony/internal/broker"
)

// Replicas learn of changes to the cluster at different times. These durations
// make the quorums of any two replicas overlap despite that.
const (
	// listFresh is how long after nsqlookupd's answer a replica may leave stopped
	// nodes out of the count, and use the tie-break. A node can start at any time,
	// and the replica would learn of it only from the next answer.
	listFresh = 3 * time.Second
	// warmUp is how long after its start a node cannot take the place of an older
	// one in a quorum. It exceeds listFresh plus a lease, with a margin because
	// nsqd reports its start in whole seconds.
	warmUp = 7 * time.Second
	// listStale is the age of nsqlookupd's answer from which a replica needs every
	// node. It is well below the 300 s after which nsqlookupd drops a silent node,
	// and other replicas may start to count without that node.
	listStale = time.Minute
)

// A contact says how a replica reaches one node.
type contact int

const (
	unreached   contact = iota
	reconnected         // on a link that may have missed some of the session's messages
	unbroken            // on a link that has missed none
)

// A quorumRule decides whether a set of nodes is sure to overlap with every
// other replica's quorum. It has no I/O, lock or clock of its own. The zero
// value is ready to use.
type quorumRule struct{ census }

// satisfied reports whether the nodes that a replica reaches are a quorum: more
// than half of those that it or a peer counts. Exactly half is enough if it includes
// the first by address, and every address is as nsqlookupd spells it.
//
// While some nodes are warming up, the older ones must also be a quorum by
// themselves. No write can then complete on the new nodes alone, so a new node
// counts even if the link to it has missed messages. Nodes do not warm up
// without an nsqlookupd, where a replica may have been using one alone.
func (q *quorumRule) satisfied(cluster broker.Snapshot, now time.Time, reach func(*broker.Node) contact) bool {
	var listAge time.Duration
	if !cluster.ListedAt.IsZero() {
		listAge = now.Sub(cluster.ListedAt)
	}
	fresh := listAge < listFresh

	nodes, unknown := q.count(cluster, now)
	tieBreak := !cluster.Named

	var all, older, strict tally
	for _, n := range nodes {
		if fresh && n.Stopped {
			continue
		}
		c, isNew := reach(n.Node), !cluster.OnlyNamed() && warmingUp(n, now)
		all.add(c == unbroken || c == reconnected && isNew)
		strict.add(c == unbroken)
		if !isNew {
			older.add(c == unbroken)
		}
	}
	switch {
	case listAge > listStale && all.votes < all.voters, !all.wins(unknown, tieBreak && fresh):
		return false
	case older.voters > 0:
		return older.wins(0, tieBreak)
	}
	// Every node is warming up, as in a new cluster or after a rolling restart.
	// The replica needs a quorum of unbroken links, or else a link to every node
	// of which at least one is unbroken.
	return strict.wins(0, tieBreak) || strict.votes > 0 && all.votes == all.voters
}

// warmingUp reports whether a node started less than warmUp ago. A node that has
// just joined the list is assumed to have, until the replica has tried it.
func warmingUp(n broker.NodeStatus, now time.Time) bool {
	if n.Started.IsZero() {
		return n.JustListed
	}
	return now.Sub(n.Started) < warmUp
}

// A tally counts the votes of one set of nodes, in the order of their addresses.
type tally struct {
	voters, votes int
	first         bool // the first voter is among the votes
}

func (t *tally) add(vote bool) {
	t.voters++
	if vote {
		t.votes++
		t.first = t.first || t.voters == 1
	}
}

// wins reports whether the votes are a majority when unknown further nodes vote
// against, or win the tie-break if that is allowed.
func (t tally) wins(unknown int, tieBreak bool) bool {
	return 2*t.votes > t.voters+unknown || 2*t.votes == t.voters && t.first && unknown == 0 && tieBreak
}
