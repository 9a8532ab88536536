package window

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

func everything(*receipt) bool { return true }

func list(ranges ...numbers.Range) numbers.List {
	return numbers.List{Sequence: sequenceID, Set: ranges}
}

// take gives a recipient the bundle with an index, and reports whether to answer now.
func take(r *recipient, index, size int, credit *Credit) bool {
	r.hold(list(rangeOf(index)))
	return r.arrived(ant, list(rangeOf(index)), size, credit)
}

func answer(t *testing.T, r *recipient) wire.Control {
	t.Helper()
	controls := r.acknowledgements(everything)[ant]
	require.Len(t, controls, 1)
	return controls[0]
}

func TestALaterAcknowledgementMakesUpForALostOne(t *testing.T) {
	r := newRecipient()
	take(&r, 0, 1, nil)
	answer(t, &r)
	take(&r, 1, 1, nil)

	assert.Empty(t, r.acknowledgements(func(rc *receipt) bool { return rc.sender == bee }))
	assert.Equal(t, numbers.Set{{First: 1, End: rangeOf(1).End}}, answer(t, &r).Numbers[0].Set)
	assert.Empty(t, r.acknowledgements(everything))
}

func TestOnlyManyBytesAreAcknowledgedAtOnce(t *testing.T) {
	r, credit := newRecipient(), new(Credit)
	credit.Use(MaxHeld) // The receipt then outlives its acknowledgement.

	assert.False(t, take(&r, 0, acknowledgeAfter/2, credit))
	assert.True(t, take(&r, 1, acknowledgeAfter/2, credit))
	answer(t, &r)
	assert.False(t, take(&r, 2, 1, credit))
}

func TestAFullRecipientSaysSoUntilItHasRoom(t *testing.T) {
	r, credit := newRecipient(), new(Credit)
	credit.Use(MaxHeld)
	take(&r, 0, 1, credit)

	assert.True(t, answer(t, &r).Busy)
	assert.True(t, answer(t, &r).Busy)
	credit.Use(-1)
	assert.False(t, answer(t, &r).Busy)
	assert.Empty(t, r.receipts)
}

func TestNewsOfMissedBundlesDoesNotHideThatThereIsNoRoom(t *testing.T) {
	r, credit := newRecipient(), new(Credit)
	credit.Use(MaxHeld)
	take(&r, 1, 1, credit)
	take(&r, 0, 0, nil) // A Missed control comes without a credit.

	assert.True(t, answer(t, &r).Busy)
}

func TestACreditIsOverdrawnAtTwiceItsLimit(t *testing.T) {
	var credit Credit
	credit.Use(2*MaxHeld - 1)
	assert.False(t, credit.Overdrawn())
	credit.Use(1)
	assert.True(t, credit.Overdrawn())
}

func TestScatteredNumbersAreAcknowledgedInSmallControls(t *testing.T) {
	r := newRecipient()
	for i := range 2*maxRanges + 1 {
		take(&r, 2*i, 1, nil)
	}

	var named numbers.Set
	for _, c := range r.acknowledgements(everything)[ant] {
		assert.LessOrEqual(t, len(c.Numbers[0].Set), maxRanges)
		named.Add(c.Numbers[0].Set...)
	}
	assert.Equal(t, r.held.Of(sequenceID), named)
}
