package ops

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/names"
)

func TestALetterIsTakenOutOfABundleOfSeveral(t *testing.T) {
	s := newSite(t, 2, 0)
	// A replica gives up together the direct events that are not due when it stops.
	billing := s.serve(func(context.Context, colony.Message) ([]byte, error) { return nil, nil })
	var events []colony.Message
	for _, id := range []string{"a", "b", "c", "d"} {
		events = append(events, colony.Message{ContentType: "order", MessageID: id, ToName: "billing", ToID: billing.ID, NotBefore: time.Now().Add(time.Hour)})
	}
	require.NoError(t, billing.Publish(t.Context(), events...))
	start := time.Now()
	require.NoError(t, billing.Shutdown(t.Context()))
	s.await(deadTopic, 1)

	letters := func() map[string]time.Time {
		s.await(deadTopic, 1)
		s.await(names.Twin(deadTopic), 1)
		died := map[string]time.Time{}
		s.command(func(c *Client, survey *Survey) {
			o, err := c.List(t.Context(), survey.DeadLetters(Filter{})[0], Selection{}, func(messages []Message) error {
				for _, m := range messages {
					died[m.ID] = m.Died
				}
				return nil
			})
			require.NoError(t, err)
			assert.Len(t, died, o.Done)
		})
		return died
	}
	want := letters()
	require.Len(t, want, 4)
	assert.WithinRange(t, want["a"], start, time.Now())

	s.command(func(c *Client, survey *Survey) {
		o, err := c.Replay(t.Context(), survey.DeadLetters(Filter{})[0], Selection{IDs: map[string]bool{"b": true}}, true, func(int) {})
		require.NoError(t, err)
		assert.Equal(t, Outcome{Done: 1, Found: []string{"b"}, Skipped: map[SkipReason]int{}}, o)
	})
	s.await(space.Private("billing", "order"), 1)
	s.await(deadTopic, 1)
	s.command(func(c *Client, survey *Survey) {
		o, err := c.Purge(t.Context(), survey.DeadLetters(Filter{})[0], Selection{IDs: map[string]bool{"d": true}}, func(int) {})
		require.NoError(t, err)
		assert.Equal(t, 1, o.Done)
	})
	delete(want, "b")
	delete(want, "d")
	assert.Equal(t, want, letters(), "the others stay, with a copy and their time of death")
}
