package pause

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/wire"
)

// A node is what an nsqd keeps on its disk.
type node struct {
	markers map[wire.Epoch]bool // whether each is sealed
	flags   [2]flag
	down    bool
}

func newNode() *node {
	return &node{markers: map[wire.Epoch]bool{}, flags: [2]flag{running, running}}
}

func (n *node) take(s step) {
	switch s.op {
	case open, seal:
		n.markers[s.epoch] = s.op == seal
	case remove:
		delete(n.markers, s.epoch)
	case set:
		n.flags[s.flag] = flagOf(s.epoch)
	}
}

// A writer is the leading replica or the command line, with the requests that it has yet
// to make to each node.
type writer struct {
	todo   [][]func()
	decide func() // runs when the nodes have been read
}

func (w *writer) busy() bool {
	return w.decide != nil || slices.ContainsFunc(w.todo, func(todo []func()) bool { return len(todo) > 0 })
}

// begin has the writer read the nodes that are up, and then write the epoch that choose returns.
func (w *writer) begin(nodes []*node, choose func([]state) wire.Epoch) {
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(n *node) bool { return n.down })
	states := make([]state, len(nodes))
	w.todo = make([][]func(), len(nodes))
	for i, n := range nodes {
		w.todo[i] = []func(){
			func() {
				for _, e := range slices.Sorted(maps.Keys(n.markers)) {
					states[i].markers = append(states[i].markers, marker{e, n.markers[e]})
				}
			},
			func() { states[i].flags = slices.Clone(n.flags[:]) },
		}
	}
	w.decide = func() {
		e := choose(states)
		for i, n := range nodes {
			for _, s := range states[i].steps(e) {
				w.todo[i] = append(w.todo[i], func() { n.take(s) })
			}
		}
	}
}

// advance makes one request.
func (w *writer) advance(random *rand.Rand) {
	if !slices.ContainsFunc(w.todo, func(todo []func()) bool { return len(todo) > 0 }) {
		if decide := w.decide; decide != nil {
			w.decide = nil
			decide()
		}
	} else if i := random.IntN(len(w.todo)); len(w.todo[i]) > 0 {
		w.todo[i][0]()
		w.todo[i] = w.todo[i][1:]
	}
}

// Nodes fail, return, lose their disks and copy markers from nsqlookupd, the leader is
// replaced, and its requests overlap those of the command line. The operator's last word holds.
func TestOnlyAnOperatorPausesAndResumes(t *testing.T) {
	t.Parallel()
	for seed := range uint64(600) {
		random := rand.New(rand.NewPCG(seed, 1))
		// The first node stays up, or else no rule could know the last word.
		nodes := []*node{newNode(), newNode(), newNode()}
		var leader, cli writer
		var known wire.Epoch
		var wanted bool
		poll := func() {
			leader.begin(nodes, func(states []state) wire.Epoch { known = latest(known, states); return known })
		}
		finish := func(w *writer) {
			for w.busy() {
				w.advance(random)
			}
		}
		settle := func() {
			finish(&cli)
			for range 3 {
				finish(&leader)
				poll()
			}
			finish(&leader)
			require.Equal(t, wanted, known.Paused(), "seed %d", seed)
			for _, n := range nodes {
				require.True(t, n.down || n.flags == [2]flag{flagOf(known), flagOf(known)} && len(n.markers) <= 1, "seed %d: %+v", seed, n)
			}
		}
		for range 40 {
			switch n := nodes[1+random.IntN(2)]; random.IntN(8) {
			case 0, 1: // a command, which may begin at any point of the leader's poll
				finish(&cli)
				wanted = random.IntN(2) == 0
				cli.begin(nodes, func(states []state) wire.Epoch { return commandEpoch(latest(0, states), wanted, time.UnixMilli(0)) })
				if random.IntN(2) == 0 {
					finish(&cli)
				}
			case 2: // one flag changes in nsqadmin
				settle()
				if wanted = !wanted; n.down {
					n = nodes[0]
				}
				n.flags[random.IntN(2)] = flagOf(known + 1)
				poll()
				for leader.decide != nil {
					leader.advance(random)
				}
			case 3:
				finish(&cli)
				finish(&leader)
				n.down = !n.down
			case 4: // a new node takes the place of an old one
				finish(&cli)
				finish(&leader)
				*n = *newNode()
				for e := range nodes[0].markers {
					n.markers[e] = false
				}
			case 5: // the leader dies, and the next knows nothing
				settle()
				known = 0
			}
			for range random.IntN(8) {
				w := []*writer{&leader, &cli}[random.IntN(2)]
				for range random.IntN(25) {
					if !leader.busy() {
						poll()
					}
					w.advance(random)
				}
			}
		}
		settle()
	}
}

func TestALaterCommandWinsOverOneThatOtherNodesHave(t *testing.T) {
	t.Parallel()
	now := time.Now()
	pause := commandEpoch(commandEpoch(commandEpoch(0, true, now), false, now), true, now)
	resume := commandEpoch(0, false, now.Add(time.Second))
	assert.Equal(t, resume, latest(0, []state{
		{[]marker{{pause, true}}, []flag{paused}},
		{[]marker{{resume, true}}, []flag{running}},
	}))
}

func TestAMulticastPauseHoldsWhenTheHandlerBecomesUnicast(t *testing.T) {
	t.Parallel()
	assert.Equal(t, []step{{op: open, epoch: 1}}, state{}.steps(1))
	assert.Equal(t, wire.Epoch(1), latest(0, []state{{[]marker{{1, false}}, []flag{running}}}))
}
