//go:build unix

package chaos

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/testbed"
)

// At each loss billing is behind, because its handlers wait. Shipping is in one of
// these states.
type condition string

const (
	up      condition = "up"
	down    condition = "down"    // all its replicas have shut down
	crashed condition = "crashed" // it is behind, and a replica dies together with the nsqd
)

const billing, shipping = 0, 1 // in services

// A loss is the destruction of one nsqd, with what surrounds it.
type loss struct {
	shipping condition
	node     int           // or -1 for the one that holds the most events
	replica  int           // the one of shipping that crashes
	backlog  time.Duration // for how long events pile up first
	absence  time.Duration // until the nsqd returns, empty
}

// loseNodes destroys one nsqd after another while there is time for one more, and
// returns how many losses there were of each kind.
func (w *world) loseNodes(seed uint64, length time.Duration) map[string]int {
	random, counts := rand.New(rand.NewPCG(seed, 0)), map[string]int{}
	end := time.Now().Add(length)
	for i := 0; ; i++ {
		l := loss{
			shipping: []condition{down, crashed, up}[i%3], node: -1, replica: random.IntN(len(replicasOf(shipping))),
			backlog: between(random, time.Second, 2*time.Second), absence: between(random, 0, time.Second),
		}
		if i%2 == 1 { // The copies are promoted before the nsqd returns.
			l.absence += w.ledger.mode.waits().Gone
		}
		if i%5 == 4 { // This one may hold only copies.
			l.node = random.IntN(nodes)
		}
		counts["lose nsqd, shipping "+string(l.shipping)]++
		w.lose(l)
		if time.Until(end) < 2*firstScan || !w.awaitSafety() {
			return counts
		}
	}
}

// lose returns once the nsqd and all replicas have been started again.
func (w *world) lose(l loss) {
	var stopped []int
	w.ledger.services[billing].behind.Store(true)
	w.ledger.services[shipping].behind.Store(l.shipping == crashed)
	if l.shipping == down {
		stopped = replicasOf(shipping)
		for _, i := range stopped {
			w.beginTerminate(i)
		}
	}
	time.Sleep(l.backlog)

	held := w.holdings()
	if l.node < 0 {
		most := slices.MaxFunc(held, func(a, b holding) int { return a.originals.total() - b.originals.total() })
		l.node = slices.Index(held, most)
		assert.Positive(w.t, most.originals.total(), "no nsqd holds an event, so this loss proves nothing")
	}
	node, out := w.cluster.Node(l.node), &outage{part: everyone, servers: lookupd << 1 << l.node, from: time.Now()}
	w.outages = append(w.outages, out)
	w.logStep(fmt.Sprintf("lose nsqd-%d for %v, with shipping %s: %+v", l.node+1, l.absence, l.shipping, held[l.node]))
	node.Kill()
	node.Wipe()
	if l.shipping == crashed {
		stopped = []int{replicasOf(shipping)[l.replica]}
		w.kill(stopped[0])
	}
	time.Sleep(l.absence)
	node.Start()
	out.to = time.Now()

	for _, i := range stopped {
		w.start(i)
	}
	for i := range services {
		w.ledger.services[i].behind.Store(false)
	}
}

// A copy is dropped if its original is due and its queue has looked empty for a while.
// The real wait for that outlasts nsqd's late timers, and the shortened one does not.
// nsqd releases no deferred message of a new channel for up to firstScan. After that
// it looks at 20 channels in each 100 ms, unless it has scanAll.
const (
	firstScan = 5500 * time.Millisecond
	scanAll   = "--queue-scan-selection-count=1000"
)

// awaitSafety waits until every event has two copies again, and reports whether that
// came to pass. Copies are not rebuilt, so the events from before the new nsqd's first
// scan must have met their fate. Every replica must use all nsqd again.
func (w *world) awaitSafety() bool {
	time.Sleep(firstScan)
	events, before := w.ledger.release.Load(), time.Now()
	return w.eventually("the loss made good", func(t *assert.CollectT) {
		assert.GreaterOrEqual(t, w.ledger.accepted.Load(), events, "accepted events")
		for i, name := range services {
			lost := slices.DeleteFunc(w.ledger.fate(i).lost, func(s span) bool { return s.first >= events })
			assert.Zero(t, len(lost), "gaps in the events of %s", name)
		}
		assert.False(t, w.audit().missed.anyBefore(before), "multicast and direct events are still owed")
		for _, addr := range w.cluster.NSQD() {
			for _, topic := range testbed.Stats(t, addr) {
				if topic.Name == eventTopic || topic.Name == names.Twin(eventTopic) {
					for _, c := range topic.Channels {
						assert.Equal(t, len(replicasOf(billing)), c.Clients, "clients of %s/%s at %s", topic.Name, c.Name, addr)
					}
				}
			}
			assert.Len(t, testbed.Topics(t, addr)[names.Twin(eventTopic)], len(services), "channels for copies at %s", addr)
		}
	})
}

// eventTopic is the topic of the unicast events.
const eventTopic = eventType

// A holding counts the NSQ messages with unicast events that one nsqd has.
type holding struct{ originals, copies queued }

type queued struct{ waiting, inFlight, deferred int }

func (q queued) total() int { return q.waiting + q.inFlight + q.deferred }

func (w *world) holdings() []holding {
	all := make([]holding, nodes)
	for i, addr := range w.cluster.NSQD() {
		queues := map[string]*queued{eventTopic: &all[i].originals, names.Twin(eventTopic): &all[i].copies}
		for _, topic := range testbed.Stats(w.t, addr) {
			if q := queues[topic.Name]; q != nil {
				for _, c := range topic.Channels {
					*q = queued{q.waiting + topic.Depth + c.Depth, q.inFlight + c.InFlight, q.deferred + c.Deferred}
				}
			}
		}
	}
	return all
}

// replicasOf returns the parts of a service, as indexes of cast.
func replicasOf(service int) (parts []int) {
	for i, p := range cast {
		if p.service == service {
			parts = append(parts, i)
		}
	}
	return parts
}
