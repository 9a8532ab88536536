package colonytest_test

import (
	"context"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonytest"
	"github.com/colonymq/colony/embedded"
)

func TestServicesReachEachOther(t *testing.T) {
	cluster := colonytest.NewCluster(t)
	require.Len(t, cluster.NSQD(), 2)
	greeter, client := cluster.Service("greeter"), cluster.Service("client")

	require.NoError(t, greeter.Handle("greet", func(_ context.Context, m colony.Message) ([]byte, error) {
		return append([]byte("hello, "), m.Payload...), nil
	}))
	reply, err := client.Call(t.Context(), client.NewMessage("greet", []byte("ant")))
	require.NoError(t, err)
	require.Equal(t, "hello, ant", string(reply.Payload))
}

func TestAdjustmentsApply(t *testing.T) {
	cluster := colonytest.NewCluster(t, func(c *embedded.Config) { c.Nodes = 1 })
	require.Len(t, cluster.NSQD(), 1)
	require.Equal(t, "first", cluster.Service("ant", func(c *colony.Config) { c.ID = "first" }).ID)
}

func TestEverythingEndsWithTheTest(t *testing.T) {
	var (
		s   *colony.Service
		log *slog.Logger
	)
	t.Run("inner", func(t *testing.T) {
		cluster := colonytest.NewCluster(t)
		s, log = cluster.Service("ant"), cluster.Config("ant").Logger
	})
	require.ErrorIs(t, s.Emit(s.NewMessage("ants", nil)), colony.ErrClosed)
	require.NotPanics(t, func() { log.Error("too late") })
}
