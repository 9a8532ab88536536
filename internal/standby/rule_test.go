package standby

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wire"
)

var (
	epoch    = time.Unix(1e9, 0)
	waits    = Waits{Drained: 10 * time.Second, Gone: 30 * time.Second}
	original = wire.Original{Node: 1, Started: 100}
)

func at(second int) time.Time { return epoch.Add(time.Duration(second) * time.Second) }

func TestTheVerdictOnACopy(t *testing.T) {
	drained, waiting := sample{Record: broker.Record{Started: 100}, drained: true}, sample{Record: broker.Record{Started: 100}}
	restarted, damaged := sample{Record: broker.Record{Started: 200}, drained: true}, sample{Record: broker.Record{Started: 100, Damaged: true}, drained: true}
	paused := drained
	paused.paused = true
	type timed struct {
		second int
		sample
	}
	for name, c := range map[string]struct {
		samples []timed // the copy is ready at second 0
		gone    time.Duration
		want    verdict
	}{
		"nothing is known":                     {want: keep},
		"drained twice":                        {samples: []timed{{1, drained}, {11, drained}}, want: drop},
		"a backlog in between":                 {samples: []timed{{1, drained}, {5, waiting}, {11, drained}}, want: drop},
		"drained too briefly":                  {samples: []timed{{1, drained}, {10, drained}}, want: keep},
		"drained before it was due":            {samples: []timed{{-1, drained}, {11, drained}}, want: keep},
		"a backlog":                            {samples: []timed{{1, waiting}, {11, waiting}}, want: keep},
		"restarted with a backlog":             {samples: []timed{{1, sample{Record: broker.Record{Started: 200}}}, {11, sample{Record: broker.Record{Started: 200}}}}, want: keep},
		"restarted between samples":            {samples: []timed{{1, drained}, {11, restarted}}, want: keep},
		"restarted and drained":                {samples: []timed{{1, restarted}, {11, restarted}}, want: promote},
		"its disk has failed before":           {samples: []timed{{1, damaged}, {11, drained}}, want: promote},
		"away for a while":                     {samples: []timed{{10, waiting}}, gone: 29 * time.Second, want: keep},
		"gone":                                 {samples: []timed{{10, waiting}}, gone: 30 * time.Second, want: promote},
		"gone, and paused elsewhere":           {samples: []timed{{10, sample{paused: true}}}, gone: 30 * time.Second, want: keep},
		"gone, and nobody has answered lately": {samples: []timed{{1, waiting}}, gone: 30 * time.Second, want: keep},
		"paused":                               {samples: []timed{{1, paused}, {11, paused}}, want: keep},
	} {
		r := newRule(waits)
		for _, s := range c.samples {
			s.asked, s.answered = at(s.second), at(s.second)
			r.observe(original.Node, s.sample)
			r.observe(original.Node+1, sample{Record: broker.Record{Started: 100}, drained: true, asked: s.asked, answered: s.asked})
		}
		assert.Equal(t, c.want, r.judge(original, epoch, c.gone, at(11)), name)
	}
}

func TestARestartWithinTheSameSecondShowsInTheMarkers(t *testing.T) {
	for want, markers := range map[verdict][]string{drop: {"a1#ephemeral"}, promote: {"b1#ephemeral"}} {
		r := newRule(waits)
		for _, second := range []int{1, 11} {
			r.observe(1, sample{Record: broker.Record{Started: 100, Markers: markers}, drained: true, asked: at(second), answered: at(second)})
		}
		assert.Equal(t, want, r.judge(wire.Original{Node: 1, Started: 100, Marker: 0xa1}, epoch, 0, at(11)))
	}
}

func TestADelayedCopyWaitsLongerWhileNSQDHasDeferredMessages(t *testing.T) {
	delayed := wire.Original{Node: 1, Started: 100, Delay: time.Second}
	for deferred, want := range map[bool]int{false: 11, true: 51} {
		r, second := newRule(waits), 0
		for ; second < 100 && r.judge(delayed, epoch, 0, at(second)) == keep; second++ {
			r.observe(1, sample{Record: broker.Record{Started: 100}, drained: true, deferred: deferred, asked: at(second + 1), answered: at(second + 1)})
		}
		assert.Equal(t, want, second)
	}
}

// A node takes originals, shows them only after a delay, delivers them, and is killed
// or restarted cleanly, all at random.
func TestNoCopyGoesWhileItsOriginalWaitsAndNoLostOriginalStaysLost(t *testing.T) {
	type event struct {
		wire.Original
		written, shown  int
		delivered, lost bool
		verdict         verdict
	}
	for seed := range uint64(2000) {
		random, r, started := rand.New(rand.NewPCG(seed, 0)), newRule(waits), int64(1)
		var events []*event
		for second := range 150 {
			busy := second < 100
			if busy && random.IntN(4) == 0 {
				events = append(events, &event{Original: wire.Original{Node: 1, Started: started}, written: second, shown: second + random.IntN(10)})
			}
			killed := busy && random.IntN(60) == 0
			if killed || busy && random.IntN(60) == 0 {
				started++
			}
			s := sample{Record: broker.Record{Started: started}, drained: true, asked: at(second), answered: at(second)}
			for _, e := range events {
				if waiting := !e.delivered && !e.lost; waiting && killed {
					e.lost = true
				} else if waiting && second >= e.shown {
					e.delivered = !busy || random.IntN(15) == 0
					s.drained = s.drained && e.delivered
				}
			}
			r.observe(1, s)
			for _, e := range events {
				if e.verdict == keep {
					e.verdict = r.judge(e.Original, at(e.written), 0, at(second))
					require.True(t, e.verdict == keep || e.delivered || e.lost, "seed %d: judged while it waits", seed)
				}
			}
		}
		for _, e := range events {
			require.True(t, e.verdict == promote || e.verdict == drop && !e.lost, "seed %d: %+v", seed, *e)
		}
	}
}

func TestANodeIsGoneOnlyWhileThisInstanceCanSeeOthers(t *testing.T) {
	var a absences
	observe := func(from, to int, usable ...uint64) {
		for second := from; second <= to; second++ {
			a.observe(usable, at(second), waits.Drained)
		}
	}
	observe(0, 5, 1, 2)
	observe(6, 20, 1)
	assert.Equal(t, []time.Duration{0, 15 * time.Second, 20 * time.Second}, []time.Duration{a.of(1), a.of(2), a.of(3)})

	observe(21, 60)
	observe(61, 62, 1)
	assert.Equal(t, 2*time.Second, a.of(2), "after this instance was cut off")
	observe(100, 101, 1)
	assert.Equal(t, time.Second, a.of(2), "after it was frozen")
}

func TestALinkStopsAtItsWindow(t *testing.T) {
	h := held{copies: map[*copied]struct{}{}}
	for h.ready() > len(h.copies) {
		require.LessOrEqual(t, h.ready(), len(h.copies)+spareReady)
		h.copies[new(copied)], h.bytes = struct{}{}, h.bytes+maxHeld/100
	}
	assert.InDelta(t, 100, len(h.copies), 1)
}
