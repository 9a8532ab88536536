package ledger

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAJoinerTakesNothingUntilItKnowsWhatIsContested(t *testing.T) {
	old, young := joiner(1), joiner(2, 1)
	young.greet()
	exchange(young, old)
	old.claim("copy", run, epoch)
	require.False(t, young.take(list(2, 1, 2)), "its sibling does not know it yet")

	old.setSiblings([]uint64{2})
	old.messages = nil
	young.greet()
	exchange(young, old)
	assert.False(t, young.take(run))
	assert.True(t, young.take(list(2, 1, 2)))
}

func TestAJoinerWinsNoClaimWhileASiblingWouldNotAskIt(t *testing.T) {
	old, young := joiner(1), joiner(2, 1)
	young.claim("copy", run, epoch)
	exchange(young, old)
	old.claim("copy", run, epoch)
	requireOutcomes(t, old, wins)
	requireOutcomes(t, young)
}

func TestALeaverThatNeverKnewAJoinerMakesItAskTheOthersAgain(t *testing.T) {
	leaver, stayer := pair()
	young := joiner(3, 1, 2)
	stayer.setSiblings([]uint64{1, 3})
	young.greet()
	young.claim("copy", list(2, 1, 2), epoch)
	pass(young, stayer)
	earlyAnswers := slices.Clone(stayer.messages)
	pass(stayer, young)

	require.True(t, leaver.take(list(2, 1, 2)))
	leaver.finish(list(2, 1, 2))
	leaver.claim("copy", run, epoch)
	exchange(leaver, stayer)
	leaver.finish(run)
	leaver.reportAll(2)
	pass(leaver, stayer)

	young.setSiblings([]uint64{2})
	stayer.messages = earlyAnswers
	pass(stayer, young)
	require.False(t, young.take(run))
	young.greet()
	young.advanceAll(later)
	exchange(young, stayer)
	requireOutcomes(t, young, outcome[string]{to: "copy"})
	assert.False(t, young.take(run))
	assert.True(t, young.take(list(3, 1, 2)))
}

func TestWhatIsContestedOutlivesTheReplicasThatSawTheClaim(t *testing.T) {
	first, second := joiner(1), joiner(2, 1)
	first.claim("copy", run, epoch)
	first.finish(run)
	first.setSiblings([]uint64{2})
	pass(first, second)

	third := joiner(3, 2)
	second.setSiblings([]uint64{3})
	second.messages = nil // the answer to the greeting overtakes the report
	third.greet()
	exchange(third, second)
	assert.False(t, third.take(run))
}
