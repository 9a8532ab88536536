package instance

import (
	"log/slog"
	"testing"

	"github.com/nsqio/go-nsq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

func TestMessageIDsDifferWithinAndBetweenRuns(t *testing.T) {
	seen := map[string]bool{}
	for range 2 {
		ids := NewMessageIDs(Identify("", "app", "same").Token)
		for range 1000 {
			seen[ids.Next()] = true
		}
	}
	assert.Len(t, seen, 2000)
}

func TestTheInboxPassesABundleOnlyToTheReceiverOfItsKind(t *testing.T) {
	in, err := New(Identify("", "app", ""), broker.Config{Logger: slog.New(slog.DiscardHandler)}, nil)
	require.NoError(t, err)
	defer in.Cluster.Close()
	defer in.Roster.Close(wait.On(t.Context()))
	var senders []string
	in.receivers.Replies = func(_ *broker.Node, b wire.Bundle) error {
		senders = append(senders, b.Name)
		return nil
	}
	dispatch := func(kind wire.Kind) error {
		return in.Dispatch(&nsq.Message{Body: wire.Bundle{Header: wire.Header{Kind: kind, Name: "peer"}}.Encode()})
	}

	require.NoError(t, dispatch(wire.Replies))
	assert.ErrorContains(t, dispatch(wire.Messages), "unexpected bundle")
	assert.ErrorContains(t, in.Dispatch(&nsq.Message{Body: []byte("text")}), "plain NSQ message")
	assert.Equal(t, []string{"peer"}, senders)
}
