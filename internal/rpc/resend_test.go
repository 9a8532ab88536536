package rpc

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A fakeTransport passes on the bodies that are published.
type fakeTransport chan []byte

func (fakeTransport) MaxMessage() int { return 1 << 20 }

func (f fakeTransport) Publish(_ wait.Limit, _ *outbox.Route, messages []broker.Message) (int, error) {
	for _, m := range messages {
		f <- wire.Copy(m.Body)
	}
	return len(messages), nil
}

func TestABreakBeforeACallIsQueuedSendsItAgainOnceUnderItsNumber(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		published := make(fakeTransport, 4)
		o := outbox.New(names.Instance{Token: 1}, published, nil)
		defer o.Close()
		st := &Stream{endpoint: &Endpoint{Config: Config{Outbox: o, Timeout: new(wait.Timeout)}}, open: true, collector: *call(service)}
		st.peers[0].breaks = 1 // the view below has another count
		check := func() {
			st.checked = false // the view has no replica, which is not to end the call
			st.check(new(roster.View), epoch)
			synctest.Wait()
		}

		check()
		require.Empty(t, published)
		request := wire.Envelope{Ask: 9, Deadline: time.Now().Add(time.Minute).UnixNano()}
		st.sent = sent{request, outbox.Dest{ContentType: "job"}, 7, 3}
		check()
		check()

		require.Len(t, published, 1)
		b, err := wire.Decode(<-published)
		require.NoError(t, err)
		assert.Equal(t, numbers.List{Sequence: 7, Set: numbers.Set{{First: 3, End: 4}}}, b.Numbers)
		assert.Equal(t, [][]byte{request.Record()}, b.Records)
	})
}
