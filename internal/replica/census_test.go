package replica

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wire"
)

// listOf returns a cluster with one node for each letter, which is its identity.
// A question mark is a node that has never connected.
func listOf(letters string, named bool) broker.Snapshot {
	cluster := broker.Snapshot{Named: named}
	if !named {
		cluster.ListedAt = testNow
	}
	for _, letter := range letters {
		n := broker.NodeStatus{Node: new(broker.Node)}
		if letter != '?' {
			n.ID = uint64(letter)
		}
		cluster.Nodes = append(cluster.Nodes, n)
	}
	return cluster
}

func noteOf(cluster broker.Snapshot) *wire.Note {
	note := &wire.Note{Named: cluster.Named}
	note.Nodes, note.NodeIDs = cluster.Census()
	return note
}

func unknownTo(c *census, cluster broker.Snapshot, after time.Duration) int {
	_, unknown := c.count(cluster, testNow.Add(after))
	return unknown
}

func TestCensusCountsTheNodesOfBothLists(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, own, peer string
		unknown         int
		outvoted        bool
	}{
		{"the same nodes in another order", "abc", "cab", 0, false},
		{"the peer has fewer", "abc", "a", 0, false},
		{"the peer has one more", "ab", "abc", 1, false},
		{"the peer has twice as many", "a", "ab", 1, true},
		{"as many, but others", "abc", "cde", 2, false},
		{"nodes that the peer has not reached", "a", "a??", 2, true},
		{"nodes that only the peer has reached", "a??", "abc", 0, false},
		{"a peer that sends no identities", "ab", "???", 1, false},
		{"the peer names one node twice", "a", "aa", 0, false},
		{"this replica names one node twice", "aa", "a?", 1, true},
	} {
		var q census
		own := listOf(c.own, true)
		q.hear(own, 1, true, noteOf(listOf(c.peer, true)), testNow)
		assert.Equal(t, c.unknown, unknownTo(&q, own, 0), c.name)
		assert.Equal(t, c.outvoted, q.outvoted(own, testNow), c.name)
	}
}

func TestHowLongAReportHolds(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name                         string
		sibling, ownNamed, peerNamed bool
		soon, later, afterGoodbye    int
	}{
		{"a sibling, with nsqlookupd on both sides", true, false, false, 2, 0, 2},
		{"a sibling that names its nodes", true, false, true, 2, 2, 0},
		{"a sibling of a replica that names its nodes", true, true, false, 2, 2, 0},
		{"another service, heard by a replica with nsqlookupd", false, false, true, 2, 0, 2},
		{"another service, heard by a replica that names its nodes", false, true, true, 0, 0, 0},
	} {
		var stays, leaves census
		own, note := listOf("a", c.ownNamed), noteOf(listOf("abc", c.peerNamed))
		stays.hear(own, 1, c.sibling, note, testNow)
		assert.Equal(t, c.later > 0, stays.outvoted(own, testNow), c.name)
		assert.Equal(t, c.soon, unknownTo(&stays, own, broker.RegistrationDelay-1), c.name)
		assert.Equal(t, c.later, unknownTo(&stays, own, broker.RegistrationDelay), c.name)

		leaves.hear(own, 1, c.sibling, note, testNow)
		note.Gone = true
		leaves.hear(own, 1, c.sibling, note, testNow)
		assert.Equal(t, c.afterGoodbye, unknownTo(&leaves, own, 0), c.name)
	}
}

func TestLostConnectionsDoNotShrinkTheCount(t *testing.T) {
	t.Parallel()
	var q census
	own := listOf("abc", true)
	q.hear(own, 1, true, noteOf(listOf("cde", true)), testNow)
	q.hear(own, 1, true, noteOf(listOf("c??", true)), testNow)
	own.Nodes[0].ID = 0
	assert.Equal(t, 2, unknownTo(&q, own, 0))
}

func TestAReportEndsOnceItsNodesAreKnown(t *testing.T) {
	t.Parallel()
	var q census
	q.hear(listOf("a", true), 1, true, noteOf(listOf("abc", true)), testNow)
	assert.Zero(t, unknownTo(&q, listOf("abc", true), 0))
	assert.Zero(t, unknownTo(&q, listOf("c", true), 0), "the others have been forgotten")
	assert.Empty(t, q.reports)
	assert.Len(t, q.ids, 1)
}

func TestANodeWithTwoAddressesVotesOnce(t *testing.T) {
	t.Parallel()
	v := viewpoint{cluster: listOf("aab", true)}
	nodes := []*broker.Node{v.cluster.Nodes[0].Node, v.cluster.Nodes[1].Node, v.cluster.Nodes[2].Node}
	assert.Empty(t, v.quorums(nodes, 0b011))

	moved := listOf("aa", false)
	moved.Nodes[0].Stopped = true
	distinct, _ := new(census).count(moved, testNow)
	assert.Equal(t, moved.Nodes[1:], distinct, "the address that has stopped does not hide the other")
}

// Two replicas name random nodes in a random order, and have heard each other.
func TestQuorumsOfAnyTwoListsOverlap(t *testing.T) {
	t.Parallel()
	pairs := 0
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		nodes := listOf("abcde", true).Nodes
		var all []*broker.Node
		for _, n := range nodes {
			all = append(all, n.Node)
		}
		var a, b viewpoint
		for _, v := range []*viewpoint{&a, &b} {
			random.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
			v.cluster = broker.Snapshot{Named: true, Nodes: slices.Clone(nodes[:1+random.IntN(len(nodes))])}
		}
		a.rule.hear(a.cluster, 2, true, noteOf(b.cluster), testNow.Add(-time.Hour))
		b.rule.hear(b.cluster, 1, true, noteOf(a.cluster), testNow.Add(-time.Hour))
		ofB := b.quorums(all, 0b11111)
		for _, x := range a.quorums(all, 0b11111) {
			for _, y := range ofB {
				if pairs++; x&y == 0 {
					t.Fatalf("seed %d: the quorums %05b and %05b share no node", seed, x, y)
				}
			}
		}
	}
	assert.Greater(t, pairs, 10_000, "the rule accepts too few sets for this test to show anything")
}
