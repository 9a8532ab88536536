package replica

import (
	"context"
	"log/slog"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A fakeRoster knows no members, and says that every instance has left.
type fakeRoster struct{ called func() }

func (r fakeRoster) View() *roster.View                                { r.called(); return new(roster.View) }
func (r fakeRoster) SaidGoodbye(uint64) bool                           { r.called(); return true }
func (r fakeRoster) Update(context.Context, func(*wire.Profile)) error { r.called(); return nil }
func (r fakeRoster) Err() error                                        { r.called(); return nil }

type writerFunc func()

func (f writerFunc) Write(p []byte) (int, error) { f(); return len(p), nil }

func TestStepCallsTheRosterAndTheLoggerWithoutItsLock(t *testing.T) {
	s := newScript(t)
	calls := 0
	unlocked := func() {
		calls++
		if assert.True(t, s.mu.TryLock()) {
			s.mu.Unlock()
		}
	}
	s.config.Roster, s.config.Logger = fakeRoster{unlocked}, slog.New(slog.NewTextHandler(writerFunc(unlocked), nil))
	s.sub.Store(s.config.Cluster.Subscribe(broker.Feed{}))
	s.peer(peerToken)
	s.step() // reads the siblings, and logs the end of the session, which has no links
	s.step() // asks whether the peer has said goodbye
	assert.Equal(t, 3, calls)
}

func TestWriteDoesNotWaitForAnUnheardPeerThatSaidGoodbye(t *testing.T) {
	s := newScript(t)
	s.config.Roster = fakeRoster{func() {}}
	s.sub.Store(s.config.Cluster.Subscribe(broker.Feed{}))
	s.peer(peerToken).expires = int64(time.Hour)
	ours := &heartbeat{seq: 1}

	s.noteDepartures(s.readFacts().departed)
	assert.False(t, s.confirmed(ours, 0))
	s.noteDepartures(s.readFacts().departed)
	assert.True(t, s.confirmed(ours, 0))
	s.hear(wire.Frame{Session: 10, Seq: 1})
	assert.False(t, s.confirmed(ours, 0), "a peer that sends heartbeats may hold a lease until its Bye")
}

func TestStartMayRaceWithClose(t *testing.T) {
	cluster := newScript(t).config.Cluster
	for range 200 {
		s := New(Config{Cluster: cluster, Roster: fakeRoster{func() {}}})
		var callers sync.WaitGroup
		for range 2 {
			callers.Go(func() {
				_, err := s.await(wait.On(t.Context()))
				assert.ErrorIs(t, err, broker.ErrClosed)
			})
		}
		callers.Go(func() { s.Close(wait.On(t.Context()), wait.On(t.Context())) })
		callers.Wait()
	}
}
