package colony_test

import (
	"errors"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonytest"
	"github.com/colonymq/colony/internal/testbed"
)

// channelTotals adds up what the nodes say of a topic's channels.
func channelTotals(t require.TestingT, c *colonytest.Cluster, topic string) (sum testbed.ChannelStats) {
	for _, node := range c.NSQD() {
		for _, stats := range testbed.Stats(t, node) {
			for _, ch := range stats.Channels {
				if stats.Name == topic {
					sum.InFlight += ch.InFlight
					sum.Messages += ch.Messages
					sum.TimedOut += ch.TimedOut
				}
			}
		}
	}
	return sum
}

func TestConsumeFinishesAMessageWhenItTakesTheNext(t *testing.T) {
	c := newCluster(t)
	s, got := c.Service("anteater"), newRecorder()
	consume(t, s, s, "ants", got.read)

	for i, m := range numbered("ants", 5) {
		publish(t, s, m)
		got.await(t, i+1) // so the held message does not use up the prefetch
		require.EventuallyWithT(t, func(t *assert.CollectT) {
			assert.Equal(t, testbed.ChannelStats{Messages: i + 1, InFlight: 1}, channelTotals(t, c, "ants"))
		}, patience, 10*time.Millisecond)
	}
}

func TestAHeldMessageIsFinishedBeforeNSQDTakesItBack(t *testing.T) {
	c := newCluster(t, withNSQD(func(o *nsqd.Options) { o.MsgTimeout, o.MaxMsgTimeout = 4*time.Second, 4*time.Second }))
	s, got := c.Service("anteater"), newRecorder()
	consume(t, s, s, "ants", got.read)
	start := time.Now()
	publish(t, s, message("ants", "last"))
	got.await(t, 1)

	settle(t, c)

	assert.Greater(t, time.Since(start), 2*time.Second, "it is held for most of the time")
	assert.Equal(t, testbed.ChannelStats{Messages: 1}, channelTotals(t, c, "ants"))
	assert.Len(t, got.all(), 1)
}

func TestWhatConsumeReturnsSettlesItsLastMessage(t *testing.T) {
	t.Parallel()
	errFull := errors.New("full")
	for name, tc := range map[string]struct {
		end   func() error
		error string
	}{
		"nil finishes it":     {func() error { return nil }, ""},
		"an error retries it": {func() error { return errFull }, "full"},
		"a panic retries it":  {func() error { panic("choked") }, "choked"},
	} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			var log journal
			s := c.Service("anteater", log.attach)
			publish(t, s, numbered("ants", 5)...)

			var last colony.Message
			rest := numbers(5)
			err := s.Consume("ants", func(ants <-chan colony.Message) error {
				<-ants
				last = <-ants
				return tc.end()
			}, colony.Retry(3, time.Millisecond))
			require.Equal(t, "1", string(last.Payload), "one bundle is read in order")
			if tc.error == "" {
				require.NoError(t, err)
				rest = rest[2:]
			} else {
				require.ErrorContains(t, err, tc.error)
				log.await(t, tc.error)
				rest = rest[1:]
			}

			again := newRecorder()
			done := consume(t, s, s, "ants", again.read)
			again.await(t, len(rest))
			require.NoError(t, s.Shutdown(t.Context()))
			require.NoError(t, receive(t, done))
			assert.ElementsMatch(t, rest, payloads(again.final(t)))
			for _, m := range again.all() {
				assert.Equal(t, m.MessageID == last.MessageID, m.Attempt == 2, "only the failed one uses an attempt")
			}
		})
	}
}

func TestConsumeMayRespondLongAfterItHasMovedOn(t *testing.T) {
	c := newCluster(t)
	client, worker, requests := c.Service("client"), c.Service("worker"), newRecorder()
	consume(t, client, worker, "job", requests.read)
	responses := request(t, client, message("job", "first"))
	first := requests.await(t, 1)[0]
	publish(t, client, message("job", "second"))
	requests.await(t, 2)

	publish(t, worker, worker.NewResponse(first, "result", []byte("late")))

	assert.Equal(t, []string{"late"}, payloads(responses.await(t, 1)))
}
