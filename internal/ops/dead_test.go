package ops

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

// bundle returns the body of an NSQ message.
func bundle(h wire.Header, envelopes ...wire.Envelope) []byte {
	b := wire.Bundle{Header: h}
	for _, e := range envelopes {
		b.Records = append(b.Records, e.Record())
	}
	return b.Encode()
}

// badRecord announces a message ID that runs past the record's end.
var badRecord = []byte{1, 100}

func TestReplayKeepsTheMessageAndForgetsItsFailures(t *testing.T) {
	fresh := wire.Header{Scope: wire.ToService, Token: 7, Name: "shop", ID: "shop-1", ContentType: "order"}
	failed := fresh
	failed.Due, failed.Requeued, failed.Isolated, failed.Hops = 99, true, true, 1
	failed.Attempts, failed.Failures, failed.Reason = 2, 3, "declined"
	events := []wire.Envelope{{ID: "a", Time: 5, Header: map[string]string{"k": "v"}, Payload: []byte("one")}, {ID: "b"}}
	failed.Numbers = numbers.NewCounter().Next(2)

	counter := numbers.NewCounter()
	fresh.Numbers = numbers.List{Sequence: counter.Next(1).Sequence, Set: numbers.Set{{First: 2, End: 4}}}
	body, reason := resetForReplay(bundle(failed, events...), false, counter)
	assert.Empty(t, reason)
	assert.Equal(t, bundle(fresh, events...), body)
}

func TestReplayLeavesAPlainMessageAsItIs(t *testing.T) {
	body, reason := resetForReplay([]byte("plain"), false, numbers.NewCounter())
	assert.Empty(t, reason)
	assert.Equal(t, "plain", string(body))
}

func TestReplayRedirectsADirectMessageToItsService(t *testing.T) {
	for from, to := range map[wire.Scope]wire.Scope{wire.ToInstance: wire.ToService, wire.ToAll: wire.ToAll} {
		body, reason := resetForReplay(bundle(wire.Header{Scope: from}, wire.Envelope{ID: "a"}), true, numbers.NewCounter())
		require.Empty(t, reason)
		assert.Equal(t, bundle(wire.Header{Scope: to}, wire.Envelope{ID: "a"}), wire.Downgrade(body))
	}
}

func TestReplaySkipsWhatWouldNotBeHandled(t *testing.T) {
	event, corrupt := wire.Envelope{ID: "a"}, wire.ErrCorrupt.Error()+": wrong checksum"
	later := bundle(wire.Header{}, event)
	later[len(wire.Magic)]++
	for name, c := range map[string]struct {
		body []byte
		want SkipReason
	}{
		"direct message":             {bundle(wire.Header{Scope: wire.ToInstance}, event), SkipDirect},
		"expired request":            {bundle(wire.Header{}, event, wire.Envelope{Ask: 1, Deadline: 1}), SkipExpired},
		"request with time left":     {bundle(wire.Header{}, wire.Envelope{Ask: 1, Deadline: math.MaxInt64}), ""},
		"truncated bundle":           {bundle(wire.Header{}, event)[:20], SkipUnreadable},
		"later version":              {later, SkipUnreadable},
		"bad record":                 {wire.Bundle{Records: [][]byte{badRecord}}.Encode(), SkipUnreadable},
		"wrapped corrupt bundle":     {bundle(wire.Header{Reason: corrupt}, event), SkipUnreadable},
		"wrapped corrupt record":     {bundle(wire.Header{Token: 7, Reason: corrupt}, wire.Envelope{Payload: badRecord}), SkipUnreadable},
		"handler's look-alike error": {bundle(wire.Header{Token: 7, Reason: corrupt}, event), ""},
		"wrapped plain message":      {bundle(wire.Header{Reason: "declined"}, event), ""},
	} {
		_, reason := resetForReplay(c.body, false, numbers.NewCounter())
		assert.Equal(t, c.want, reason, name)
	}
}

func TestDeadLettersAreTheSelectedQueuesThatAreNotEmpty(t *testing.T) {
	want := &Queue{Service: "billing", ContentType: "order", Dead: true, Count: Count{InFlight: 1}}
	s := Survey{Queues: []*Queue{
		{Service: "billing", ContentType: "order", Count: Count{Waiting: 1}},
		{Service: "billing", ContentType: "refund", Dead: true},
		{Service: "mail", ContentType: "order", Dead: true, Count: Count{Waiting: 1}},
		want,
	}}
	assert.Equal(t, []*Queue{want}, s.DeadLetters(Filter{Service: "billing"}))
}

func TestReplayNeedsAChannelOnThePrivateTopic(t *testing.T) {
	dead := &Queue{Service: "billing", ContentType: "order", Dead: true}
	s := Survey{Queues: []*Queue{
		{Service: "billing", ContentType: "order", Channel: "billing"},
		{Service: "billing", ContentType: "order", Private: true},
		{Service: "billing", ContentType: "refund", Channel: "billing", Private: true},
		{Service: "mail", ContentType: "order", Channel: "mail", Private: true},
	}}
	assert.ErrorContains(t, s.CanReplay(dead), "has no channel")
	s.Queues = append(s.Queues, &Queue{Service: "billing", ContentType: "order", Channel: "billing", Private: true})
	assert.NoError(t, s.CanReplay(dead))
	assert.ErrorContains(t, s.CanReplay(&Queue{Topic: "unknown", Dead: true}), "cannot tell whose")
}
