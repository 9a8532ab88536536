package outbox

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

// headers returns the header of each accepted bundle.
func (f *fakeTransport) headers(t *testing.T) (headers []wire.Header) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range f.accepted {
		b, err := wire.Decode(m.Body)
		require.NoError(t, err)
		headers = append(headers, b.Header)
	}
	return headers
}

func TestEnvelopesForOneDestinationHaveConsecutiveNumbers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := slowFirst(time.Millisecond)
		o, l := newOutbox(t, f), within(t, time.Minute)
		var sequence uint64
		for i, size := range []int{0, 0, 0, maxBytes, 0} {
			ticket, err := o.Add(l, jobs, &wire.Envelope{Payload: make([]byte, size)}, Callback{})
			require.NoError(t, err)
			require.EqualValues(t, i+1, ticket.Number)
			sequence = ticket.Sequence
			synctest.Wait()

			_, err = o.Add(l, jobs, &wire.Envelope{ID: string(make([]byte, maxMessage))}, Callback{})
			require.ErrorIs(t, err, broker.ErrTooLarge, "this one takes no number")
		}
		o.Flush(l)
		require.NoError(t, add(t, o, Dest{ContentType: "other"}, wire.Envelope{}).Wait(l))

		headers := f.headers(t)
		require.Len(t, headers, 5)
		for i, r := range []numbers.Range{{First: 1, End: 2}, {First: 2, End: 4}, {First: 4, End: 5}, {First: 5, End: 6}} {
			assert.Equal(t, numbers.List{Sequence: sequence, Set: numbers.Set{r}}, headers[i].Numbers)
		}
		assert.NotEqual(t, sequence, headers[4].Numbers.Sequence)
		assert.Equal(t, numbers.Set{{First: 1, End: 2}}, headers[4].Numbers.Set)
	})
}

func TestABundleIsDoubtfulOnlyAfterAnUnconfirmedPublish(t *testing.T) {
	reset := errors.New("reset")
	for cause, doubtful := range map[error]bool{reset: false, Unconfirmed{reset}: true} {
		synctest.Test(t, func(t *testing.T) {
			f := &fakeTransport{answer: func(attempt, messages int) (int, error) {
				if attempt == 0 {
					return 0, cause
				}
				return messages, nil
			}}
			o := newOutbox(t, f)
			for range 2 {
				require.NoError(t, add(t, o, jobs, wire.Envelope{}).Wait(within(t, time.Minute)))
			}
			headers := f.headers(t)
			assert.Equal(t, doubtful, headers[0].Doubtful)
			assert.Equal(t, numbers.Set{{First: 1, End: 2}}, headers[0].Numbers.Set)
			assert.False(t, headers[1].Doubtful)
		})
	}
}

func TestAResentRequestIsDoubtfulAndKeepsItsNumber(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, w := new(fakeTransport), &fakeWindow{keeps: true}
		newOutboxWith(t, f, w).Resend(jobs, 7, 3, &wire.Envelope{ID: "a", Deadline: time.Now().Add(time.Second).UnixNano()})
		synctest.Wait()

		require.Equal(t, [][]string{{"a"}}, f.ids(t))
		h := f.headers(t)[0]
		assert.Equal(t, numbers.List{Sequence: 7, Set: numbers.Set{{First: 3, End: 4}}}, h.Numbers)
		assert.True(t, h.Doubtful)
		assert.True(t, h.Requeued, "multicast subscribers are not to run it")
		assert.Empty(t, w.offered)
	})
}
