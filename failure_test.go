package colony_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

// hang returns a handler that ignores its context until the gate opens.
func hang(gate <-chan struct{}) colony.Func {
	return func(context.Context, colony.Message) ([]byte, error) {
		<-gate
		return nil, nil
	}
}

func TestRetryAfterReplacesTheBackoffAndUsesAnAttempt(t *testing.T) {
	t.Parallel()
	for cast, opts := range bothCasts {
		t.Run(cast, func(t *testing.T) {
			c := newCluster(t)
			const delay = 300 * time.Millisecond
			shop, runs := c.Service("shop"), newRecorder()
			later := fmt.Errorf("mailing: %w", colony.RetryAfter(errors.New("429"), delay))
			handle(t, c.Service("mailer", new(journal).attach), "mail", runs.before(fail(later)), append(opts, colony.Retry(2, time.Hour))...)
			letters := record(t, shop, colony.DeadLetters("mailer", "mail"))
			sent := shop.NewMessage("mail", nil)
			publish(t, shop, sent)

			again := runs.await(t, 2)[1]

			assert.GreaterOrEqual(t, time.Since(sent.Time), delay)
			assert.Equal(t, []any{2, "shop", shop.ID, sent.MessageID}, []any{again.Attempt, again.FromName, again.FromID, again.MessageID})
			assert.Equal(t, "mailing: 429", letters.await(t, 1)[0].Header[colony.HeaderReason])
		})
	}
}

func TestARunThatExceedsItsTimeLimitIsAFailedAttempt(t *testing.T) {
	t.Parallel()
	limit := []colony.Option{colony.Timeout(100 * time.Millisecond)}
	cases := map[string]struct {
		f    func(gate <-chan struct{}) colony.Func
		opts []colony.Option
	}{
		"it returns the context's error": {func(<-chan struct{}) colony.Func { return after(nil, echo) }, limit},
		"it returns nil late": {func(<-chan struct{}) colony.Func {
			return func(ctx context.Context, m colony.Message) ([]byte, error) { return hang(ctx.Done())(ctx, m) }
		}, limit},
		"it never returns":            {hang, limit},
		"it never returns, multicast": {hang, append(limit, colony.Broadcast())},
		"the limit is that of nsqd":   {func(<-chan struct{}) colony.Func { return after(nil, echo) }, nil},
	}
	for name, tc := range cases {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t, withNSQD(func(o *nsqd.Options) {
				if tc.opts == nil {
					o.MsgTimeout, o.MaxMsgTimeout = 2*time.Second, 2*time.Second
				}
			}))
			worker, runs := c.Service("worker", new(journal).attach), newRecorder()
			gate, _ := newGate(t)
			handle(t, worker, "job", runs.before(tc.f(gate)), append([]colony.Option{colony.Retry(2, 0)}, tc.opts...)...)
			letters := record(t, worker, colony.DeadLetters("worker", "job"))
			publish(t, worker, message("job", ""))

			letter := letters.await(t, 1)[0]

			assert.Equal(t, "2", letter.Header[colony.HeaderAttempts])
			assert.Contains(t, letter.Header[colony.HeaderReason], "time limit")
			assert.Len(t, runs.all(), 2)
		})
	}
}

func TestAHandlerThatHangsPastItsTimeLimitDoesNotHoldUpADrain(t *testing.T) {
	c := newCluster(t)
	worker, client := c.Service("worker", new(journal).attach, withTimeout(time.Hour)), c.Service("client")
	gate, _ := newGate(t)
	opts := []colony.Option{colony.Timeout(time.Millisecond), colony.Retry(1, 0)}
	handle(t, worker, "job", hang(gate), opts...)
	insert(t, worker, 1, 0, func(context.Context, []colony.Message) error { <-gate; return nil }, opts...)
	publish(t, client, message("job", ""), message("row", ""))
	for _, contentType := range []string{"job", "row"} {
		record(t, client, colony.DeadLetters("worker", contentType)).await(t, 1)
	}

	require.NoError(t, receive(t, background(func() error { return worker.Unhandle(t.Context(), "job") })))
	require.NoError(t, receive(t, background(func() error { return worker.Shutdown(t.Context()) })))
}

func TestEventsGoOnPastThoseThatHang(t *testing.T) {
	c := newCluster(t)
	worker, done := c.Service("worker", new(journal).attach), newRecorder()
	handle(t, worker, "job", func(ctx context.Context, m colony.Message) ([]byte, error) {
		if len(m.Payload) == 3 && string(m.Payload[1:]) == "00" && m.Attempt == 1 {
			<-ctx.Done()
		}
		if ctx.Err() == nil {
			done.add(m)
		}
		return nil, ctx.Err()
	}, colony.Concurrency(4), colony.Timeout(300*time.Millisecond), colony.Retry(5, 0))
	publish(t, worker, numbered("job", 1000)...)

	assertSamePayloads(t, numbers(1000), done.await(t, 1000))
	assert.NoError(t, worker.Health())
}

func TestTimeoutLeavesARequestItsCallersDeadline(t *testing.T) {
	c := newCluster(t)
	handle(t, c.Service("worker"), "job", func(ctx context.Context, _ colony.Message) ([]byte, error) {
		time.Sleep(600 * time.Millisecond)
		return nil, ctx.Err()
	}, colony.Timeout(time.Millisecond))
	call(t, c.Service("client"), message("job", ""))
}

func TestTheLogAndHealthSayWhenAllWorkersAreStuck(t *testing.T) {
	t.Parallel()
	handlers := map[string]func(*colony.Service, <-chan struct{}) error{
		"Handle": func(s *colony.Service, gate <-chan struct{}) error {
			return s.Handle("job", hang(gate), colony.Concurrency(2))
		},
		"HandleBatch": func(s *colony.Service, gate <-chan struct{}) error {
			return s.HandleBatch("job", 1, 0, func(context.Context, []colony.Message) error { <-gate; return nil }, colony.Concurrency(2))
		},
	}
	for name, subscribe := range handlers {
		t.Run(name, func(t *testing.T) {
			c, log := newCluster(t), new(journal)
			worker, client := c.Service("worker", log.attach, withTimeout(5*time.Second)), c.Service("client")
			gate, open := newGate(t)
			require.NoError(t, subscribe(worker, gate))
			publish(t, client, numbered("job", 2)...)
			require.NoError(t, worker.Health())

			log.await(t, "a handler is stuck")
			require.ErrorContains(t, worker.Health(), `the handler of "job" is stuck`)

			open()
			log.await(t, "running again")
			assert.NoError(t, worker.Health())
		})
	}
}

func TestTheLogNamesTheMessageWhoseHandlerFailed(t *testing.T) {
	c, log := newCluster(t), new(journal)
	worker := c.Service("worker", log.attach)
	handle(t, worker, "error", fail(errDatabase), colony.Retry(2, 0))
	handle(t, worker, "panic", func(context.Context, colony.Message) ([]byte, error) { panic("boom") }, colony.Retry(1, 0))
	publish(t, worker, colony.Message{ContentType: "error", MessageID: "m-1"}, colony.Message{ContentType: "panic", MessageID: "m-2"})

	log.await(t, "message_id=m-1 attempt=1")
	log.await(t, "message_id=m-2 panic=boom")
	log.await(t, "message_id=m-1 attempts=2")
}

func TestMistakenHandlerArgumentsGetErrorsThatNameThem(t *testing.T) {
	s := newCluster(t).Service("worker")
	f := func(context.Context, []colony.Message) error { return nil }
	for _, tc := range []struct {
		err  error
		want string
	}{
		{s.HandleBatch("a", 0, 0, f), "size must be from 1 to 100000, not 0"},
		{s.HandleBatch("a", 100_001, 0, f), "not 100001"},
		{s.HandleBatch("a", 1, -time.Second, f), "wait for a batch is negative (-1s)"},
		{s.HandleBatch("a", 1, 0, nil), "handler is nil"},
		{s.HandleBatch("", 1, 0, f), "content type is empty"},
		{s.Handle("a", colony.OnJSON[int](nil)), "handler is nil"},
		{s.Handle("a", echo, colony.Timeout(-time.Second)), "Timeout is negative (-1s)"},
		{s.Consume("a", newRecorder().read, colony.Timeout(time.Second)), "Timeout needs a handler with a context"},
		{s.Unhandle(t.Context(), "a"), `unhandle "a": this instance has no handler`},
		{colony.RetryAfter(errDatabase, -time.Second), "negative delay (-1s)"},
		{colony.PublishJSON(t.Context(), s, "a", func() {}), "encoding the event"},
	} {
		assert.ErrorContains(t, tc.err, tc.want)
	}
	assert.NoError(t, colony.RetryAfter(nil, time.Second))
	assert.ErrorIs(t, colony.RetryAfter(errDatabase, -1), errDatabase)
	assert.ErrorIs(t, colony.RetryAfter(errDatabase, 1), errDatabase)

	require.NoError(t, s.Shutdown(t.Context()))
	assert.ErrorIs(t, s.Unhandle(t.Context(), "a"), colony.ErrClosed)
	assert.ErrorIs(t, s.HandleBatch("a", 1, 0, f), colony.ErrClosed)
}
