package replica

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
)

var testNow = time.Unix(1_000_000, 0)

// noLookupd is the list age of a cluster that has no nsqlookupd.
const noLookupd = time.Duration(-1)

// isQuorum asks the rule about a cluster written as one word for each node, in
// the order of their addresses. A word starts with the contact: + is unbroken,
// ~ reconnected and - unreached. The rest is "stopped", "listed" for a node that
// has just been listed, or the node's uptime, which is an hour by default.
// The prefix "named:" says that Config.NSQD names some of them.
func isQuorum(t *testing.T, q *quorumRule, nodes string, listAge time.Duration) bool {
	var cluster broker.Snapshot
	nodes, cluster.Named = strings.CutPrefix(nodes, "named:")
	if listAge != noLookupd {
		cluster.ListedAt = testNow.Add(-listAge)
	}
	contacts := map[*broker.Node]contact{}
	for word := range strings.FieldsSeq(nodes) {
		n := broker.NodeStatus{Node: new(broker.Node), ID: uint64(len(cluster.Nodes) + 1)}
		contacts[n.Node] = map[byte]contact{'+': unbroken, '~': reconnected, '-': unreached}[word[0]]
		switch word[1:] {
		case "stopped":
			n.Stopped = true
		case "listed":
			n.JustListed = true
		case "":
			n.Started = testNow.Add(-time.Hour)
		default:
			uptime, err := time.ParseDuration(word[1:])
			require.NoError(t, err)
			n.Started = testNow.Add(-uptime)
		}
		cluster.Nodes = append(cluster.Nodes, n)
	}
	return q.satisfied(cluster, testNow, func(n *broker.Node) contact { return contacts[n] })
}

func TestQuorum(t *testing.T) {
	t.Parallel()
	const s = time.Second
	for _, c := range []struct {
		name, nodes string
		listAge     time.Duration
		want        bool
	}{
		{"no nodes", "", 0, false},
		{"the only node", "+", 0, true},
		{"a majority", "- + +", 0, true},
		{"a minority with the first", "+ - -", 0, false},
		{"a link that missed messages does not count", "+ ~ -", 0, false},

		{"half with the first", "+ - + -", 0, true},
		{"half without the first", "- + + -", 0, false},
		{"the tie-break with a fresh list", "+ -", 3*s - 1, true},
		{"no tie-break with an older list", "+ -", 3 * s, false},
		{"a majority of named nodes", "named: - + +", noLookupd, true},
		{"no tie-break among named nodes", "named: + -", noLookupd, false},
		{"a new named node counts at once", "named: - +1s +1s", noLookupd, true},
		{"but not on a link that missed messages", "named: + ~1s", noLookupd, false},
		{"no tie-break among the older if some are named", "named: + - +1s", 0, false},
		{"no tie-break among new nodes if some are named", "named: +1s ~1s +1s -1s", 0, false},

		{"stopped nodes do not count", "-stopped -stopped +", 3*s - 1, true},
		{"stopped nodes count with an older list", "-stopped -stopped +", 3 * s, false},
		{"a stopped node passes on the tie-break", "-stopped + -", 0, true},

		{"a majority with a list that is not yet stale", "+ + -", 60 * s, true},
		{"a majority with a stale list", "+ + -", 60*s + 1, false},
		{"every node with a stale list", "+ + +", time.Hour, true},

		{"a new node does not replace an older one", "- + +6.9s", 0, false},
		{"a node that has warmed up does", "- + +7s", 0, true},
		{"the older nodes are not enough by themselves", "+ -1s -1s", 0, false},
		{"the older nodes use the tie-break even with an older list", "+ - +1s", 10 * s, true},
		{"a new link to a new node counts", "~1s +", 0, true},
		{"a new link to an older node does not count among all", "+ + ~ -1s -1s", 0, false},
		{"a new link to an older node does not count among the older", "~ + +1s", 0, false},
		{"a node that was just listed is new", "-listed + - +1s +1s", 0, true},
		{"an older node in its place is not", "- + - +1s +1s", 0, false},

		{"all new, with a majority unbroken", "-1s +1s +1s", 0, true},
		{"all new and reached, with one unbroken", "~1s ~1s +1s", 0, true},
		{"all new and reached, with none unbroken", "~1s ~1s ~1s", 0, false},
		{"all new, with one unbroken and one unreached", "-1s ~1s +1s", 0, false},
	} {
		assert.Equal(t, c.want, isQuorum(t, new(quorumRule), c.nodes, c.listAge), c.name)
	}
}

func TestOnlyTheSessionsOwnLinkIsUnbrokenForAQuorum(t *testing.T) {
	s, n := newScript(t), new(broker.Node)
	cluster := broker.Snapshot{Nodes: []broker.NodeStatus{{Node: n}}}
	original, replaced := map[*broker.Node]*broker.Link{n: {}}, map[*broker.Node]*broker.Link{n: {}}
	assert.True(t, s.hasQuorum(cluster, original, original))
	assert.False(t, s.hasQuorum(cluster, replaced, original))
	assert.False(t, s.hasQuorum(cluster, nil, nil))
}

// A viewpoint is what one replica believes about a cluster.
type viewpoint struct {
	rule    quorumRule
	cluster broker.Snapshot
}

// quorums returns each set of nodes that the replica would accept, as a bit
// mask of indices into nodes. It tries only subsets of running.
func (v *viewpoint) quorums(nodes []*broker.Node, running uint) (sets []uint) {
	for set := range uint(1) << len(nodes) {
		reach := func(n *broker.Node) contact {
			if set>>slices.Index(nodes, n)&1 == 1 {
				return unbroken
			}
			return unreached
		}
		if set&^running == 0 && v.rule.satisfied(v.cluster, testNow, reach) {
			sets = append(sets, set)
		}
	}
	return sets
}

// Two replicas see a random cluster, and the second has missed one change. In
// every split of the network, any quorums that they accept must share a node.
func TestAnyTwoQuorumsOverlap(t *testing.T) {
	t.Parallel()
	pairs := 0
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		ago := func(from, to time.Duration) time.Time {
			return testNow.Add(-from - time.Duration(random.Int64N(int64(to-from))))
		}
		var a, b viewpoint
		nodes := make([]*broker.Node, 2+random.IntN(4))
		for i := range nodes {
			nodes[i] = new(broker.Node)
			a.cluster.Nodes = append(a.cluster.Nodes, broker.NodeStatus{Node: nodes[i], ID: uint64(i + 1), Started: testNow.Add(-time.Hour)})
		}
		b.cluster.Nodes = slices.Clone(a.cluster.Nodes)
		a.cluster.ListedAt, b.cluster.ListedAt = ago(0, 5*time.Second), ago(0, 5*time.Second)
		running, changed := uint(1)<<len(nodes)-1, random.IntN(len(nodes))

		switch seed % 5 {
		case 0: // Some nodes have stopped, and each replica knows that of some.
			for i := range nodes {
				if random.IntN(3) == 0 {
					running &^= 1 << i
					a.cluster.Nodes[i].Stopped, b.cluster.Nodes[i].Stopped = random.IntN(2) == 0, random.IntN(2) == 0
				}
			}
		case 1: // A node has joined since b's list, which a lease may outlive.
			b.cluster.ListedAt = ago(1, 3*time.Second)
			a.cluster.Nodes[changed].Started = ago(0, testNow.Sub(b.cluster.ListedAt)+2500*time.Millisecond)
			b.cluster.Nodes = slices.Delete(b.cluster.Nodes, changed, changed+1)
		case 2: // A node that b's list shows as stopped has started again.
			b.cluster.ListedAt = ago(1, 20*time.Second)
			a.cluster.Nodes[changed].Started = ago(0, testNow.Sub(b.cluster.ListedAt))
			b.cluster.Nodes[changed] = broker.NodeStatus{Node: nodes[changed], Stopped: true}
		case 3: // b's nsqlookupd has restarted and omits nodes, but b has heard from a.
			b.cluster.Nodes = slices.DeleteFunc(b.cluster.Nodes, func(broker.NodeStatus) bool { return random.IntN(2) == 0 })
			b.rule.hear(b.cluster, 1, false, noteOf(a.cluster), ago(0, 40*time.Second))
		case 4: // b is cut off with some nodes for so long that nsqlookupd drops them.
			b.cluster.ListedAt = ago(300*time.Second, time.Hour)
			for i := range nodes {
				a.cluster.Nodes[i].Stopped = random.IntN(2) == 0
			}
		}

		ofB := b.quorums(nodes, running)
		for _, x := range a.quorums(nodes, running) {
			for _, y := range ofB {
				pairs++
				if x&y == 0 {
					t.Fatalf("seed %d: the quorums %05b and %05b share no node", seed, x, y)
				}
			}
		}
	}
	assert.Greater(t, pairs, 10_000, "the rule accepts too few sets for this test to show anything")
}
