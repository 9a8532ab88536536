package outbox

import (
	"bytes"
	"context"
	"errors"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const maxMessage = 1 << 20

var jobs = Dest{ContentType: "job"}

// A fakeTransport records what it accepts.
type fakeTransport struct {
	// answer, if not nil, decides the result of each attempt, from 0 on.
	answer func(attempt, messages int) (accepted int, err error)

	mu       sync.Mutex
	attempts int
	accepted []broker.Message
}

func (*fakeTransport) MaxMessage() int { return maxMessage }

func (f *fakeTransport) Publish(_ wait.Limit, _ *Route, messages []broker.Message) (accepted int, err error) {
	f.mu.Lock()
	attempt := f.attempts
	f.attempts++
	f.mu.Unlock()
	if accepted = len(messages); f.answer != nil {
		accepted, err = f.answer(attempt, len(messages))
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range messages[:accepted] {
		f.accepted = append(f.accepted, broker.Message{Body: bytes.Clone(m.Body), Delay: m.Delay})
	}
	return accepted, err
}

// ids returns the IDs of the envelopes in each accepted bundle.
func (f *fakeTransport) ids(t *testing.T) (bundles [][]string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, m := range f.accepted {
		b, err := wire.Decode(m.Body)
		require.NoError(t, err)
		var ids []string
		for _, record := range b.Records {
			var e wire.Envelope
			require.NoError(t, e.Decode(record))
			ids = append(ids, e.ID)
		}
		bundles = append(bundles, ids)
	}
	return bundles
}

// slowFirst makes the first attempt take d.
func slowFirst(d time.Duration) *fakeTransport {
	return &fakeTransport{answer: func(attempt, messages int) (int, error) {
		if attempt == 0 {
			time.Sleep(d)
		}
		return messages, nil
	}}
}

func newOutbox(t *testing.T, f *fakeTransport) *Outbox {
	return newOutboxWith(t, f, new(fakeWindow))
}

func newOutboxWith(t *testing.T, f *fakeTransport, w Window) *Outbox {
	o := New(names.Instance{Token: 1, Name: "sender", ID: "a"}, f, w)
	t.Cleanup(o.Close)
	return o
}

func within(t *testing.T, d time.Duration) wait.Limit {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return wait.On(ctx)
}

func add(t *testing.T, o *Outbox, d Dest, e wire.Envelope) *Batch {
	ticket, err := o.Add(within(t, time.Minute), d, &e, Callback{})
	require.NoError(t, err)
	return ticket.Batch
}

func TestALoneEnvelopeLeavesAtOnceAndLaterOnesShareABundle(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := slowFirst(time.Millisecond)
		o, start := newOutbox(t, f), time.Now()
		add(t, o, jobs, wire.Envelope{ID: "a"})
		synctest.Wait()
		add(t, o, jobs, wire.Envelope{ID: "b"})
		require.NoError(t, add(t, o, jobs, wire.Envelope{ID: "c"}).Wait(within(t, time.Minute)))

		assert.Equal(t, [][]string{{"a"}, {"b", "c"}}, f.ids(t))
		assert.Equal(t, time.Millisecond, time.Since(start))
	})
}

func TestABundleIsClosedAtEitherSizeOrAnotherDueTime(t *testing.T) {
	counts := func(n int, envelope func(i int) wire.Envelope) (counts []int) {
		var p pending
		for i := range n {
			_, err := p.add(new(envelope(i)), maxMessage)
			require.NoError(t, err)
		}
		for _, b := range p.batches {
			counts = append(counts, b.len())
			p.bytes -= len(b.body)
		}
		assert.Zero(t, p.bytes)
		return counts
	}
	assert.Equal(t, []int{1024, 6}, counts(1030, func(int) wire.Envelope { return wire.Envelope{} }))
	assert.Equal(t, []int{2, 1}, counts(3, func(int) wire.Envelope { return wire.Envelope{Payload: make([]byte, 100<<10)} }))
	assert.Equal(t, []int{2, 1}, counts(3, func(int) wire.Envelope { return wire.Envelope{ID: string(make([]byte, 100<<10))} }))
	assert.Equal(t, []int{2, 2}, counts(4, func(i int) wire.Envelope { return wire.Envelope{NotBefore: int64(i / 2)} }))
}

func TestAnEnvelopeLeavesRoomForTheHeaderOfItsRetry(t *testing.T) {
	o := newOutbox(t, new(fakeTransport))
	_, err := o.Add(within(t, time.Minute), jobs, &wire.Envelope{Payload: make([]byte, maxMessage-wire.Headroom-1)}, Callback{})
	assert.ErrorIs(t, err, broker.ErrTooLarge)
}

func TestOnlyWhatWasNotAcceptedIsPublishedAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := &fakeTransport{answer: func(attempt, messages int) (int, error) {
			if time.Sleep(time.Millisecond); attempt == 1 {
				return 1, errors.New("reset")
			}
			return messages, nil
		}}
		o := newOutbox(t, f)
		var last *Batch
		for i := range 4 {
			last = add(t, o, jobs, wire.Envelope{ID: strconv.Itoa(i), Payload: make([]byte, maxBytes)})
			synctest.Wait()
		}
		require.NoError(t, last.Wait(within(t, time.Minute)))
		assert.Equal(t, [][]string{{"0"}, {"1"}, {"2"}, {"3"}}, f.ids(t))
	})
}

func TestABatchFailsAtItsDeadlineOrWhenTryingCannotHelp(t *testing.T) {
	down := errors.New("down")
	for cause, takes := range map[error]time.Duration{down: time.Second, roster.ErrGone: 0, broker.ErrClosed: 0} {
		synctest.Test(t, func(t *testing.T) {
			o, start := newOutbox(t, &fakeTransport{answer: func(int, int) (int, error) { return 0, cause }}), time.Now()
			ticket, err := o.Add(within(t, time.Second), jobs, new(wire.Envelope), Callback{})
			require.NoError(t, err)
			assert.ErrorIs(t, ticket.Batch.Wait(within(t, time.Hour)), cause)
			assert.InDelta(t, takes, time.Since(start), float64(100*time.Millisecond))
		})
	}
}

func TestAStalledPublishDoesNotHoldUpLaterOnes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o, start := newOutbox(t, slowFirst(time.Minute)), time.Now()
		add(t, o, jobs, wire.Envelope{})
		synctest.Wait()
		require.NoError(t, add(t, o, jobs, wire.Envelope{}).Wait(within(t, time.Hour)))
		assert.Equal(t, broker.Stall, time.Since(start))
	})
}

func TestAFullQueueMakesItsOwnSendersWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := newOutbox(t, &fakeTransport{answer: func(_, messages int) (int, error) {
			time.Sleep(10 * time.Second)
			return messages, nil
		}})
		large := wire.Envelope{Payload: make([]byte, maxQueued/8)}
		for range 8 {
			add(t, o, jobs, large)
		}
		_, err := o.Add(within(t, time.Second), jobs, &large, Callback{})
		require.ErrorIs(t, err, context.DeadlineExceeded)

		start := time.Now()
		add(t, o, Dest{ContentType: "other"}, large)
		assert.Zero(t, time.Since(start))
		add(t, o, jobs, large)
		assert.InDelta(t, 9*time.Second, time.Since(start), float64(time.Second))
	})
}

func TestNSQDHoldsADelayedEventUnlessItIsForOneInstance(t *testing.T) {
	for dest, delay := range map[Dest]time.Duration{jobs: time.Hour, {ContentType: "job", Instance: 7}: 0} {
		synctest.Test(t, func(t *testing.T) {
			f := new(fakeTransport)
			b := add(t, newOutbox(t, f), dest, wire.Envelope{NotBefore: time.Now().Add(time.Hour).UnixNano()})
			require.NoError(t, b.Wait(within(t, time.Minute)))
			assert.Equal(t, delay, f.accepted[0].Delay)
		})
	}
}

func TestQueuesForInstancesThatHaveGoneDoNotPileUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o := newOutbox(t, new(fakeTransport))
		for token := range uint64(500) {
			add(t, o, Dest{Kind: wire.Replies, Instance: 1 + token}, wire.Envelope{})
			time.Sleep(maxUnused / 10)
		}
		assert.Less(t, len(o.queues), 50)
	})
}
