package colony_test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"

	"github.com/nsqio/go-nsq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
	"github.com/colonymq/colony/internal/wire"
)

// streaming returns a Func that publishes each text as a response, and then
// returns what last does.
func streaming(s *colony.Service, texts []string, last colony.Func) colony.Func {
	return func(ctx context.Context, m colony.Message) ([]byte, error) {
		var responses []colony.Message
		for _, text := range texts {
			responses = append(responses, s.NewResponse(m, "row", []byte(text)))
		}
		if err := s.Publish(ctx, responses...); err != nil {
			return nil, err
		}
		return last(ctx, m)
	}
}

func TestEachRespondersStreamArrivesInOrder(t *testing.T) {
	c := newCluster(t)
	for _, id := range []string{"a", "b"} {
		s := c.Service("table", withID(id))
		handle(t, s, "scan", streaming(s, numbers(2000), fail(nil)), colony.Broadcast())
	}

	got := map[string][]string{}
	for _, m := range gather(t, c.Service("client"), message("scan", "")) {
		got[m.FromID] = append(got[m.FromID], string(m.Payload))
	}

	assert.Equal(t, map[string][]string{"a": numbers(2000), "b": numbers(2000)}, got)
}

func TestAReturnCountsAsAResponseUnlessItIsNilAfterOthers(t *testing.T) {
	s := newCluster(t).Service("table")
	for name, tc := range map[string]struct {
		f    colony.Func
		want []string
	}{
		"nil alone":   {fail(nil), []string{""}},
		"nil after":   {streaming(s, numbers(2), fail(nil)), []string{"0", "1"}},
		"value after": {streaming(s, numbers(2), answer("end")), []string{"0", "1", "end"}},
	} {
		handle(t, s, name, tc.f)
		assert.Equal(t, tc.want, payloads(gather(t, s, message(name, ""))), name)
		assert.Equal(t, tc.want, payloads(request(t, s, message(name, "")).final(t)), name)
	}
}

func TestAnErrorEndsAStreamAfterItsResponses(t *testing.T) {
	s := newCluster(t).Service("table")
	handle(t, s, "scan", streaming(s, numbers(2), fail(errors.New("disk on fire"))))

	got := request(t, s, message("scan", "")).final(t)

	require.Equal(t, []string{"0", "1", ""}, payloads(got))
	assert.ErrorContains(t, got[2].Err, "disk on fire")
}

func TestASlowReaderHoldsBackItsResponderAndNobodyElse(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct{ rows, size, window int }{
		"small responses": {rows: 300, size: 0, window: 256},
		"large responses": {rows: 20, size: 128 << 10, window: 8},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			client, table := c.Service("client"), c.Service("table")
			var sent atomic.Int64
			record(t, table, "echo")
			handle(t, table, "scan", func(_ context.Context, m colony.Message) ([]byte, error) {
				for _, number := range numbers(tc.rows) {
					if err := table.Emit(table.NewResponse(m, number, make([]byte, tc.size))); err != nil {
						return nil, err
					}
					sent.Add(1)
				}
				return nil, nil
			})

			var got []string
			for m, err := range client.Gather(within(t, 3*patience), message("scan", "")) {
				require.NoError(t, err)
				if got = append(got, m.ContentType); len(got) > 1 {
					continue
				}
				eventually(t, func() bool { return sent.Load() >= int64(tc.window) }, "the credit is used")
				for _, m := range numbered("echo", 20) {
					assert.Equal(t, m.Payload, call(t, client, m).Payload)
				}
				assert.LessOrEqual(t, sent.Load(), int64(tc.window+1))
			}
			assert.Equal(t, numbers(tc.rows), got)
		})
	}
}

func TestAStreamStopsWhenItsReaderLeaves(t *testing.T) {
	c := newCluster(t)
	table, stopped := c.Service("table"), make(chan error, 1)
	handle(t, table, "scan", func(ctx context.Context, m colony.Message) ([]byte, error) {
		_, err := streaming(table, numbers(5000), echo)(ctx, m)
		stopped <- err
		return nil, err
	})

	for _, err := range c.Service("client").Gather(t.Context(), message("scan", "")) {
		require.NoError(t, err)
		break
	}

	assert.ErrorIs(t, receive(t, stopped), context.Canceled)
}

func TestAResponseAfterTheReturnIsRefused(t *testing.T) {
	s := newCluster(t).Service("worker")
	got := record(t, s, "job")
	call(t, s, message("job", ""))

	err := s.Emit(s.NewResponse(got.all()[0], "late", nil))

	assert.ErrorContains(t, err, "the handler has returned")
}

// intercept sends a Request whose responses the test delivers itself, through
// HandleMessage, in any order.
func intercept(t *testing.T) (responses *recorder, deliver func(seq uint64, step wire.Step)) {
	t.Parallel()
	c := testbed.NewCluster(t, 1)
	client := newService(t, "client", c.Lookupd())
	responses = request(t, client, message("job", ""))

	spy, err := nsq.NewConsumer("job", "spy", nsq.NewConfig())
	require.NoError(t, err)
	bodies := make(chan []byte, 1)
	spy.SetLogger(nil, nsq.LogLevelError)
	spy.AddHandler(nsq.HandlerFunc(func(m *nsq.Message) error { bodies <- m.Body; return nil }))
	require.NoError(t, spy.ConnectToNSQD(c.Node(0).TCP))
	t.Cleanup(func() { spy.Stop(); <-spy.StopChan })
	sent, err := wire.Decode(receive(t, bodies))
	require.NoError(t, err)
	var asked wire.Envelope
	require.NoError(t, asked.Decode(sent.Records[0]))

	// The client's own token stands in for the responder's, which must be live.
	header := wire.Header{Kind: wire.Replies, Token: sent.Token, Name: "worker"}
	return responses, func(seq uint64, step wire.Step) {
		e := wire.Envelope{Answer: asked.Ask, Seq: seq, Step: step, Payload: fmt.Append(nil, seq)}
		require.NoError(t, client.HandleMessage(nsq.NewMessage(nsq.MessageID{}, wire.Seal(e.Append(header.Begin(nil))))))
	}
}

func TestHandleMessageOrdersResponsesAndDropsRepeats(t *testing.T) {
	responses, deliver := intercept(t)

	deliver(3, wire.Last)
	for _, seq := range []uint64{1, 1, 0, 0, 2} {
		deliver(seq, wire.More)
	}

	assert.Equal(t, numbers(4), payloads(responses.final(t)))
}

func TestAStreamGoesOnAfterItsCallersConnectionsBreak(t *testing.T) {
	c := newCluster(t)
	link := testbed.NewLink(t)
	worker, boss := c.Service("worker"), c.Service("boss", func(c *colony.Config) { c.Dial = link.Dial })
	gate, open := newGate(t)
	sent := make(chan struct{})
	handle(t, worker, "rows", func(ctx context.Context, m colony.Message) ([]byte, error) {
		assert.NoError(t, worker.Publish(ctx, worker.NewResponse(m, "row", []byte("0"))))
		_, _ = after(gate, echo)(ctx, m) // it never fails
		assert.NoError(t, worker.Publish(ctx, worker.NewResponse(m, "row", []byte("1"))))
		close(sent)
		return []byte("2"), nil
	})

	var got []colony.Message
	for m, err := range boss.Gather(within(t, patience), message("rows", "")) {
		require.NoError(t, err)
		if got = append(got, m); len(got) == 1 {
			link.Freeze()
			open()
			receive(t, sent)
			link.Cut() // the second row is lost with the socket
			link.Heal()
		}
	}
	assert.Equal(t, numbers(3), payloads(got))
}
