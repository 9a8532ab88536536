package replica

import (
	"log/slog"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wire"
)

// A script gives a Store one peer's messages in an order that two nsqd produce
// only when one of them is slow at just the wrong moment.
type script struct {
	*Store
	t  *testing.T
	ss *session
}

const peerToken = 2

func newScript(t *testing.T) script {
	t.Parallel()
	cluster, err := broker.New(broker.Config{Logger: slog.New(slog.DiscardHandler)}) // never started
	require.NoError(t, err)
	s := script{New(Config{Cluster: cluster, Token: 1}), t, &session{table: newTable(1 << 20), id: 1, synced: true}}
	s.session.Store(s.ss)
	return s
}

func (s script) hear(f wire.Frame, entries ...wire.Entry) {
	body := (&wire.Header{Kind: wire.Cache, Token: peerToken}).Begin(nil)
	for _, e := range entries {
		body = e.Append(body)
	}
	b, err := wire.Decode(seal(body, &f))
	require.NoError(s.t, err)
	s.Receive(new(broker.Node), b)
}

func TestEveryHeartbeatIsAppliedInWhateverOrderItComes(t *testing.T) {
	s := newScript(t)
	for i, f := range []wire.Frame{
		{Session: 10, Seq: 5},
		{Session: 10, Seq: 4}, // before the first that was heard
		{Session: 10, Seq: 7}, // after a gap
		{Session: 20, Seq: 1},
		{Session: 10, Seq: 6}, // of a session that is over
	} {
		key := wire.Key{Name: strconv.Itoa(i)}
		s.hear(f, wire.Entry{Key: key, Stamp: wire.Stamp{Time: 30}})
		_, ok := s.ss.table.get(key, 0)
		assert.True(t, ok, "%+v", f)
	}
}

func TestAcknowledgementEndsWithItsSendersSession(t *testing.T) {
	s := newScript(t)
	ours := &heartbeat{seq: 3}
	confirmedAfter := func(f wire.Frame) bool {
		s.hear(f)
		return s.confirmed(ours, s.clock.local())
	}
	ack := func(clock int64) wire.Frame {
		return wire.Frame{Purpose: wire.Ack, Session: s.ss.id, Seq: ours.seq, Clock: clock}
	}
	assert.False(t, confirmedAfter(wire.Frame{Session: 10, Seq: 1}))
	assert.True(t, confirmedAfter(ack(12)))
	assert.False(t, confirmedAfter(wire.Frame{Session: 20, Seq: 1}))
	assert.False(t, confirmedAfter(ack(14)), "a late one from the old session")
	assert.True(t, confirmedAfter(ack(32)))
	assert.True(t, confirmedAfter(wire.Frame{Session: 30, Seq: 1}), "it overtook the first heartbeat of its session")
}
