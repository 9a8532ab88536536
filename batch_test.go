package colony_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
	"github.com/colonymq/colony/internal/wire"
)

type batchFunc = func(context.Context, []colony.Message) error

var (
	errDatabase = errors.New("the database refuses")
	bothCasts   = map[string][]colony.Option{"unicast": nil, "multicast": {colony.Broadcast()}}
)

// A table keeps what the successful runs of a batch handler have inserted.
type table struct {
	runs atomic.Int64

	mu      sync.Mutex
	batches [][]colony.Message
	rows    int
}

// insert handles "row" with a new table. A nil f lets every run succeed.
func insert(t *testing.T, s *colony.Service, size int, wait time.Duration, f batchFunc, opts ...colony.Option) *table {
	t.Helper()
	db := new(table)
	require.NoError(t, s.HandleBatch("row", size, wait, func(ctx context.Context, ms []colony.Message) error {
		db.runs.Add(1)
		assert.True(t, len(ms) >= 1 && len(ms) <= size, "a batch of %d", len(ms))
		if f != nil {
			if err := f(ctx, ms); err != nil {
				return err
			}
		}
		db.mu.Lock()
		defer db.mu.Unlock()
		db.batches, db.rows = append(db.batches, ms), db.rows+len(ms)
		return nil
	}, opts...))
	return db
}

// await returns the batches, once they have at least n rows.
func (db *table) await(t *testing.T, n int) (batches [][]colony.Message) {
	t.Helper()
	eventually(t, func() bool {
		db.mu.Lock()
		defer db.mu.Unlock()
		batches = slices.Clone(db.batches)
		return db.rows >= n
	}, fmt.Sprint(n, " rows are inserted"))
	return batches
}

func assertSamePayloads(t *testing.T, want []string, got []colony.Message) {
	t.Helper()
	assert.True(t, slices.Equal(slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(payloads(got)))),
		"%d messages are not the %d that were expected", len(got), len(want))
}

func countRetried(ms []colony.Message) (n int) {
	for _, m := range ms {
		n += min(m.Attempt-1, 1)
	}
	return n
}

func TestFullBatchesRunAtOnceAndShutdownRunsTheRest(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 1500, 100_000} {
		for cast, opts := range bothCasts {
			t.Run(fmt.Sprint(cast, size), func(t *testing.T) {
				if size > 1500 && testing.Short() {
					t.Skip("it moves too much for -short")
				}
				c := newCluster(t)
				store, total := c.Service("store"), size+size/2
				db := insert(t, store, size, time.Hour, nil, opts...)
				publish(t, c.Service("shop"), numbered("row", total)...)
				assert.Len(t, db.await(t, size)[0], size)
				if cast == "unicast" {
					awaitTaken(t, c.NSQD())
				}

				require.NoError(t, store.Shutdown(within(t, patience)))

				// What a unicast replica has not gathered yet goes to the next.
				got := slices.Concat(db.await(t, size+min(size/2, 1))...)
				if cast == "unicast" {
					got = slices.Concat(got, slices.Concat(insert(t, c.Service("store"), size, 0, nil).await(t, total-len(got))...))
				}
				assertSamePayloads(t, numbers(total), got)
				assert.Zero(t, countRetried(got))
			})
		}
	}
}

// awaitTaken waits until nsqd has delivered all of "row".
func awaitTaken(t *testing.T, nodes []string) {
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		for _, node := range nodes {
			for _, topic := range testbed.Stats(t, node) {
				for _, ch := range topic.Channels {
					assert.False(t, topic.Name == "row" && topic.Depth+ch.Depth > 0)
				}
			}
		}
	}, patience, 20*time.Millisecond)
}

func TestAPartialBatchRunsAfterItsWait(t *testing.T) {
	c := newCluster(t)
	const wait = 300 * time.Millisecond
	db, shop := insert(t, c.Service("store"), 1000, wait, nil), c.Service("shop")
	sent := shop.NewMessage("row", []byte("sugar"))
	sent.Header = map[string]string{"k": "v"}
	start := time.Now()
	publish(t, shop, sent, message("row", "honey"))

	got := db.await(t, 2)[0]

	assert.GreaterOrEqual(t, time.Since(start), wait)
	_ = append(got[0].Payload, "overwritten"...)
	assert.Equal(t, []string{"sugar", "honey"}, payloads(got))
	assert.Equal(t, []any{sent.MessageID, "shop", sent.Header, 1}, []any{got[0].MessageID, got[0].FromName, got[0].Header, got[0].Attempt})
}

func TestABatchDoesNotWaitForWhatNSQWillNotDeliver(t *testing.T) {
	c := newCluster(t, withNSQD(func(o *nsqd.Options) { o.MaxRdyCount = 20 }))
	db := insert(t, c.Service("store"), 1000, time.Hour, nil)
	for _, number := range numbers(100) {
		testbed.Pub(t, c.NSQD()[0], "row", []byte(number))
	}
	db.await(t, 80)
}

func TestConcurrencyCountsBatches(t *testing.T) {
	c := newCluster(t)
	gate, open := newGate(t)
	db := insert(t, c.Service("store"), 10, time.Hour, func(context.Context, []colony.Message) error {
		<-gate
		return nil
	}, colony.Concurrency(3))
	publish(t, c.Service("shop"), numbered("row", 100)...)

	eventually(t, func() bool { return db.runs.Load() >= 3 }, "three batches run")
	assert.Never(t, func() bool { return db.runs.Load() > 3 }, 200*time.Millisecond, 10*time.Millisecond)
	open()
	assertSamePayloads(t, numbers(100), slices.Concat(db.await(t, 100)...))
}

func TestOnlyAnEventThatFailsAloneUsesAttempts(t *testing.T) {
	t.Parallel()
	failures := map[string]struct {
		fail     func(context.Context) error
		attempts int
		reason   string
	}{
		"error":     {func(context.Context) error { return errDatabase }, 2, errDatabase.Error()},
		"permanent": {func(context.Context) error { return colony.Permanent(errDatabase) }, 1, errDatabase.Error()},
		"later":     {func(context.Context) error { return colony.RetryAfter(errDatabase, time.Millisecond) }, 2, errDatabase.Error()},
		"panic":     {func(context.Context) error { panic("boom") }, 2, "boom"},
	}
	for name, failure := range failures {
		for cast, opts := range bothCasts {
			if cast == "multicast" && name != "error" {
				continue
			}
			t.Run(name+" "+cast, func(t *testing.T) {
				c := newCluster(t)
				const total = 1000
				bad, store := []string{"0", "501", "502"}, c.Service("store", new(journal).attach)
				isBad := func(payload string) bool { return slices.Contains(bad, payload) }
				db := insert(t, store, 400, 20*time.Millisecond, func(ctx context.Context, ms []colony.Message) error {
					if slices.ContainsFunc(payloads(ms), isBad) {
						clear(ms) // the handler owns them
						return failure.fail(ctx)
					}
					return nil
				}, append(opts, colony.Retry(2, 0))...)
				shop := c.Service("shop")
				letters := record(t, shop, colony.DeadLetters("store", "row"))
				publish(t, shop, numbered("row", total)...)

				for _, letter := range letters.await(t, len(bad)) {
					assert.Equal(t, strconv.Itoa(failure.attempts), letter.Header[colony.HeaderAttempts])
					assert.Contains(t, letter.Header[colony.HeaderReason], failure.reason)
				}
				db.await(t, total-len(bad))
				settle(t, c)
				got := slices.Concat(db.await(t, 0)...)
				assertSamePayloads(t, slices.DeleteFunc(numbers(total), isBad), got)
				assertSamePayloads(t, bad, letters.all())
				assert.Zero(t, countRetried(got))
				assert.Less(t, db.runs.Load(), int64(150))
			})
		}
	}
}

func TestTheRetriesOfManyBadEventsAreNotMistakenForAnOutage(t *testing.T) {
	c := newCluster(t)
	const total = 1000
	db := insert(t, c.Service("store", new(journal).attach), 100, 20*time.Millisecond, func(_ context.Context, ms []colony.Message) error {
		if slices.ContainsFunc(payloads(ms), func(p string) bool { return strings.HasSuffix(p, "0") }) {
			return errDatabase
		}
		return nil
	}, colony.Retry(3, 200*time.Millisecond))
	shop := c.Service("shop")
	letters := record(t, shop, colony.DeadLetters("store", "row"))
	publish(t, shop, numbered("row", total)...)

	assert.Len(t, letters.await(t, total/10), total/10)
	assert.Zero(t, countRetried(slices.Concat(db.await(t, total-total/10)...)))
}

func TestADatabaseThatIsDownCausesNoStormOfRuns(t *testing.T) {
	c := newCluster(t)
	const total, size = 10_000, 500
	var up atomic.Bool
	db := insert(t, c.Service("store", new(journal).attach), size, 10*time.Millisecond, func(context.Context, []colony.Message) error {
		if !up.Load() {
			return errDatabase
		}
		return nil
	})
	publish(t, c.Service("shop"), numbered("row", total)...)
	eventually(t, func() bool { return db.runs.Load() > 0 }, "a batch runs")

	assert.Never(t, func() bool { return db.runs.Load() > 100 }, 2*time.Second, 50*time.Millisecond)
	failed := db.runs.Load()
	up.Store(true)

	got := slices.Concat(db.await(t, total)...)
	assertSamePayloads(t, numbers(total), got)
	assert.LessOrEqual(t, countRetried(got), int(failed))
	t.Logf("%d failed runs, %d in all, %d events retried", failed, db.runs.Load(), countRetried(got))
}

func TestShutdownWithTheDatabaseDownLeavesTheEventsToTheNextReplica(t *testing.T) {
	c := newCluster(t)
	const total = 3000
	store := c.Service("store", new(journal).attach)
	down := insert(t, store, 1000, 0, func(context.Context, []colony.Message) error { return errDatabase })
	publish(t, c.Service("shop"), numbered("row", total)...)
	eventually(t, func() bool { return down.runs.Load() > 12 }, "batches fail")

	require.NoError(t, store.Shutdown(within(t, patience)))

	got := slices.Concat(insert(t, c.Service("store"), 1000, 0, nil).await(t, total)...)
	assertSamePayloads(t, numbers(total), got)
	assert.LessOrEqual(t, countRetried(got), int(down.runs.Load()))
}

func TestOneBadEventDoesNotStopAMulticastBatchAtShutdown(t *testing.T) {
	c := newCluster(t)
	const total = 1000 // so the runs that have the first event fail ten times in a row
	store, shop := c.Service("store", new(journal).attach), c.Service("shop")
	db := insert(t, store, 2*total, time.Hour, func(_ context.Context, ms []colony.Message) error {
		if slices.Contains(payloads(ms), "0") {
			return errDatabase
		}
		return nil
	}, colony.Broadcast(), colony.Concurrency(1))
	letters := record(t, shop, colony.DeadLetters("store", "row"))
	publish(t, shop, numbered("row", total)...)

	require.NoError(t, store.Shutdown(within(t, patience)))

	assertSamePayloads(t, []string{"0"}, letters.await(t, 1))
	assertSamePayloads(t, numbers(total)[1:], slices.Concat(db.await(t, 0)...))
}

func TestShutdownWithTheDatabaseDownMakesDeadLettersOfAMulticastBatch(t *testing.T) {
	c := newCluster(t)
	const total = 1000
	store, shop := c.Service("store", new(journal).attach), c.Service("shop")
	insert(t, store, 2*total, time.Hour, func(context.Context, []colony.Message) error { return errDatabase }, colony.Broadcast())
	letters := record(t, shop, colony.DeadLetters("store", "row"))
	publish(t, shop, numbered("row", total)...)

	require.NoError(t, store.Shutdown(within(t, patience)))

	assertSamePayloads(t, numbers(total), letters.await(t, total))
}

func TestAReplicaWhoseWorkersAllHangLeavesItsBatchesToAnother(t *testing.T) {
	c := newCluster(t)
	const total = 10
	gate, _ := newGate(t)
	hung := insert(t, c.Service("store", new(journal).attach, withTimeout(2*time.Second)), total, time.Hour, func(context.Context, []colony.Message) error {
		<-gate
		return nil
	}, colony.Concurrency(1), colony.Timeout(time.Millisecond))
	publish(t, c.Service("shop"), numbered("row", total)...)
	eventually(t, func() bool { return hung.runs.Load() > 0 }, "a batch runs")

	got := slices.Concat(insert(t, c.Service("store"), total, 0, nil).await(t, total)...)

	assertSamePayloads(t, numbers(total), got)
	assert.Zero(t, countRetried(got))
}

func TestABatchThatOutlastsShutdownMovesWithoutUsingAttempts(t *testing.T) {
	c := newCluster(t)
	store := c.Service("store")
	slow := insert(t, store, 10, time.Hour, func(ctx context.Context, _ []colony.Message) error {
		<-ctx.Done()
		return ctx.Err()
	}, colony.Concurrency(1))
	// The hand-backs have 250 ms. By name, the rows prepare the topic that those will take.
	rows := numbered("row", 35)
	for i := range rows {
		rows[i].ToName = "store"
	}
	publish(t, store, rows...)
	eventually(t, func() bool { return slow.runs.Load() > 0 }, "a batch runs")

	require.ErrorIs(t, store.Shutdown(within(t, time.Second)), context.DeadlineExceeded)

	got := slices.Concat(insert(t, c.Service("store"), 10, 0, nil).await(t, 35)...)
	assertSamePayloads(t, numbers(35), got)
	assert.Zero(t, countRetried(got))
}

func TestTimeoutLimitsOneRunOfABatch(t *testing.T) {
	c := newCluster(t)
	shop := c.Service("shop")
	db := insert(t, c.Service("store", new(journal).attach), 4, time.Hour, func(ctx context.Context, ms []colony.Message) error {
		if slices.Contains(payloads(ms), "2") {
			<-ctx.Done()
		}
		return ctx.Err()
	}, colony.Timeout(300*time.Millisecond), colony.Retry(1, 0))
	letters := record(t, shop, colony.DeadLetters("store", "row"))
	publish(t, shop, numbered("row", 4)...)

	assertSamePayloads(t, []string{"2"}, letters.await(t, 1))
	assertSamePayloads(t, []string{"0", "1", "3"}, slices.Concat(db.await(t, 3)...))
}

func TestACorruptEnvelopeInABatchBecomesADeadLetterAlone(t *testing.T) {
	c := newCluster(t)
	store := c.Service("store", new(journal).attach)
	db := insert(t, store, 4, 10*time.Millisecond, func(_ context.Context, ms []colony.Message) error {
		if len(ms) > 1 {
			return errDatabase
		}
		return nil
	})
	letters := record(t, store, colony.DeadLetters("store", "row"))
	b := wire.Bundle{Header: wire.Header{ContentType: "row"}, Records: [][]byte{{0x01, 0x7f}}}
	for _, number := range numbers(3) {
		b.Records = append(b.Records, (&wire.Envelope{Payload: []byte(number)}).Record())
	}
	testbed.Pub(t, c.NSQD()[0], "row", b.Encode())

	assertSamePayloads(t, numbers(3), slices.Concat(db.await(t, 3)...))
	letters.await(t, 1)
	settle(t, c)
	assert.Len(t, letters.all(), 1)
}

func TestARequestForABatchHandlerIsRefused(t *testing.T) {
	c := newCluster(t)
	db := insert(t, c.Service("store"), 10, time.Hour, nil)

	_, err := c.Service("shop").Call(within(t, patience), message("row", ""))

	var refusal *colony.Error
	require.ErrorAs(t, err, &refusal)
	assert.Equal(t, "bad_request", refusal.Code)
	assert.Contains(t, refusal.Text, "batch handler")
	assert.Zero(t, db.runs.Load())
}
