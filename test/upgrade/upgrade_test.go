package upgrade

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m, nil) }

func TestTheLastReleaseRunsBesideThisVersion(t *testing.T) {
	p := build(t)
	for name, test := range map[string]func(*testing.T, *deployment){
		"no event is lost":                     noEventIsLost,
		"no event is lost in a rolling deploy": noEventIsLostInARollingDeploy,
		"calls are answered":                   callsAreAnswered,
		"the cache gives no older value":       theCacheGivesNoOlderValue,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d := &deployment{t: t, programs: p, lookupd: testbed.NewCluster(t, 2).Lookupd()}
			d.senders = []*worker{
				start(t, p.old, d.lookupd, "sender", "old-sender"),
				start(t, p.current, d.lookupd, "sender", "new-sender"),
			}
			test(t, d)
		})
	}
}

func noEventIsLost(_ *testing.T, d *deployment) {
	d.add(d.old, "old")
	d.add(d.current, "new")
	d.send()
	d.awaitOwnEvents()
	d.awaitSharedEvents()
}

func noEventIsLostInARollingDeploy(_ *testing.T, d *deployment) {
	old := []*worker{d.add(d.old, "old-1"), d.add(d.old, "old-2")}
	for i, replica := range old {
		d.send()
		d.add(d.current, fmt.Sprint("new-", i+1))
		d.send()
		// The first release does not keep the multicast events of a replica that
		// stops. Unicast events are slower, and many still wait.
		d.awaitOwnEvents()
		d.remove(replica)
	}
	d.send()
	d.awaitOwnEvents()
	d.awaitSharedEvents()
}

func callsAreAnswered(t *testing.T, d *deployment) {
	d.add(d.old, "old")
	d.add(d.current, "new")
	for _, caller := range d.senders {
		for _, contentType := range []string{"ask-old", "ask-new", "ask"} {
			for i := range 20 {
				require.Equal(t, fmt.Sprint(i), caller.do("call", contentType, i), "%s calls %s", caller.id, contentType)
			}
		}
	}
}

func theCacheGivesNoOlderValue(t *testing.T, d *deployment) {
	replicas := []*worker{d.add(d.old, "old"), d.add(d.current, "new")}
	for value := range 6 {
		writer := replicas[value%2]
		writer.do("set", "key", value)
		for _, reader := range replicas {
			assert.Contains(t, []string{fmt.Sprint(value), ""}, reader.do("get", "key"), "%s reads what %s set", reader.id, writer.id)
		}
	}
}

// A deployment is a sender of each version, and the replicas of one service.
type deployment struct {
	programs
	t       *testing.T
	lookupd string

	senders, live, all []*worker
	sends              int
	shared             []string      // the unicast events sent so far
	own                []expectation // the multicast and direct ones
}

type expectation struct {
	replica *worker
	event   string
}

func (d *deployment) add(program, id string) *worker {
	d.t.Helper()
	w := start(d.t, program, d.lookupd, "app", id)
	d.live, d.all = append(d.live, w), append(d.all, w)
	return w
}

func (d *deployment) remove(w *worker) {
	d.t.Helper()
	w.stop()
	d.live = slices.DeleteFunc(d.live, func(other *worker) bool { return other == w })
}

// send has each sender publish events of each kind, for all live replicas.
func (d *deployment) send() {
	d.t.Helper()
	for _, sender := range d.senders {
		d.shared = append(d.shared, d.publish(sender, "unicast", 100)...)
		multicast := d.publish(sender, "multicast", 20)
		for _, replica := range d.live {
			for _, event := range slices.Concat(multicast, d.publish(sender, "direct", 20, replica.id)) {
				d.own = append(d.own, expectation{replica, event})
			}
		}
	}
}

// publish returns the events as a worker reports them.
func (d *deployment) publish(sender *worker, contentType string, n int, toID ...any) (events []string) {
	d.t.Helper()
	d.sends++
	tag := fmt.Sprint(sender.id, "/", d.sends)
	sender.do(append([]any{"publish", contentType, tag, n}, toID...)...)
	for i := range n {
		events = append(events, fmt.Sprint(contentType, " ", tag, "/", i))
	}
	return events
}

// awaitOwnEvents waits until each replica has run its multicast and direct events.
func (d *deployment) awaitOwnEvents() {
	d.t.Helper()
	d.await(func() (missing []string) {
		for _, e := range d.own {
			if !e.replica.hasRun(e.event) {
				missing = append(missing, e.event+" at "+e.replica.id)
			}
		}
		return missing
	})
}

// awaitSharedEvents waits until some replica has run each unicast event.
func (d *deployment) awaitSharedEvents() {
	d.t.Helper()
	d.await(func() []string {
		return slices.DeleteFunc(slices.Clone(d.shared), func(event string) bool {
			return slices.ContainsFunc(d.all, func(w *worker) bool { return w.hasRun(event) })
		})
	})
}

func (d *deployment) await(missing func() []string) {
	d.t.Helper()
	require.EventuallyWithT(d.t, func(t *assert.CollectT) {
		events := missing()
		assert.Zero(t, len(events), "events have not run, such as %q", events[:min(len(events), 5)])
	}, patience, 20*time.Millisecond)
}
