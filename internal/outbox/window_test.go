package outbox

import (
	"bytes"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/window"
	"github.com/colonymq/colony/internal/wire"
)

// A fakeWindow records what it is given.
type fakeWindow struct {
	keeps bool  // what Keep returns
	err   error // the same

	mu                 sync.Mutex
	offered, withdrawn []numbers.Range
	bodies             [][]byte
}

func (w *fakeWindow) Keep(_ *window.Sequence, r numbers.Range, body []byte) (bool, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.offered, w.bodies = append(w.offered, r), append(w.bodies, bytes.Clone(body))
	return w.keeps, w.err
}

func (w *fakeWindow) Withdraw(_ *window.Sequence, r numbers.Range) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.withdrawn = append(w.withdrawn, r)
}

func (*fakeWindow) AwaitRoom(wait.Limit, *window.Sequence) error { return nil }

func TestTheWindowGetsEachBundleBeforeItIsPublished(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f, w := slowFirst(time.Millisecond), &fakeWindow{keeps: true}
		o := newOutboxWith(t, f, w)
		add(t, o, jobs, wire.Envelope{})
		synctest.Wait()
		require.Len(t, w.offered, 1)
		add(t, o, jobs, wire.Envelope{})
		require.NoError(t, add(t, o, jobs, wire.Envelope{}).Wait(within(t, time.Minute)))

		assert.Equal(t, []numbers.Range{{First: 1, End: 2}, {First: 2, End: 4}}, w.offered)
		assert.Equal(t, [][]byte{f.accepted[0].Body, f.accepted[1].Body}, w.bodies)
		assert.Empty(t, w.withdrawn)
	})
}

func TestAKeptMessageThatFailsIsWithdrawnButAResponseIsNot(t *testing.T) {
	for _, tc := range []struct {
		kind      wire.Kind
		keeps     bool
		withdrawn []numbers.Range
	}{
		{wire.Messages, true, []numbers.Range{{First: 1, End: 2}}},
		{wire.Messages, false, nil},
		{wire.Replies, true, nil},
	} {
		f := &fakeTransport{answer: func(int, int) (int, error) { return 0, broker.ErrClosed }}
		w := &fakeWindow{keeps: tc.keeps}
		b := add(t, newOutboxWith(t, f, w), Dest{Kind: tc.kind, Instance: 7}, wire.Envelope{})
		require.ErrorIs(t, b.Wait(within(t, time.Minute)), broker.ErrClosed)
		assert.Equal(t, tc.withdrawn, w.withdrawn, "%+v", tc)
	}
}

func TestABundleThatTheWindowRefusesFailsUnpublished(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := new(fakeTransport)
		b := add(t, newOutboxWith(t, f, &fakeWindow{err: roster.ErrGone}), jobs, wire.Envelope{})
		require.ErrorIs(t, b.Wait(within(t, time.Minute)), roster.ErrGone)
		synctest.Wait()
		assert.Zero(t, f.attempts)
	})
}

func TestAKeptDelayedBundleIsNotDeferred(t *testing.T) {
	f, due := new(fakeTransport), time.Now().Add(time.Hour).UnixNano()
	b := add(t, newOutboxWith(t, f, &fakeWindow{keeps: true}), jobs, wire.Envelope{NotBefore: due})
	require.NoError(t, b.Wait(within(t, time.Minute)))
	assert.Zero(t, f.accepted[0].Delay)
	assert.Equal(t, due, f.headers(t)[0].Due)
}
