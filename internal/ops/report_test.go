package ops

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/roster"
)

func TestReportSumsReplicasAndQueuesInOrder(t *testing.T) {
	first, second := member("billing", "1", multicast("price"), unicast("order")), member("billing", "2", unicast("order"))
	first.Announces, second.Announces = []string{"receipt"}, []string{"receipt", "invoice"}
	s := Survey{Members: []*roster.Member{first, second}, Queues: []*Queue{
		{Service: "billing", ContentType: "order", Channel: "billing", Count: Count{1, 2, 3}, Clients: 2},
		{Service: "billing", ContentType: "order", Channel: "billing", Private: true, Count: Count{10, 20, 30}},
		{Service: "billing", ContentType: "order", Channel: "dead-letters", Dead: true, Count: Count{4, 1, 0}},
		{Service: "billing", ContentType: "price", Channel: "billing", Leftover: true, Count: Count{Waiting: 6}},
		{Service: "archive", ContentType: "order", Channel: "archive", Clients: 1},
		{Service: "archive", ContentType: "price", Channel: "archive#ephemeral", Clients: 1},
	}}
	assert.Equal(t, []*Service{
		{Name: "archive", Instances: []string{}, Announces: []string{}, Consumes: []*Subscription{
			{ContentType: "order", OtherClients: true},
			{ContentType: "price"},
		}},
		{Name: "billing", Instances: []string{"1", "2"}, Announces: []string{"invoice", "receipt"}, Consumes: []*Subscription{
			{ContentType: "order", Replicas: 2, Backlog: Count{11, 22, 33}, DeadLetters: 5},
			{ContentType: "price", Replicas: 1, Multicast: true},
			{ContentType: "price", Leftover: true, Backlog: Count{Waiting: 6}},
		}},
	}, s.Report().Services)
}

func TestReportListsQueuesWithoutAnOwnerByTheirNSQNames(t *testing.T) {
	s := Survey{Queues: []*Queue{
		{Topic: "typo", ContentType: "typo", Count: Count{Waiting: 1}},
		{Topic: "unknown", Channel: "billing", Service: "billing"},
	}}
	assert.Equal(t, Report{Services: []*Service{}, Other: []Other{
		{Topic: "typo", ContentType: "typo", Backlog: Count{Waiting: 1}},
		{Topic: "unknown", Channel: "billing"},
	}}, s.Report())
}

func TestReportOmitsEmptyTopicsAndEmptyDeadLetterQueues(t *testing.T) {
	s := Survey{Queues: []*Queue{
		{Topic: "typo", ContentType: "typo"},
		{Service: "billing", ContentType: "order", Channel: "dead-letters", Dead: true},
	}}
	text, err := json.Marshal(s.Report())
	require.NoError(t, err)
	assert.JSONEq(t, `{"services": [], "other": []}`, string(text))
}
