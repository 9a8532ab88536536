package window

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/roster"
)

const ant, bee = 1, 2

var epoch = time.Unix(1e9, 0)

// keepFor keeps the bundle with an index for ant, some time after the epoch.
func keepFor(s *sender, p presence, index, size int, after time.Duration) {
	s.keep(rangeOf(index), bodyOf(index, size), []target{{ant, p}}, epoch.Add(after))
}

func tickAt(s *sender, p presence, after time.Duration) ([]resend, []loss) {
	return s.tick(epoch.Add(after), func(uint64) presence { return p }, true)
}

func TestResendsSlowDownUntilTheReceiverMakesProgress(t *testing.T) {
	var s sender
	keepFor(&s, live, 0, 1, 0)
	keepFor(&s, live, 1, 1, 0)
	now := time.Duration(0)
	next := func(turn int, pause time.Duration) {
		t.Helper()
		for start := now; ; now += 10 * time.Millisecond {
			require.LessOrEqual(t, now-start, pause*5/4+10*time.Millisecond)
			if resends, _ := tickAt(&s, live, now); len(resends) > 0 {
				require.GreaterOrEqual(t, now-start, pause)
				require.Equal(t, turn, resends[0].turn, "each resend may use another node")
				return
			}
		}
	}

	for turn, pause := range []time.Duration{resendAfter, 2 * tick, 4 * tick, 8 * tick, maxResendPause} {
		next(turn, pause)
	}
	s.acknowledge(ant, numbers.Set{rangeOf(0)}, false, epoch.Add(now))
	next(5, maxResendPause)
	next(6, 2*tick)
}

func TestOneResendIsBoundedInCountAndSize(t *testing.T) {
	for size, want := range map[int]int{1: maxResend, 1 << 20: 8} {
		var s sender
		for i := range want + 1 {
			keepFor(&s, live, i, size, 0)
		}
		resends, _ := tickAt(&s, live, resendAfter)
		require.Len(t, resends, 1)
		assert.Equal(t, want, len(resends[0].bodies))
	}
}

func TestAWithdrawnBundleIsNeitherKeptNorSentAgain(t *testing.T) {
	var s sender
	for i := range 3 {
		keepFor(&s, live, i, 1, 0)
	}
	s.withdraw(rangeOf(1))
	resends, _ := tickAt(&s, live, resendAfter)
	require.Len(t, resends, 1)
	assert.Len(t, resends[0].bodies, 2)

	s.withdraw(rangeOf(0))
	s.withdraw(rangeOf(2))
	assert.Empty(t, s.bundles)
}

func TestNothingIsDroppedForALiveReceiverHoweverMuchIsKept(t *testing.T) {
	var s sender
	keepFor(&s, live, 0, maxKept, 0)
	keepFor(&s, live, 1, maxKept, 0)

	assert.Equal(t, 2, len(s.bundles))
}

func TestAnAbsentReceiverIsKeptExactlyWhatFits(t *testing.T) {
	var s sender
	keepFor(&s, absent, 0, promisedBytes/2-overhead, 0)
	keepFor(&s, absent, 1, promisedBytes/2-overhead, 0)
	assert.Equal(t, 2, len(s.bundles))

	keepFor(&s, absent, 2, 0, 0)
	assert.Equal(t, rangeOf(1), s.bundles[0].Range)
}

func TestNobodyWaitsForAReceiverThatWasAbsentFromTheStart(t *testing.T) {
	var s sender
	keepFor(&s, absent, 0, maxUnacknowledged, 0)

	assert.Zero(t, s.blocker())
}

func TestASenderThatCannotHearCountsNobodyAsSilent(t *testing.T) {
	var s sender
	keepFor(&s, live, 0, maxUnacknowledged, 0)
	s.tick(epoch.Add(time.Hour), func(uint64) presence { return live }, false)
	assert.EqualValues(t, ant, s.blocker())

	tickAt(&s, live, time.Hour+roster.Lease-tick)
	assert.Zero(t, s.blocker())
	s.tick(epoch.Add(2*time.Hour), func(uint64) presence { return live }, false)
	assert.Zero(t, s.blocker(), "a receiver that was silent stays so")
}

func TestALongAbsenceIsReportedOnceAtEachEnd(t *testing.T) {
	var s sender
	keepFor(&s, absent, 0, 1, 0)

	resends, losses := tickAt(&s, absent, promisedAbsence-1)
	assert.Empty(t, resends)
	assert.Empty(t, losses)
	_, losses = tickAt(&s, absent, promisedAbsence)
	assert.Equal(t, []loss{{ant, perBundle}}, losses)
	_, losses = tickAt(&s, absent, roster.LostTTL)
	assert.Empty(t, losses)

	resends, _ = tickAt(&s, live, roster.LostTTL)
	assert.Equal(t, []resend{{to: ant, missed: numbers.Set{rangeOf(0)}}}, resends)
}

func TestAReceiverThatReturnsIsRepairedAtOnce(t *testing.T) {
	var s sender
	keepFor(&s, live, 0, 1, 0)
	tickAt(&s, live, resendAfter)
	tickAt(&s, absent, resendAfter+1)

	resends, _ := tickAt(&s, live, resendAfter+2)
	assert.Len(t, resends, 1)
}

func TestWhatIsSentJustAfterALongAbsenceIsKept(t *testing.T) {
	var s sender
	keepFor(&s, absent, 0, 1, 0)
	tickAt(&s, absent, time.Minute)

	keepFor(&s, live, 1, 1, time.Minute) // No tick has seen the return yet.

	resends, _ := tickAt(&s, live, time.Minute+resendAfter)
	require.Len(t, resends, 1)
	assert.Equal(t, numbers.Set{rangeOf(0)}, resends[0].missed)
	assert.Len(t, resends[0].bodies, 1)
}

func TestAGoodbyeReleasesEverything(t *testing.T) {
	var s sender
	keepFor(&s, live, 0, 1, 0)

	_, losses := tickAt(&s, left, tick)

	assert.Equal(t, []loss{{ant, perBundle}}, losses)
	assert.Empty(t, s.bundles)
	assert.Empty(t, s.receivers)
}

func TestAnAcknowledgedBodyCanBeCollected(t *testing.T) {
	var s sender
	keepFor(&s, live, 0, 1, 0)
	keepFor(&s, live, 1, 1, 0)
	array := s.bundles

	s.acknowledge(ant, numbers.Set{rangeOf(0)}, false, epoch)

	assert.Nil(t, array[0].body)
}
