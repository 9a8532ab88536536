package delivery

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

func TestAFailureAndACrashEachUseAnAttempt(t *testing.T) {
	assert.Equal(t, 1, history{}.attempt())
	assert.Equal(t, 6, history{attempts: 3, crashes: 2}.attempt())
}

func TestABundleIsIsolatedAtItsSecondCrash(t *testing.T) {
	assert.False(t, history{crashes: 1}.mustIsolate())
	assert.True(t, history{crashes: 2}.mustIsolate())
	assert.False(t, history{crashes: 2, isolated: true}.mustIsolate(), "it travels alone already")
	assert.False(t, history{crashes: 2, oversize: true}.mustIsolate(), "it fits in no bundle")
}

func TestOnlyAMessageThatCrashesAloneIsPoison(t *testing.T) {
	for _, tc := range []struct {
		history
		maxAttempts int
		poison      bool
	}{
		{history{crashes: 9}, 1, false},
		{history{crashes: 2, isolated: true}, 10, false},
		{history{crashes: 3, isolated: true}, 10, true},
		{history{attempts: 9, crashes: 1, isolated: true}, 1, false},
		{history{attempts: 8, crashes: 2, isolated: true}, 10, true},
		{history{attempts: 7, crashes: 2, isolated: true}, 10, false},
		{history{crashes: 9, oversize: true}, 10, false},
		{history{crashes: 10, oversize: true}, 10, true},
	} {
		assert.Equal(t, tc.poison, tc.isPoison(tc.maxAttempts), "%+v", tc)
	}
}

func TestRetryDelaysDoubleUntilTheAttemptsAreUsedUp(t *testing.T) {
	o, failure := Options{Attempts: 12, Backoff: time.Second}, errors.New("failure")
	for attempt, want := range map[int]time.Duration{1: time.Second, 3: 4 * time.Second, 11: maxBackoff} {
		delay, ok := o.retryDelay(attempt, failure)
		require.True(t, ok)
		assert.GreaterOrEqual(t, delay, want)
		assert.LessOrEqual(t, delay, want+want/4)
	}
	_, ok := o.retryDelay(12, failure)
	assert.False(t, ok, "after the last attempt")
	_, ok = o.retryDelay(1, fmt.Errorf("wrapped: %w", Permanent{failure}))
	assert.False(t, ok, "after a permanent error")
}

// A limitedBroker knows only its size limit.
type limitedBroker struct {
	Broker
	limit int
}

func (b limitedBroker) MaxMessage() int { return b.limit }

func TestADeadLettersReasonIsCutToFit(t *testing.T) {
	e := wire.Envelope{ID: "id", Payload: make([]byte, 700)}
	b := wire.Bundle{Header: wire.Header{Token: 1, Hops: 4, Due: 5}, Records: [][]byte{e.Record()}}

	engine := &Engine{Config: Config{Broker: limitedBroker{limit: 1000}}, letters: numbers.NewCounter()}
	b.Numbers, b.Doubtful = numbers.NewCounter().Next(1), true

	body := engine.encodeDeadLetters(b, 3, errors.New(strings.Repeat("é", 5000)))

	assert.LessOrEqual(t, len(body), 1000)
	letter, err := wire.Decode(body)
	require.NoError(t, err)
	assert.Equal(t, b.Records, letter.Records)
	assert.Equal(t, []int{3, 0, 0}, []int{letter.Failures, letter.Hops, int(letter.Due)})
	assert.True(t, utf8.ValidString(letter.Reason) && strings.HasPrefix(letter.Reason, "ééé"), letter.Reason)
	assert.NotContains(t, []uint64{0, b.Numbers.Sequence}, letter.Numbers.Sequence, "a dead letter takes a new number")
	assert.False(t, letter.Doubtful)
}
