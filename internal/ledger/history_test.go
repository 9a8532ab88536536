package ledger

import (
	"flag"
	"math/rand/v2"
	"slices"
	"testing"
)

var histories = flag.Uint64("histories", 3000, "how many seeded histories each test of the ledger plays")

func TestNoEnvelopeIsLostOrRunsTwiceInAnyHistory(t *testing.T) {
	for seed := range *histories {
		play(t, seed, false)
	}
}

func TestForgettingNeverLosesAnEnvelope(t *testing.T) {
	for seed := range *histories / 3 {
		play(t, seed, true)
	}
}

const maxReplicas, maxNumber, steps = 4, 15, 200

// play runs one history: a time of faults, and then a calm in which all must end.
func play(t *testing.T, seed uint64, forgetful bool) {
	w := &world{Rand: rand.New(rand.NewPCG(seed, 0)), t: t, forgetful: forgetful, now: epoch}
	w.log("seed", seed)
	w.tokens = w.Perm(32)
	for range 1 + w.IntN(3) {
		w.join()
	}
	next, loss := [3]uint64{1, 1, 1}, 0.3*w.Float64()

	// Each history has weights of its own, so that in some a kind of step is rare.
	var choices []func(*replica)
	for _, kind := range []struct {
		weight int
		step   func(*replica)
	}{
		{4, func(*replica) { w.publish(&next) }},
		{10, w.deliver},
		{8, func(r *replica) { w.settle(r, 0.7) }},
		{1, w.withdraw},
		{40, func(*replica) { w.transmit(loss) }},
		{6, w.learn},
		{6, func(r *replica) {
			w.now = w.now.Add(askAgainAfter / 2)
			w.tick(r)
		}},
		{4, w.churn},
		{3, func(r *replica) {
			if r.leaving {
				w.depart(r)
			}
		}},
	} {
		for range 1 + w.IntN(2*kind.weight) {
			choices = append(choices, kind.step)
		}
	}
	for range steps {
		choices[w.IntN(len(choices))](w.live[w.IntN(len(w.live))])
	}
	w.calm()
}

// publish adds the next run of some sequence to the channel: its original, and
// doubtful copies of its ends.
func (w *world) publish(next *[3]uint64) {
	i := w.IntN(len(next))
	first, end := next[i], min(next[i]+1+w.Uint64N(3), maxNumber)
	if next[i] = end; first == end {
		return
	}
	original := list(uint64(i+1), first, end)
	w.published |= maskOf(original)
	w.channel = append(w.channel, &delivery{List: original})
	for range w.IntN(4) {
		w.channel = append(w.channel, &delivery{list(original.Sequence, first+w.Uint64N(end-first), end), true})
	}
}

func (w *world) churn(r *replica) {
	switch n := w.IntN(8); {
	case len(w.tokens) <= maxReplicas+1: // the calm may need some
	case n < 4 && len(w.live) < maxReplicas:
		w.join()
	case n == 4:
		w.crash(r)
	case n > 4 && !r.leaving:
		w.leave(r)
	}
}

// calm ends the faults, and requires that every claim ends and every number is finished.
func (w *world) calm() {
	w.log("calm")
	for range 40 {
		w.now = w.now.Add(askAgainAfter)
		for _, r := range slices.Clone(w.live) {
			if r.leaving {
				w.depart(r)
			}
		}
		for _, r := range w.live {
			w.learn(r)
			w.tick(r)
		}
		for len(w.channel) > 0 && slices.ContainsFunc(w.live, func(r *replica) bool { return !r.leaving }) {
			w.deliver(w.live[w.IntN(len(w.live))])
		}
		for len(w.network) > 0 {
			w.transmit(0)
		}
		busy := len(w.channel) > 0
		for _, r := range w.live {
			for len(r.holding) > 0 {
				w.settle(r, 1)
			}
			busy = busy || len(r.claiming) > 0 || r.leaving || r.unsynced > 0
		}
		if !busy {
			w.check(w.finished == w.published, "a number was never finished")
			for _, r := range w.live {
				w.check(len(r.claims)+len(r.byRound)+len(r.held) == 0, "a book keeps what has ended")
			}
			return
		}
	}
	w.check(false, "a claim or a greeting never ends")
}
