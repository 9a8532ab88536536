package colony_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

func TestAResponseNamesItsRequestAndItsSender(t *testing.T) {
	c := newCluster(t)
	client, worker := c.Service("client"), c.Service("worker", withID("a"))
	handle(t, worker, "job", func(ctx context.Context, m colony.Message) ([]byte, error) {
		response := worker.NewResponse(m, "result", nil)
		response.Header = map[string]string{"seen": m.Header["trace"]}
		return nil, worker.Publish(ctx, response)
	})
	m := client.NewMessage("job", nil)
	m.Header = map[string]string{"trace": "7"}

	r := call(t, client, m)

	assert.Equal(t, []string{"worker", "a", "result"}, []string{r.FromName, r.FromID, r.ContentType})
	assert.Equal(t, m.MessageID, r.MessageID)
	assert.Equal(t, m.ResponseTopic, r.Topic)
	assert.Equal(t, map[string]string{"seen": "7"}, r.Header)
}

func TestAHandlersFailureGoesToTheCallerAndIsNotRetried(t *testing.T) {
	c := newCluster(t)
	client, worker, runs := c.Service("client"), c.Service("worker", new(journal).attach), newRecorder()
	coded := colony.Error{Code: "not_found", Text: "no such ant"}
	cases := map[string]struct {
		f    colony.Func
		want colony.Error
	}{
		"plain":   {fail(errors.New("out of ants")), colony.Error{Text: "out of ants"}},
		"coded":   {fail(&coded), coded},
		"wrapped": {fail(fmt.Errorf("card was charged: %w", &coded)), colony.Error{Code: coded.Code, Text: "card was charged: not_found: no such ant"}},
		"panic":   {func(context.Context, colony.Message) ([]byte, error) { panic("boom") }, colony.Error{Code: "panic", Text: "boom"}},
	}
	for name, tc := range cases {
		handle(t, worker, name, runs.before(tc.f), colony.Retry(5, 0))

		_, err := client.Call(t.Context(), message(name, ""))

		var remote *colony.Error
		require.ErrorAs(t, err, &remote, name)
		assert.Equal(t, tc.want, *remote)
		assert.ErrorContains(t, err, `"worker"`)
	}
	settle(t, c)
	assert.Len(t, runs.all(), len(cases))
}

func TestTheHandlerHasTheCallersDeadline(t *testing.T) {
	c := newCluster(t)
	client, deadlines := c.Service("client", withTimeout(time.Hour)), make(chan time.Time, 1)
	handle(t, c.Service("worker"), "job", func(ctx context.Context, _ colony.Message) ([]byte, error) {
		deadline, _ := ctx.Deadline()
		deadlines <- deadline
		return nil, nil
	})

	ctx := within(t, time.Minute)
	_, err := client.Call(ctx, message("job", ""))
	require.NoError(t, err)
	want, _ := ctx.Deadline()
	assert.WithinDuration(t, want, receive(t, deadlines), 0)

	_, err = client.Call(t.Context(), message("job", ""))
	require.NoError(t, err)
	assert.WithinDuration(t, time.Now().Add(time.Hour), receive(t, deadlines), patience, "Timeout stands in")

	request(t, client, message("job", ""))
	assert.Zero(t, receive(t, deadlines), "Request sets no expiry")
}

func TestBothSidesStopAtTheDeadline(t *testing.T) {
	c := newCluster(t)
	client, stopped := c.Service("client"), make(chan error, 1)
	handle(t, c.Service("worker"), "job", func(ctx context.Context, _ colony.Message) ([]byte, error) {
		<-ctx.Done()
		stopped <- ctx.Err()
		return nil, ctx.Err()
	})

	_, err := client.Call(within(t, 2*time.Second), message("job", ""))

	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorIs(t, receive(t, stopped), context.DeadlineExceeded)
}

func TestCallReturnsWhenItIsCancelled(t *testing.T) {
	c := newCluster(t)
	s, started := c.Service("worker"), newRecorder()
	gate, _ := newGate(t)
	handle(t, s, "job", started.before(after(gate, echo)))
	ctx, cancel := context.WithCancel(t.Context())
	done := background(func() error {
		_, err := s.Call(ctx, message("job", ""))
		return err
	})

	started.await(t, 1)
	cancel()

	assert.ErrorIs(t, receive(t, done), context.Canceled)
}

func TestExpiredRequestsNeverRun(t *testing.T) {
	c := newCluster(t)
	client, runs := c.Service("client"), newRecorder()
	gate, open := newGate(t)
	handle(t, c.Service("worker"), "job", runs.before(after(gate, echo)), colony.Concurrency(1))
	publish(t, client, message("job", "busy"))
	runs.await(t, 1)

	var calls []<-chan error
	for _, m := range numbered("job", 50) {
		calls = append(calls, background(func() error {
			_, err := client.Call(within(t, 200*time.Millisecond), m)
			return err
		}))
	}
	for _, done := range calls {
		assert.ErrorIs(t, receive(t, done), context.DeadlineExceeded)
	}
	open()

	call(t, client, message("job", "fresh"))
	settle(t, c)
	assert.Equal(t, []string{"busy", "fresh"}, payloads(runs.all()))
}

func TestABystanderNeverWinsACall(t *testing.T) {
	c := newCluster(t)
	client, bystanders := c.Service("client"), newRecorder()
	gate, open := newGate(t)
	handle(t, c.Service("logger"), "job", bystanders.before(fail(nil)))
	handle(t, c.Service("broken"), "job", bystanders.before(fail(errors.New("broken"))))
	_, err := client.Call(t.Context(), message("job", ""))
	require.ErrorContains(t, err, "broken", "an error says more than an empty return")

	handle(t, c.Service("expert"), "job", after(gate, answer("42")))
	var response colony.Message
	done := background(func() (err error) {
		response, err = client.Call(t.Context(), message("job", ""))
		return err
	})
	bystanders.await(t, 4)
	select {
	case err := <-done:
		require.FailNow(t, "Call did not wait for the expert", "%v", err)
	case <-time.After(200 * time.Millisecond):
		open()
	}

	require.NoError(t, receive(t, done))
	assert.Equal(t, "42", string(response.Payload))
}

func TestCallDoesNotWaitForSlowerResponders(t *testing.T) {
	c := newCluster(t)
	gate, _ := newGate(t)
	handle(t, c.Service("worker"), "job", after(gate, answer("slow")), colony.Broadcast())
	handle(t, c.Service("worker"), "job", answer("quick"), colony.Broadcast())

	assert.Equal(t, "quick", string(call(t, c.Service("client"), message("job", "")).Payload))
}

func TestGatherGoesOnAfterAFailureAndEndsWithTheLastResponder(t *testing.T) {
	c := newCluster(t)
	client, chatty := c.Service("client"), c.Service("chatty")
	gate, open := newGate(t)
	handle(t, c.Service("broken"), "job", fail(errors.New("broken")))
	handle(t, c.Service("slow"), "job", after(gate, answer("slow")))
	consume(t, client, chatty, "job", responding(chatty, "first", "second"))

	got := map[string][]string{}
	for m, err := range client.Gather(within(t, patience), message("job", "")) {
		if remote, ok := errors.AsType[*colony.Error](err); ok {
			m.Payload = []byte("error: " + remote.Text)
			open()
		}
		got[m.FromName] = append(got[m.FromName], string(m.Payload))
	}

	assert.Equal(t, map[string][]string{"broken": {"error: broken"}, "slow": {"slow"}, "chatty": {"first"}}, got)
}

func TestJSONCarriesValuesAndExplainsMismatches(t *testing.T) {
	type sum struct{ A, B int }
	s, ctx := newCluster(t).Service("math"), within(t, patience)
	handle(t, s, "add", colony.JSON(func(_ context.Context, in sum) (int, error) {
		if in.A < 0 {
			return 0, &colony.Error{Code: "negative"}
		}
		return in.A + in.B, nil
	}))

	n, err := colony.CallJSON[int](ctx, s, "add", sum{2, 3})
	require.NoError(t, err)
	assert.Equal(t, 5, n)
	assert.Equal(t, "0", string(call(t, s, message("add", "")).Payload), "an empty payload is the zero value")

	for code, in := range map[string]any{"negative": sum{A: -1}, "bad_request": "two and three"} {
		_, err = colony.CallJSON[int](ctx, s, "add", in)
		var remote *colony.Error
		require.ErrorAs(t, err, &remote)
		assert.Equal(t, code, remote.Code)
	}
	_, err = colony.CallJSON[int](ctx, s, "add", make(chan int))
	assert.ErrorContains(t, err, "encoding the request")
	_, err = colony.CallJSON[sum](ctx, s, "add", sum{})
	assert.ErrorContains(t, err, "decoding the response")
}
