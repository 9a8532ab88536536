package ops

import (
	"testing"
	"time"

	"github.com/nsqio/go-nsq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

type noLink struct{}

func (noLink) OnFinish(*nsq.Message)                       {}
func (noLink) OnRequeue(*nsq.Message, time.Duration, bool) {}
func (noLink) OnTouch(*nsq.Message)                        {}

// letter returns a dead letter with the numbers from first up to end.
func letter(first, end uint64) deadLetter {
	var h wire.Header
	h.Numbers = numbers.List{Sequence: 9, Set: numbers.Set{{First: first, End: end}}}
	envelopes := make([]wire.Envelope, end-first)
	for i := range envelopes {
		envelopes[i].ID = string(rune('0' + first + uint64(i)))
	}
	return deadLetter{&nsq.Message{Body: bundle(h, envelopes...), Timestamp: 1, Delegate: noLink{}}}
}

// copyOf turns a letter into the copy of one on node 1, which had started at 100.
func copyOf(l deadLetter) deadLetter {
	l.Body = wire.Original{Node: 1, Started: 100}.Append(l.Body)
	return l
}

// recording returns a union that appends the IDs of its letters to ids.
func recording(ids *string, remove bool) *union {
	return newUnion(Selection{}, func(letters []deadLetter) error {
		for _, l := range letters {
			for _, m := range unpack(l.Message) {
				*ids += m.ID
			}
			if remove {
				l.Finish()
			}
		}
		return nil
	})
}

func TestACopyCountsOnlyIfItsOriginalMayBeLost(t *testing.T) {
	for name, c := range map[string]struct {
		origins map[uint64]origin
		want    string
		removed bool
	}{
		"not connected":            {nil, "12", false},
		"restarted":                {map[uint64]origin{1: {Record: broker.Record{Started: 101}, known: true}}, "12", false},
		"damaged":                  {map[uint64]origin{1: {Record: broker.Record{Started: 100, Damaged: true}, known: true}}, "12", false},
		"held by another reader":   {map[uint64]origin{1: {Record: broker.Record{Started: 101}, busy: true}}, "1", false},
		"read or removed":          {map[uint64]origin{1: {Record: broker.Record{Started: 100}, known: true}}, "1", true},
		"perhaps among the unseen": {map[uint64]origin{1: {Record: broker.Record{Started: 100}}}, "1", false},
	} {
		var ids string
		u := recording(&ids, false)
		u.origins = c.origins
		paired, alone := copyOf(letter(1, 2)), copyOf(letter(2, 3))
		require.NoError(t, u.takeOriginals([]deadLetter{letter(1, 2)}))
		require.NoError(t, u.takeCopies([]deadLetter{paired, alone, copyOf(letter(2, 3))}, 2))
		assert.Equal(t, c.want, ids, name)
		assert.False(t, paired.HasResponded(), name)
		assert.Equal(t, c.removed, alone.HasResponded(), name)
	}
}

func TestRepeatsAreVisitedOnceAndRemovedWithTheirLetter(t *testing.T) {
	var ids string
	u := recording(&ids, true)
	originals := []deadLetter{letter(2, 4), letter(2, 4), letter(1, 5)}
	late, lateAlone := copyOf(letter(2, 4)), copyOf(letter(7, 8))
	require.NoError(t, u.takeOriginals(originals))
	require.NoError(t, u.takeCopies([]deadLetter{late, lateAlone}, 1))
	assert.Equal(t, "2314", ids)
	for _, l := range append(originals, late) {
		assert.True(t, l.HasResponded())
	}
	assert.False(t, lateAlone.HasResponded(), "it came after the cutoff")
	assert.Equal(t, 2, u.removed.countNotIn(u.copied))
}
