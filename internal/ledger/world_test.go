package ledger

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

// A mask is the model's set of numbers. It has 16 bits for each sequence.
type mask uint64

func maskOf(l numbers.List) (m mask) {
	for _, r := range l.Set {
		m |= 1<<r.End - 1<<r.First
	}
	return m << (16 * (l.Sequence - 1))
}

// A delivery is one copy of some envelopes.
type delivery struct {
	numbers.List
	doubtful bool
}

// A replica is a book, and what the model knows of its owner.
type replica struct {
	*book[*delivery]
	claiming, holding []*delivery
	leaving           bool
	// vouches is what it has finished, or has taken over from a graceful leaver. Those
	// numbers must not run again while it lives.
	vouches mask
	// passed is what it vouched for when it last told each sibling all that it knows.
	passed map[uint64]mask
}

// A packet is a control on its way.
type packet struct {
	from uint64
	message
}

// reliable reports whether the packet is part of a report, which is never lost.
func (p packet) reliable() bool {
	return p.Verb == wire.Finished || p.Verb == wire.Contested && p.Round == 0
}

// A world is the replicas of one service, their channel and their network. It checks
// the invariants whenever a replica starts or drops an envelope.
type world struct {
	*rand.Rand
	t         *testing.T
	forgetful bool // the books have tiny limits, so envelopes may run again
	now       time.Time
	tokens    []int // those that no replica has had
	live      []*replica
	channel   []*delivery
	network   []packet
	published mask
	finished  mask // by any replica, dead or alive
	trace     [][]any
}

func (w *world) log(words ...any) { w.trace = append(w.trace, words) }

// check fails with the whole history. A book ranges over maps, so the same seed may
// take another course in the next run.
func (w *world) check(ok bool, complaint string) {
	if ok {
		return
	}
	var history strings.Builder
	for _, words := range w.trace {
		fmt.Fprintln(&history, words...)
	}
	require.FailNow(w.t, complaint, history.String())
}

// takeOne removes a random element.
func takeOne[E any](w *world, s *[]E) E {
	i := w.IntN(len(*s))
	e := (*s)[i]
	*s = slices.Delete(*s, i, i+1)
	return e
}

func (w *world) replica(token uint64) *replica {
	if i := slices.IndexFunc(w.live, func(r *replica) bool { return r.self == token }); i >= 0 {
		return w.live[i]
	}
	return nil
}

// apply does what a book has asked for.
func (w *world) apply(r *replica) {
	slices.SortStableFunc(r.messages, func(a, b message) int { return cmp.Compare(a.to, b.to) })
	for _, m := range r.messages {
		w.network = append(w.network, packet{r.self, m})
	}
	for _, o := range r.outcomes {
		i := slices.Index(r.claiming, o.to)
		w.check(i >= 0, "a claim that is over has an outcome")
		if !o.waiting {
			r.claiming = slices.Delete(r.claiming, i, i+1)
			w.narrow(o.to, o.won)
			w.start(r, o.to)
		}
	}
	r.effects = effects[*delivery]{}
}

// narrow drops all but some numbers of a delivery.
func (w *world) narrow(d *delivery, rest numbers.Set) {
	before := maskOf(d.List)
	d.Set = rest
	w.check(maskOf(d.List)&^before == 0, "a claim has gained numbers")
	w.check(before&^maskOf(d.List)&^w.finished == 0, "a number that nobody has finished is dropped")
}

func (w *world) start(r *replica, d *delivery) {
	if len(d.Set) == 0 {
		return
	}
	w.log(r.self, "starts", *d)
	for _, other := range w.live {
		w.check(w.forgetful || other.vouches&maskOf(d.List) == 0, "a finished number runs again")
		for _, held := range other.holding {
			w.check(w.forgetful && other != r || maskOf(held.List)&maskOf(d.List) == 0, "a number is held twice")
		}
	}
	r.holding = append(r.holding, d)
}

func (w *world) join() {
	r := &replica{book: newBook[*delivery](uint64(1 + takeOne(w, &w.tokens))), passed: map[uint64]mask{}}
	if r.room = 64; w.forgetful {
		r.room, r.finished, r.contested = 1+w.IntN(2), numbers.NewRecent(1+w.IntN(4)), numbers.NewRecent(1+w.IntN(4))
	}
	w.log(r.self, "joins")
	w.live = append(w.live, r)
	w.learn(r)
}

// learn brings a replica's roster up to date.
func (w *world) learn(r *replica) {
	var tokens []uint64
	for _, other := range w.live {
		if other == r {
			continue
		}
		if _, known := r.siblings[other.self]; !known {
			r.passed[other.self] = r.vouches
		}
		tokens = append(tokens, other.self)
	}
	w.log(r.self, "knows", tokens)
	r.setSiblings(tokens)
	w.apply(r)
}

func (w *world) deliver(r *replica) {
	if r.leaving || len(w.channel) == 0 {
		return
	}
	d := takeOne(w, &w.channel)
	if !d.doubtful && r.take(d.List) {
		w.start(r, d)
		return
	}
	w.log(r.self, "claims", *d)
	d.doubtful, r.claiming = true, append(r.claiming, d)
	r.claim(d, d.List, w.now)
	w.apply(r)
}

// settle finishes each number of a held delivery with a chance, and hands back the rest.
func (w *world) settle(r *replica, chance float64) {
	if len(r.holding) == 0 {
		return
	}
	d := takeOne(w, &r.holding)
	done := numbers.List{Sequence: d.Sequence}
	for i := range d.Set.Len() {
		if n := d.Set.At(i); w.Float64() < chance {
			done.Set.Add(numbers.Range{First: n, End: n + 1})
		}
	}
	d.Set = d.Set.Subtract(done.Set)
	w.log(r.self, "finishes", done, "and releases", d.Set)
	r.finish(done)
	r.release(d.List)
	r.vouches, w.finished = r.vouches|maskOf(done), w.finished|maskOf(done)
	w.handBack(d)
}

func (w *world) handBack(d *delivery) {
	if len(d.Set) > 0 {
		w.channel = append(w.channel, &delivery{d.List, d.doubtful})
	}
}

func (w *world) withdraw(r *replica) {
	if len(r.claiming) == 0 {
		return
	}
	d := takeOne(w, &r.claiming)
	w.log(r.self, "withdraws", *d)
	rest, ok := r.withdraw(d)
	w.check(ok, "a claim has ended without an outcome")
	w.narrow(d, rest)
	w.handBack(d)
}

// transmit takes any packet off the network, and loses or repeats it with a chance.
func (w *world) transmit(chance float64) {
	if len(w.network) == 0 {
		return
	}
	p := takeOne(w, &w.network)
	to := w.replica(p.to)
	if to == nil || (!p.reliable() || w.replica(p.from) == nil) && w.Float64() < chance {
		return
	}
	if w.Float64() < chance {
		w.network = append(w.network, p)
	}
	var c wire.Control
	w.check(c.Decode(p.Record()) == nil, "a control cannot be decoded")
	w.log(p.to, "gets from", p.from, c)
	to.receive(p.from, &c, w.now)
	w.apply(to)
}

// tick does what a Ledger does on its timer.
func (w *world) tick(r *replica) {
	r.advanceAll(w.now)
	r.report()
	r.greet()
	w.apply(r)
}

// leave begins a graceful leave.
func (w *world) leave(r *replica) {
	for len(r.claiming)+len(r.holding) > 0 {
		w.withdraw(r)
		w.settle(r, 0.7)
	}
	w.log(r.self, "is leaving")
	r.leaving = true
	for token := range r.siblings {
		r.passed[token] = r.vouches
		r.reportAll(token)
	}
	w.apply(r)
}

// depart ends a graceful leave, unless a report is still on its way.
func (w *world) depart(r *replica) {
	if slices.ContainsFunc(w.network, func(p packet) bool { return p.from == r.self && p.reliable() }) {
		return
	}
	for _, other := range w.live {
		other.vouches |= r.passed[other.self]
	}
	w.log(r.self, "has left")
	w.remove(r)
}

// crash has nsqd deliver again all that a replica had.
func (w *world) crash(r *replica) {
	w.log(r.self, "crashes")
	for _, d := range slices.Concat(r.claiming, r.holding) {
		d.doubtful = true
		w.handBack(d)
	}
	w.remove(r)
}

func (w *world) remove(r *replica) {
	if w.live = slices.DeleteFunc(w.live, func(other *replica) bool { return other == r }); len(w.live) == 0 {
		w.join()
	}
}
