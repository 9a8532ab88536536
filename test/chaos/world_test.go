//go:build unix

package chaos

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/backlog"
	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/testbed"
)

const (
	nodes = 3
	// settling bounds each wait for the colony to recover. It only ends failing runs.
	settling = 90 * time.Second
)

// A world is the cluster and the instances of one chaos run.
type world struct {
	t         *testing.T
	cluster   *testbed.Cluster
	path      string // of the ledger
	ledger    *ledger
	processes [len(cast)]*testbed.Process
	leaving   [len(cast)]sync.WaitGroup // waits for the exit after beginTerminate
	outages   []*outage
}

func newWorld(t *testing.T, m mode) *world {
	var flags []string
	if m == lossy {
		flags = append(flags, scanAll)
	}
	w := &world{t: t, cluster: testbed.NewCluster(t, nodes, flags...), path: filepath.Join(t.TempDir(), "ledger")}
	l, unmap, err := openLedger(w.path)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, unmap()) })
	w.ledger = l
	l.mode, l.copies, l.stretch = m, *copies, int64((*length-1)/liveLength+1)
	t.Cleanup(func() {
		for i := range w.leaving {
			w.leaving[i].Wait()
		}
	})
	for i := range cast {
		w.start(i)
	}
	for _, p := range w.processes {
		p.WaitLine(live)
	}
	return w
}

// start does not wait for the instance to connect, which a fault may prevent.
func (w *world) start(i int) {
	w.leaving[i].Wait()
	id := w.ledger.name(w.ledger.newRun(i))
	w.t.Logf("%s start %s", clock(time.Now()), id)
	args := []string{w.path, id}
	for _, s := range append([]*testbed.Server{w.cluster.LookupdServer()}, w.cluster.Nodes()...) {
		args = append(args, s.HTTP+","+s.TCP)
	}
	w.processes[i] = testbed.Spawn(w.t, "instance", args...)
	w.processes[i].WaitLine(started)
}

func (w *world) kill(i int) {
	w.ledger.runs[w.ledger.instances[i].run.Load()].killed.mark()
	w.processes[i].Kill()
	assert.EqualError(w.t, w.processes[i].Wait(), "signal: killed", "%s had ended by itself", cast[i].id)
}

func (w *world) terminate(i int) {
	assert.NoError(w.t, w.processes[i].Terminate(), "exit of %s", cast[i].id)
}

// beginTerminate does not wait for the exit, so that later faults can hit the Shutdown.
func (w *world) beginTerminate(i int) { w.leaving[i].Go(func() { w.terminate(i) }) }

// awaitSiblings waits until the other replicas of a part's service have subscribed.
func (w *world) awaitSiblings(i int) {
	for j, p := range cast {
		if j != i && p.service == cast[i].service {
			w.processes[j].WaitLine(live)
		}
	}
}

// eventually fails the test, but lets it go on, if check does not come to pass.
func (w *world) eventually(what string, check func(*assert.CollectT)) bool {
	w.t.Helper()
	began := time.Now()
	ok := assert.EventuallyWithT(w.t, check, *recovery, 250*time.Millisecond, what)
	if ok {
		w.t.Logf("%s after %v", what, time.Since(began).Round(100*time.Millisecond))
	}
	return ok
}

// vitals are what an instance holds.
type vitals struct{ goroutines, descriptors, heap int64 }

func (v vitals) String() string {
	return fmt.Sprintf("%d goroutines, %d descriptors, %d KiB", v.goroutines, v.descriptors, v.heap>>10)
}

// probe returns the vitals of every instance, and expects each to be healthy and
// to know all the others.
func (w *world) probe(t require.TestingT) (all [len(cast)]vitals) {
	for i := range cast {
		w.ledger.instances[i].probe.Store(true)
	}
	for i, p := range cast {
		r := &w.ledger.instances[i]
		require.Eventually(t, func() bool { return !r.probe.Load() }, patience, 10*time.Millisecond, "%s is not running", p.id)
		assert.True(t, r.healthy.Load(), "%s is unhealthy, or has the wrong members", p.id)
		all[i] = vitals{r.goroutines.Load(), r.descriptors.Load(), r.heap.Load()}
	}
	return all
}

var token = regexp.MustCompile(`colony-[0-9a-f]{16}#`)

// topics lists each topic and channel of each server. It blanks the tokens of
// instances, so that a restart changes nothing, while a leftover adds a line.
func (w *world) topics(t require.TestingT) (lines []string) {
	servers := map[string]map[string][]string{"nsqlookupd": testbed.LookupdTopics(t, w.cluster.Lookupd())}
	for i, addr := range w.cluster.NSQD() {
		servers[fmt.Sprint("nsqd-", i+1)] = testbed.Topics(t, addr)
	}
	for server, topics := range servers {
		for topic, channels := range topics {
			if topic == broker.MarkerTopic || topic == backlog.Topic { // they last as long as their nsqd runs
				continue
			}
			line := fmt.Sprint(server, " ", topic, ": ", strings.Join(channels, " "))
			lines = append(lines, token.ReplaceAllString(line, "*#"))
		}
	}
	slices.Sort(lines)
	return lines
}

// drained expects that no nsqd holds a message for a channel.
func (w *world) drained(t require.TestingT) {
	for _, addr := range w.cluster.NSQD() {
		for _, topic := range testbed.Stats(t, addr) {
			for _, c := range topic.Channels {
				if topic.Name != backlog.Topic {
					assert.Zero(t, topic.Depth+c.Depth+c.InFlight+c.Deferred, "nsqd %s, topic %s: %+v", addr, topic.Name, c)
				}
			}
		}
	}
}
