package faults

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sort"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

const maxMessage = 4096

var smallMessages = fmt.Sprint("--max-msg-size=", maxMessage)

func failAtLength(context.Context, colony.Message) ([]byte, error) {
	return nil, errors.New(strings.Repeat("é", maxMessage))
}

func TestTheLargestMessageCanBeRetriedAndGivenUp(t *testing.T) {
	each(t, bothCasts, func(t *testing.T, opts []colony.Option) {
		w := newWorld(t, 1, smallMessages)
		name, contentType := strings.Repeat("service", 50), strings.Repeat("type", 100)
		w.open(name).handle(contentType, failAtLength, append(opts, colony.Retry(3, soon))...)
		sender := w.open("sender")

		// The search publishes ever larger messages, up to the very limit.
		sent := map[string][]int{}
		sort.Search(maxMessage, func(size int) bool {
			m := event(contentType, strings.Repeat("x", size))
			err := sender.Publish(t.Context(), m)
			if err != nil {
				require.ErrorIs(t, err, colony.ErrTooLarge)
			} else {
				sent[string(m.Payload)] = []int{1}
			}
			return err != nil
		})
		require.NotEmpty(t, sent)

		letters := w.deadLetters(name, contentType)
		for _, r := range letters.await(len(sent)) {
			assert.Equal(t, "3", r.Header[colony.HeaderAttempts])
			assert.Contains(t, r.Header[colony.HeaderReason], "ééé")
			assert.True(t, utf8.ValidString(r.Header[colony.HeaderReason]))
		}
		assert.True(t, assert.ObjectsAreEqual(sent, letters.attempts()), "the payloads differ")
	})
}

func TestPlainMessagesNearTheLimitAreRetriedAndGivenUpWhole(t *testing.T) {
	each(t, bothCasts, func(t *testing.T, opts []colony.Option) {
		w := newWorld(t, 1, smallMessages)
		runs := w.open("app").handle("job", failAtLength, append(opts, colony.Retry(3, soon))...)
		wantRuns, wantLetters := map[int][]int{}, map[int][]int{}
		for size := maxMessage; size > maxMessage-400; size -= 7 {
			testbed.Pub(t, w.nsqd()[0], "job", bytes.Repeat([]byte("x"), size))
			wantRuns[size], wantLetters[size] = []int{1, 2, 3}, []int{1}
		}
		letters := w.deadLetters("app", "job")
		letters.await(len(wantLetters))

		bySize := func(j *journal) map[int][]int {
			sizes := map[int][]int{}
			for payload, attempts := range j.attempts() {
				sizes[len(payload)] = attempts
			}
			return sizes
		}
		assert.Equal(t, wantRuns, bySize(runs))
		assert.Equal(t, wantLetters, bySize(letters))
	})
}
