//go:build unix

package chaos

import (
	"context"
	"flag"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/testbed"
)

var (
	length   = flag.Duration("chaos.for", 12*time.Second, "how long faults go on")
	seed     = flag.Uint64("chaos.seed", 1, "the seed of the faults")
	events   = flag.Int64("chaos.events", defaultEvents, "how many unicast events are published meanwhile")
	calm     = flag.Bool("chaos.calm", false, "run the traffic and the checks without any fault")
	copies   = flag.Int("chaos.copies", 0, "Config.Copies of every instance; with 1, the run that wipes nodes must fail")
	recovery = flag.Duration("chaos.settle", settling, "how long each wait for the colony to recover may take")
)

// warmUp events precede the faults, so that what is made on first use exists.
const warmUp = 11_000

func TestMain(m *testing.M) {
	testbed.Main(m, map[string]func([]string){"instance": runInstance})
}

func TestChaosLosesNothingAndLeavesNothing(t *testing.T) { runChaos(t, harsh) }

func TestChaosWithGentleFaultsRepeatsNothingAndFailsNoCall(t *testing.T) { runChaos(t, gentle) }

func TestChaosWithWipedNodesLosesNothing(t *testing.T) { runChaos(t, lossy) }

// The runs are not parallel, because two at once overload a small machine.
func runChaos(t *testing.T, m mode) {
	if testing.Short() && m != harsh {
		t.Skip("-short has one run only")
	}
	require.True(t, *length >= time.Second && *length <= 6*time.Hour, "-chaos.for must be from 1s to 6h")
	require.True(t, *events > 0 && *events <= maxEvents-warmUp, "-chaos.events must be from 1 to %d", maxEvents-warmUp)
	require.Positive(t, *recovery, "-chaos.settle")
	require.True(t, *copies >= 0 && *copies <= 2, "-chaos.copies must be 0, 1 or 2")
	w := newWorld(t, m)
	l := w.ledger

	l.release.Store(warmUp)
	w.exercise()
	w.settle()
	vitalsBefore, topicsBefore := w.probe(t), w.topics(t)
	if t.Failed() {
		w.checkLiveEvents()
		w.checkFindings()
	}
	require.False(t, t.Failed(), "the colony does not work even without faults")

	var faults map[string]int
	w.storm(func() {
		switch {
		case *calm:
		case m == lossy:
			faults = w.loseNodes(*seed, *length)
		default:
			var steps []step
			steps, faults = w.plan(*seed, *length)
			w.take(steps)
		}
	})
	w.exercise()
	w.settle()

	t.Logf("seed %d, %v of faults: %v", *seed, *length, faults)
	t.Logf("events: %d accepted, %d publishes repeated", l.accepted.Load(), l.publishErrors.Load())
	for i, name := range services {
		f := l.fate(i)
		t.Logf("%s: %d handled, %d dead-lettered (%d by faults), %d duplicates, %d gaps",
			name, f.handled, f.dead, f.wronged, f.duplicates, len(f.lost))
		assert.Empty(t, f.lost, "%s lost events", name)
	}
	w.checkLiveEvents()
	w.checkFindings()
	t.Logf("streams: %d whole, %d ended by an error", l.streams.Load(), l.streamErrors.Load())
	t.Logf("responses: %d right, %d wrong, %d errors", l.answered.Load(), l.misrouted.Load(), l.unanswered.Load())
	assert.Zero(t, l.misrouted.Load(), "responses that reached the wrong caller")
	t.Logf("cache writes: %d done, %d errors", l.written.Load(), l.writeErrors.Load())
	t.Logf("cache reads: %d hits, %d misses, %d stale, %d errors", l.hits.Load(), l.misses.Load(), l.stale.Load(), l.readErrors.Load())
	assert.Zero(t, l.stale.Load(), "stale reads")

	w.eventually("topics as before", func(t *assert.CollectT) { assert.Equal(t, topicsBefore, w.topics(t)) })
	w.eventually("resources as before", func(t *assert.CollectT) {
		for i, after := range w.probe(t) {
			assert.True(t, after.within(vitalsBefore[i], m), "%s: from %v to %v", cast[i].id, vitalsBefore[i], after)
		}
	})
	for i, after := range w.probe(t) {
		t.Logf("%s: from %v to %v", cast[i].id, vitalsBefore[i], after)
	}
	for i := range cast {
		w.terminate(i)
	}
}

// within allows for one more idle HTTP connection to each server, with its two
// goroutines, and for buffers that have grown. Promoting a backlog makes the write
// buffers of the connections grow further.
func (v vitals) within(before vitals, m mode) bool {
	const servers = 1 + nodes
	buffers := int64(2 << 20)
	if m == lossy {
		buffers = 8 << 20
	}
	return v.goroutines <= before.goroutines+2*servers && v.descriptors <= before.descriptors+servers && v.heap <= before.heap+buffers
}

// storm runs the faults while events are released evenly. Losses may outlast the
// run's length and need events to the end, so they may get up to twice as many. The
// storm ends with the last loss, or with the last step if the test has failed.
func (w *world) storm(faults func()) {
	l, began, most := w.ledger, time.Now(), *events
	if l.mode == lossy {
		most = min(2*most, maxEvents-warmUp)
	}
	release := func() {
		l.release.Store(warmUp + min(int64(float64(*events)*time.Since(began).Seconds()/length.Seconds()), most))
	}
	ctx, cancel := context.WithCancel(w.t.Context())
	var releasing sync.WaitGroup
	defer release()
	defer releasing.Wait()
	defer cancel()
	l.busy.Store(true)
	releasing.Go(func() { every(ctx, 5*time.Millisecond, release) })
	if faults(); !w.t.Failed() && (l.mode != lossy || *calm) {
		time.Sleep(*length - time.Since(began))
	}
}

// take takes the steps, each at its time.
func (w *world) take(steps []step) {
	began := time.Now()
	for _, s := range steps {
		time.Sleep(s.at - time.Since(began))
		w.logStep(s.what)
		s.do()
	}
}

func (w *world) logStep(what string) {
	w.t.Helper()
	w.t.Logf("%s event %d, %s", clock(time.Now()), w.ledger.accepted.Load(), what)
}

// exercise runs the traffic until the colony is whole and every kind succeeds.
func (w *world) exercise() {
	l := w.ledger
	l.busy.Store(true)
	defer l.busy.Store(false)
	w.eventually("colony whole", func(t *assert.CollectT) { w.probe(t) })
	answered, written, hits := l.answered.Load(), l.written.Load(), l.hits.Load()
	liveAccepted, streams := l.liveAccepted.Load(), l.streams.Load()
	w.eventually("traffic flowing", func(t *assert.CollectT) {
		assert.Equal(t, l.release.Load(), l.accepted.Load(), "accepted events")
		assert.Greater(t, l.answered.Load(), answered+100, "responses")
		assert.Greater(t, l.liveAccepted.Load(), liveAccepted+1000/l.stretch, "multicast and direct events")
		assert.Greater(t, l.streams.Load(), streams+10, "streams")
		assert.Greater(t, l.written.Load(), written+100, "cache writes")
		assert.Greater(t, l.hits.Load(), hits+100, "cache hits")
	})
}

// settle waits until each event has met its fate, and no duplicate is to come.
func (w *world) settle() {
	w.eventually("events settled", func(t *assert.CollectT) {
		w.drained(t)
		for i, name := range services {
			assert.Zero(t, len(w.ledger.fate(i).lost), "gaps in the events of %s", name)
		}
		a := w.audit()
		assert.Zero(t, a.pending, "publishes under way")
		assert.Zero(t, a.missed.count, "multicast and direct events still owed")
	})
}
