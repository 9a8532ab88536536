package ops

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
)

func sharedQueue(service, contentType string) *Queue {
	return &Queue{Topic: space.Topic(contentType), Channel: service}
}

func TestRetiringSelectsTheServicesOwnDurableQueues(t *testing.T) {
	order, refund, dead := sharedQueue("billing", "order"), sharedQueue("billing", "refund"), deadQueue("billing", "order")
	unknown, backlog := sharedQueue("billing", longType), sharedQueue("", longType+"2")
	ephemeral := &Queue{Topic: order.Topic, Channel: "billing#ephemeral", Service: "billing"}
	s := resolved(Filter{}, []*roster.Member{member("mail", "1", unicast("order"))},
		order, refund, dead, unknown, backlog, ephemeral, sharedQueue("mail", "order"))
	for filter, want := range map[Filter][]*Queue{
		{"billing", ""}:            {order, refund, dead},
		{"billing", "order"}:       {order, dead},
		{"billing", unknown.Topic}: {unknown},
		{"billing", backlog.Topic}: {},
	} {
		queues, err := s.QueuesToRetire(filter)
		require.NoError(t, err)
		assert.Equal(t, want, queues, "%+v", filter)
	}
	assert.Equal(t, []*Queue{unknown}, s.UnrecognisedQueues("billing"))
}

func TestRetiringSparesWhatARunningServiceUses(t *testing.T) {
	order, price, refund := sharedQueue("billing", "order"), sharedQueue("billing", "price"), sharedQueue("billing", "refund")
	s := resolved(Filter{}, []*roster.Member{member("billing", "1", unicast("order"), multicast("price"))},
		order, price, refund, deadQueue("billing", "price"))
	for _, contentType := range []string{"", "order"} {
		_, err := s.QueuesToRetire(Filter{"billing", contentType})
		assert.ErrorContains(t, err, "still running", "content type %q", contentType)
	}
	for contentType, want := range map[string]*Queue{"price": price, "refund": refund} {
		queues, err := s.QueuesToRetire(Filter{"billing", contentType})
		require.NoError(t, err)
		assert.Equal(t, []*Queue{want}, queues, contentType)
	}
}

func TestRetiringFailsWhileAnNSQClientReads(t *testing.T) {
	q := sharedQueue("billing", "order")
	q.Clients = 1
	_, err := resolved(Filter{}, nil, q).QueuesToRetire(Filter{Service: "billing"})
	assert.ErrorContains(t, err, "still reading")
}

func TestNothingIsDeletedWhileAServerDoesNotAnswer(t *testing.T) {
	s := resolved(Filter{}, nil, sharedQueue("billing", "order"), sharedQueue("", "typo"))
	s.Err = errors.New("nsqd is down")
	_, err := s.QueuesToRetire(Filter{Service: "billing"})
	assert.ErrorIs(t, err, s.Err)
	_, err = s.BacklogToDrop("typo")
	assert.ErrorIs(t, err, s.Err)
}

func TestOnlyABacklogWithoutAChannelIsDropped(t *testing.T) {
	backlog := sharedQueue("", "typo")
	s := resolved(Filter{}, nil, deadQueue("billing", "typo"), &Queue{Topic: space.Private("billing", "typo")}, backlog,
		sharedQueue("billing", "order"),
		// One node has no channel yet, and another has one that the survey leaves out.
		sharedQueue("", "price"), &Queue{Topic: space.Topic("price"), Channel: names.Own("unknown", 8)})

	queues, err := s.BacklogToDrop("typo")
	require.NoError(t, err)
	assert.Equal(t, []*Queue{backlog}, queues)
	for contentType, want := range map[string]string{"order": "has a subscriber", "price": "has a subscriber", "absent": "found no backlog"} {
		_, err := s.BacklogToDrop(contentType)
		assert.ErrorContains(t, err, want, contentType)
	}
}
