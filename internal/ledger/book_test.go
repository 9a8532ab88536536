package ledger

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/numbers"
)

var (
	epoch = time.Unix(1e9, 0)
	later = epoch.Add(askAgainAfter)
	run   = list(1, 1, 5)

	waits = outcome[string]{to: "copy", waiting: true}
	wins  = outcome[string]{to: "copy", won: run.Set}
)

func list(sequence, first, end uint64) numbers.List {
	return numbers.List{Sequence: sequence, Set: numbers.Set{{First: first, End: end}}}
}

// joiner returns a book that knows some siblings, and has not yet heard from them.
func joiner(token uint64, siblings ...uint64) *book[string] {
	b := newBook[string](token)
	b.room = 64
	b.setSiblings(siblings)
	return b
}

// pair returns the books with the tokens 1 and 2, which have greeted each other.
func pair() (low, high *book[string]) {
	low, high = joiner(1, 2), joiner(2, 1)
	low.greet()
	high.greet()
	exchange(low, high)
	return low, high
}

// pass delivers the controls that one book has for another.
func pass(from, to *book[string]) {
	from.messages = slices.DeleteFunc(from.messages, func(m message) bool {
		if m.to == to.self {
			to.receive(from.self, &m.Control, epoch)
		}
		return m.to == to.self
	})
}

// exchange delivers the controls between two books, and the answers to them.
func exchange(a, b *book[string]) {
	pass(a, b)
	pass(b, a)
	pass(a, b)
}

func requireOutcomes(t *testing.T, b *book[string], want ...outcome[string]) {
	t.Helper()
	for i := range b.outcomes {
		if len(b.outcomes[i].won) == 0 {
			b.outcomes[i].won = nil
		}
	}
	require.Equal(t, want, b.outcomes)
	b.outcomes = nil
}

func TestAnOriginalCostsNoMessageAndIsTakenOnce(t *testing.T) {
	b, _ := pair()
	require.True(t, b.take(run))
	assert.False(t, b.take(run), "it is held")
	b.release(run)
	require.True(t, b.take(run))
	b.finish(run)
	assert.False(t, b.take(run), "it is finished")
	assert.Empty(t, b.messages)
}

func TestTheLowerTokenWinsWhicheverClaimArrivesFirst(t *testing.T) {
	for _, lowFirst := range []bool{true, false} {
		low, high := pair()
		low.claim("copy", run, epoch)
		high.claim("copy", run, epoch)
		if lowFirst {
			pass(low, high)
		}
		exchange(high, low)
		requireOutcomes(t, low, wins)
		requireOutcomes(t, high, waits)
	}
}

func TestClaimsToOtherNumbersDoNotMeet(t *testing.T) {
	for _, other := range []numbers.List{list(1, 5, 6), list(2, 1, 5)} {
		low, high := pair()
		low.claim("other", other, epoch)
		high.claim("copy", run, epoch)
		exchange(high, low)
		requireOutcomes(t, high, wins)
	}
}

func TestACopyWaitsForItsHolderAndRunsWhatThatHasReleased(t *testing.T) {
	a, b := pair()
	require.True(t, b.take(run))
	for a.claim("copy", run, epoch); len(a.messages) > 0; {
		exchange(a, b)
	}
	requireOutcomes(t, a, waits)
	a.advanceAll(later.Add(-1))
	require.Empty(t, a.messages, "it is too early to ask again")
	require.Empty(t, a.byRound, "a claim that waits stands in the way of no other")

	b.finish(list(1, 1, 3))
	b.release(list(1, 3, 5))
	a.advanceAll(later)
	exchange(a, b)
	requireOutcomes(t, a, outcome[string]{to: "copy", won: list(1, 3, 5).Set})
}

func TestAClaimantIsToldOnlyOnceThatItWaits(t *testing.T) {
	b := joiner(1)
	require.True(t, b.take(run))
	b.claim("copy", run, epoch)
	b.advanceAll(later)
	requireOutcomes(t, b, waits)
}

func TestACopyRunsWhenItsHolderDies(t *testing.T) {
	a, b := pair()
	require.True(t, b.take(run))
	a.claim("copy", run, epoch)
	exchange(a, b)
	a.setSiblings(nil)
	a.advanceAll(later)
	requireOutcomes(t, a, waits, wins)
}

func TestAClaimAsksAgainOnlyThoseThatHaveNotAnswered(t *testing.T) {
	a, b := joiner(1, 2, 3), joiner(2, 1, 3)
	a.claim("copy", run, epoch)
	exchange(a, b)
	require.Len(t, a.messages, 1)
	a.messages = nil
	a.advanceAll(later)
	require.Len(t, a.messages, 1)
	assert.EqualValues(t, 3, a.messages[0].to)
}

func TestAReportOutlivesItsSender(t *testing.T) {
	a, b := pair()
	b.finish(run)
	b.report()
	pass(b, a)
	b.report()
	assert.Empty(t, b.messages, "nothing is reported twice")
	a.setSiblings(nil)
	a.claim("copy", run, epoch)
	requireOutcomes(t, a, outcome[string]{to: "copy"})
}

func TestDerivedNumbersAreToldOnlyToThoseWhoAsk(t *testing.T) {
	a, b := pair()
	plain := numbers.Derive([]byte("id"), 1)
	b.finish(plain)
	b.report()
	require.Empty(t, b.messages)
	a.claim("copy", plain, epoch)
	exchange(a, b)
	requireOutcomes(t, a, outcome[string]{to: "copy"})
}

func TestAWithdrawnClaimKeepsWhatIsUnfinished(t *testing.T) {
	a, b := pair()
	a.claim("copy", run, epoch)
	b.finish(list(1, 1, 3))
	b.report()
	pass(b, a)
	rest, ok := a.withdraw("copy")
	require.True(t, ok)
	assert.Equal(t, list(1, 3, 5).Set, rest)
	_, ok = a.withdraw("copy")
	assert.False(t, ok)
}

func TestALongReportIsCutIntoControlsThatFit(t *testing.T) {
	a, b := pair()
	a.room = 3
	for n := range uint64(10) {
		a.finish(list(1+n/8, 1+2*n, 2+2*n))
	}
	a.report()
	for _, m := range a.messages {
		ranges := 0
		for _, l := range m.Numbers {
			ranges += len(l.Set)
		}
		assert.LessOrEqual(t, ranges, a.room)
	}
	pass(a, b)
	assert.ElementsMatch(t, slices.Collect(a.finished.All()), slices.Collect(b.finished.All()))
}
