package ledger

import (
	"iter"
	"maps"
	"slices"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

// These bound the ranges that a replica remembers. See [numbers.NewRecent].
const maxFinished, maxContested = 32 << 10, 4 << 10

// A book is what one replica knows of its service's envelopes. It has no lock, clock
// or I/O of its own. C identifies a delivery that has made a claim.
type book[C comparable] struct {
	self uint64
	room int // how many ranges fit in one control

	finished   *numbers.Recent // by any replica
	contested  *numbers.Recent // claimed by any replica, so another copy may yet arrive
	held       map[uint64]numbers.Set
	unreported map[uint64]numbers.Set // finished here, and not yet told to the siblings

	// siblings maps each other replica to whether it has said what is contested.
	siblings map[uint64]bool
	unsynced int    // how many have not
	greeting uint64 // the Round of the Hello whose answers count, from 1

	claims  map[C]*claim[C]
	byRound map[uint64]*claim[C]
	rounds  uint64 // how many have begun

	effects[C]
}

// effects is what the owner of a book has yet to do.
type effects[C comparable] struct {
	messages []message
	outcomes []outcome[C]
}

type message struct {
	to uint64
	wire.Control
}

func newBook[C comparable](self uint64) *book[C] {
	return &book[C]{
		self: self, room: 1, greeting: 1, finished: numbers.NewRecent(maxFinished), contested: numbers.NewRecent(maxContested),
		held: map[uint64]numbers.Set{}, unreported: map[uint64]numbers.Set{}, siblings: map[uint64]bool{},
		claims: map[C]*claim[C]{}, byRound: map[uint64]*claim[C]{},
	}
}

// take holds the numbers of a delivery that is not doubtful in itself. It reports
// false if they may have another copy after all, and so need a claim.
func (b *book[C]) take(l numbers.List) bool {
	if b.unsynced > 0 || l.Set.Overlaps(b.contested.Of(l.Sequence)) ||
		l.Set.Overlaps(b.finished.Of(l.Sequence)) || l.Set.Overlaps(b.held[l.Sequence]) {
		return false
	}
	add(b.held, l)
	return true
}

func add(sets map[uint64]numbers.Set, l numbers.List) {
	set := sets[l.Sequence]
	set.Add(l.Set...)
	sets[l.Sequence] = set
}

// release gives up held numbers, which some replica has yet to run.
func (b *book[C]) release(l numbers.List) {
	set := b.held[l.Sequence]
	if set.Remove(l.Set...); len(set) == 0 {
		delete(b.held, l.Sequence)
	} else {
		b.held[l.Sequence] = set
	}
}

// finish records that held numbers need never run again.
func (b *book[C]) finish(l numbers.List) {
	b.finishQuietly(l)
	// Derived numbers do not form ranges, so siblings learn of them only by asking.
	if len(b.siblings) > 0 && !l.IsDerived() {
		add(b.unreported, l)
	}
}

// finishQuietly is finish, but the siblings hear of it only by asking, or when this
// replica leaves.
func (b *book[C]) finishQuietly(l numbers.List) {
	b.release(l)
	b.finished.Add(l)
}

// report tells the siblings what this replica has finished since the last time.
func (b *book[C]) report() {
	var lists []numbers.List
	for sequence, set := range b.unreported {
		lists = append(lists, numbers.List{Sequence: sequence, Set: set})
	}
	clear(b.unreported)
	b.sendFinished(slices.Values(lists), slices.Collect(maps.Keys(b.siblings)))
}

// reportAll tells some siblings all that is known to be finished. It adds what is
// contested, which they must pass on even if this replica never answers their Hello.
func (b *book[C]) reportAll(tokens ...uint64) {
	if len(tokens) > 0 {
		b.sendFinished(b.finished.All(), tokens)
	}
	for _, token := range tokens {
		b.sendContested(token, 0)
	}
}

func (b *book[C]) sendFinished(lists iter.Seq[numbers.List], tokens []uint64) {
	for _, group := range b.pack(lists) {
		for _, token := range tokens {
			b.send(token, wire.Control{Verb: wire.Finished, Numbers: group})
		}
	}
}

// pack cuts lists into groups that each fit in one control.
func (b *book[C]) pack(lists iter.Seq[numbers.List]) (groups [][]numbers.List) {
	used := b.room
	for l := range lists {
		for set := range slices.Chunk(l.Set, b.room) {
			if used += len(set); used > b.room {
				groups, used = append(groups, nil), len(set)
			}
			groups[len(groups)-1] = append(groups[len(groups)-1], numbers.List{Sequence: l.Sequence, Set: set})
		}
	}
	return groups
}

func (b *book[C]) send(to uint64, c wire.Control) { b.messages = append(b.messages, message{to, c}) }

// setSiblings takes the tokens of the other live replicas.
func (b *book[C]) setSiblings(tokens []uint64) {
	before, greetAgain := len(b.siblings), false
	for token, synced := range b.siblings {
		if !slices.Contains(tokens, token) {
			delete(b.siblings, token)
			greetAgain = greetAgain || !synced
		}
	}
	if greetAgain {
		// The leaver may not have known this replica. Then its claims have reached only
		// the others, perhaps after their answers.
		b.greeting++
		for token := range b.siblings {
			b.siblings[token] = false
		}
	}
	if len(b.siblings) < before {
		// What the leaver has finished may have reached the others after their answers.
		for _, c := range b.claims {
			b.endRound(c)
		}
	}
	b.unsynced = 0
	for _, token := range tokens {
		if _, known := b.siblings[token]; !known {
			b.siblings[token] = false
			b.reportAll(token)
		}
		if !b.siblings[token] {
			b.unsynced++
		}
	}
}

// greet asks each sibling what is contested, unless it has answered that. Claims that a
// sibling made before it knew of this replica have not arrived here.
func (b *book[C]) greet() {
	for token, synced := range b.siblings {
		if !synced {
			b.send(token, wire.Control{Verb: wire.Hello, Round: b.greeting})
		}
	}
}

// sendContested sends the most recent contested numbers that fit. The round is that of
// the Hello which it answers, or 0.
func (b *book[C]) sendContested(to, round uint64) {
	answer := wire.Control{Verb: wire.Contested, Round: round}
	if groups := b.pack(b.contested.All()); len(groups) > 0 {
		answer.Numbers = groups[0]
	}
	if round != 0 || len(answer.Numbers) > 0 {
		b.send(to, answer)
	}
}

// synced takes what a sibling says is contested.
func (b *book[C]) synced(by, round uint64, contested []numbers.List) {
	for _, l := range contested {
		b.contested.Add(l)
	}
	if synced, known := b.siblings[by]; known && !synced && round == b.greeting {
		b.siblings[by] = true
		b.unsynced--
	}
}
