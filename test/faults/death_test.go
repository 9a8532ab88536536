package faults

import (
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

const (
	takeOver   = 15 * time.Second // until a peer has a killed replica's messages
	noticeLoss = 3 * time.Second  // until a caller knows that its responder was killed
)

func TestAKilledReplicasMessagesReachAPeer(t *testing.T) {
	each(t, map[string]bool{"Handle": false, "Consume": true}, func(t *testing.T, consume bool) {
		w := newWorld(t, 2)
		victim := w.spawn(worker{name: "app", consume: consume})
		jobs := []colony.Message{event("job", "hang 1"), event("job", "hang 2"), event("job", "hang 3")}
		w.open("sender").publish(jobs...)
		victim.WaitLine("start hang 1")
		victim.Kill()
		killed := time.Now()

		peer := w.open("app").handle("job", nil)
		peer.awaitDistinct(len(jobs))
		assert.Less(t, time.Since(killed), takeOver+slack)
		assert.Equal(t, []int{2}, peer.attempts()["hang 1"])
	})
}

func TestAFrozenReplicasMessagesReachAPeer(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	victim, sender := w.spawn(worker{name: "app"}), w.open("sender")
	sender.publish(event("job", "hang"))
	victim.WaitLine("start hang")
	peer := w.open("app").handle("job", nil)
	victim.Freeze()

	jobs := numbered("job", 20)
	for _, m := range jobs {
		sender.publish(m)
	}
	peer.awaitDistinct(len(jobs) + 1)
}

func TestACallWhoseReplicaIsKilledIsAnsweredByAnother(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 2)
	victim, caller := w.spawn(worker{name: "app"}), w.open("caller")
	var response colony.Message
	done := background(func() (err error) {
		response, err = caller.Call(t.Context(), event("job", "hang"))
		return err
	})
	victim.WaitLine("start hang")
	peer := w.open("app")
	peer.handle("job", echo)
	victim.Kill()

	require.NoError(t, receive(t, done))
	assert.Equal(t, peer.ID, response.FromID)
}

func TestACallLearnsThatItsOnlyResponderWasKilled(t *testing.T) {
	type route struct {
		broadcast    bool
		toName, toID string
	}
	each(t, map[string]route{
		"unicast":   {},
		"multicast": {broadcast: true},
		"direct":    {toName: "app", toID: "victim"},
	}, func(t *testing.T, c route) {
		w := newWorld(t, 2)
		victim, caller := w.spawn(worker{name: "app", id: "victim", broadcast: c.broadcast}), w.open("caller")
		m := event("job", "hang")
		m.ToName, m.ToID = c.toName, c.toID
		done := background(func() error {
			_, err := caller.Call(t.Context(), m)
			return err
		})
		victim.WaitLine("start hang")
		victim.Kill()
		killed := time.Now()

		err := receive(t, done)
		assert.Less(t, time.Since(killed), noticeLoss+slack)
		require.ErrorIs(t, err, colony.ErrResponderLost)
		assert.ErrorContains(t, err, "app")
		_, err = caller.Call(t.Context(), m)
		assert.ErrorIs(t, err, colony.ErrNoResponders)
	})
}

func TestGatherNamesTheKilledReplicaAndKeepsTheOthers(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 2)
	victim, peer := w.spawn(worker{name: "app", id: "victim", broadcast: true}), w.open("app")
	peer.handle("job", echo, colony.Broadcast())

	outcomes, killed := map[string]error{}, time.Time{}
	for m, err := range w.open("caller").Gather(t.Context(), event("job", "hang")) {
		if outcomes[m.FromID] = err; m.FromID == peer.ID {
			victim.WaitLine("start hang")
			victim.Kill()
			killed = time.Now()
		}
	}
	assert.Less(t, time.Since(killed), noticeLoss+slack)
	assert.Len(t, outcomes, 2)
	assert.NoError(t, outcomes[peer.ID])
	assert.ErrorIs(t, outcomes["victim"], colony.ErrResponderLost)
}

func TestAStreamThatHasBegunIsLostWithItsReplica(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 2)
	victim := w.spawn(worker{name: "app", id: "victim"})
	responses := make(chan colony.Message, 8)
	require.NoError(t, w.open("caller").Request(event("job", "stream"), func(ms <-chan colony.Message) error {
		defer close(responses)
		for m := range ms {
			responses <- m
		}
		return nil
	}))
	require.Equal(t, "first", string(receive(t, responses).Payload))
	w.open("app").handle("job", echo) // its answer must not be spliced onto the stream
	victim.Kill()

	last := receive(t, responses)
	assert.ErrorIs(t, last.Err, colony.ErrResponderLost)
	assert.Equal(t, "victim", last.FromID)
	assert.Zero(t, receive(t, responses), "the channel closes")
}

func TestAResponderIsReleasedWhenItsCallerIsKilled(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	victim, oracle := w.spawn(worker{name: "app"}), w.open("oracle")
	ended := make(chan error, 1)
	stream, open := gated(t, func(ctx context.Context, m colony.Message) ([]byte, error) {
		err := oracle.Publish(ctx, slices.Repeat([]colony.Message{oracle.NewResponse(m, "part", nil)}, 10_000)...)
		ended <- err
		return nil, err
	})
	runs := oracle.handle("question", stream)
	oracle.publish(event("job", "ask"))
	runs.await(1)
	victim.Kill()
	killed := time.Now()
	open()

	assert.Error(t, receive(t, ended))
	assert.Less(t, time.Since(killed), noticeLoss+slack)
	w.awaitDrained("oracle")
}

func TestAMessageThatKillsItsProcessIsGivenUpAlone(t *testing.T) {
	each(t, map[string]bool{"Handle": false, "Consume": true}, func(t *testing.T, consume bool) {
		w := steadyWorld(t)
		letters := w.deadLetters("app", "job")
		app := w.spawn(worker{name: "app", consume: consume})
		jobs := numbered("job", 20)
		w.open("sender").publish(slices.Insert(slices.Clone(jobs), 10, event("job", "poison"))...)

		// Restart it after each death, as a supervisor would.
		var lines []string
		finished := func() map[string][]int {
			done := map[string][]int{}
			for _, line := range slices.Concat(lines, app.Lines()) {
				if payload, ok := strings.CutPrefix(line, "done "); ok {
					done[payload] = []int{1}
				}
			}
			return done
		}
		for deadline := time.Now().Add(2 * patience); len(letters.all()) == 0 || len(finished()) < len(jobs); {
			require.True(t, time.Now().Before(deadline), "dead letters: %v; output: %q", letters.attempts(), lines)
			select {
			case <-app.Done():
				lines = append(lines, app.Lines()...)
				app = w.start(worker{name: "app", consume: consume})
			case <-time.After(poll):
			}
		}
		assert.Equal(t, once(jobs...), finished())
		assert.Equal(t, map[string][]int{"poison": {1}}, letters.attempts())
		assert.Contains(t, letters.all()[0].Header[colony.HeaderReason], "died")
	})
}
