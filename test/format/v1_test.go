package format

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonytest"
	"github.com/colonymq/colony/embedded"
	"github.com/colonymq/colony/internal/testbed"
)

// timeout is long because it only ends failing tests.
const timeout = 30 * time.Second

// The names of topics, channels and header keys are written out on purpose. They
// are part of the format, so a test must fail when colony derives other ones.
func TestVersion1MessagesAreRead(t *testing.T) {
	t.Parallel()
	tenant := map[string]string{"tenant": "acme"}
	for _, c := range []struct {
		file, topic, channel   string
		namespace, contentType string
		want                   []colony.Message // without what all have in common
	}{
		{
			file: "queued.bin", topic: "order.placed", channel: "billing", contentType: "order.placed",
			want: []colony.Message{
				{MessageID: "placed-1", Time: sentAt(1), Payload: []byte(`{"order":1}`), Header: tenant, Attempt: 1},
				{
					MessageID: "placed-2", Time: sentAt(2), Payload: []byte("\x00\xff\r\n\xc0LNY"),
					Header: map[string]string{"tenant": "café", "empty": ""}, Attempt: 1,
				},
				{MessageID: "placed-3", Time: sentAt(3), Payload: []byte{}, Attempt: 1},
			},
		},
		{
			file: "namespaced.bin", topic: "staging.order_placed_v2.colony-1ffdbade160d21b1", channel: "billing",
			namespace: "staging", contentType: "order/placed v2",
			want: []colony.Message{{MessageID: "staged-1", Time: sentAt(8), Payload: []byte(`{"order":8}`), Header: tenant, Attempt: 1}},
		},
		{
			file: "to-name.bin", topic: "order.refunded.billing.private.colony-da662d618fa3aa8d", channel: "billing",
			contentType: "order.refunded",
			want: []colony.Message{{
				MessageID: "refunded-1", Time: sentAt(4), Payload: []byte(`{"order":4}`), Header: tenant, Attempt: 1, ToName: "billing",
			}},
		},
		{
			file: "retry.bin", topic: "order.charged.billing.private.colony-4ec15dd06c8cd13d", channel: "billing",
			contentType: "order.charged",
			want:        []colony.Message{{MessageID: "charged-1", Time: sentAt(6), Payload: []byte(`{"order":6}`), Header: tenant, Attempt: 3}},
		},
		{
			file: "delayed.bin", topic: "order.reminder", channel: "billing", contentType: "order.reminder",
			want: []colony.Message{{
				MessageID: "reminder-1", Time: sentAt(5), Payload: []byte(`{"order":5}`), Header: tenant, Attempt: 1,
				NotBefore: time.Date(2020, 1, 2, 4, 0, 18, 500, time.UTC),
			}},
		},
		{
			file: "dead-letter.bin", topic: "order.invoiced.billing.dead.colony-efe26aad2e5017d0", channel: "dead-letters",
			contentType: colony.DeadLetters("billing", "order.invoiced"),
			want: []colony.Message{{
				MessageID: "invoiced-1", Time: sentAt(7), Payload: []byte(`{"order":7}`), Attempt: 1,
				Header: map[string]string{"tenant": "acme", "Colony-Reason": "card declined", "Colony-Attempts": "3"},
			}},
		},
	} {
		t.Run(c.file, func(t *testing.T) {
			t.Parallel()
			body, err := os.ReadFile(filepath.Join("testdata", "v1", c.file))
			require.NoError(t, err)
			cluster := colonytest.NewCluster(t, func(c *embedded.Config) { c.Nodes = 1 })
			nsqd := cluster.NSQD()[0]
			testbed.CreateChannel(t, nsqd, c.topic, c.channel)
			testbed.Pub(t, nsqd, c.topic, body)
			// Once the message is in its channel, no channel of another name gets it.
			awaitUnfinished(t, nsqd, c.topic, c.channel, 1)

			s := cluster.Service("billing", func(config *colony.Config) { config.Namespace = c.namespace })
			received := make(chan colony.Message, 100)
			require.NoError(t, s.Handle(c.contentType, func(_ context.Context, m colony.Message) ([]byte, error) {
				received <- m
				return nil, nil
			}))
			awaitUnfinished(t, nsqd, c.topic, c.channel, 0)

			var got []colony.Message
			for i := range c.want {
				want := &c.want[i]
				want.FromName, want.FromID, want.ContentType, want.Topic = "shop", "shop-1", c.contentType, c.topic
				select {
				case m := <-received:
					// The sender's inbox ended with the sender, so its name is not part of the stored format.
					m.Time, m.NotBefore, m.ResponseTopic = m.Time.UTC(), m.NotBefore.UTC(), ""
					got = append(got, m)
				case <-time.After(timeout):
					t.Fatalf("the handler got %d of %d messages", i, len(c.want))
				}
			}
			assert.ElementsMatch(t, c.want, got)
			require.NoError(t, s.Shutdown(t.Context()))
			assert.Empty(t, received, "the handler got more messages than were stored")
		})
	}
}

// sentAt returns the Time that the sender gave its nth event.
func sentAt(n int) time.Time { return time.Date(2020, 1, 2, 3, 4, n, 123456789, time.UTC) }

// awaitUnfinished waits until a channel holds the given number of NSQ messages.
func awaitUnfinished(t *testing.T, nsqd, topic, channel string, want int) {
	t.Helper()
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		unfinished := 0
		for _, stats := range testbed.Stats(t, nsqd) {
			for _, c := range stats.Channels {
				if stats.Name == topic && c.Name == channel {
					unfinished += c.Depth + c.InFlight + c.Deferred
				}
			}
		}
		assert.Equal(t, want, unfinished, "NSQ messages in channel %s of topic %s", channel, topic)
	}, timeout, 5*time.Millisecond)
}
