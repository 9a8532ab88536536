package faults

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

// callUntil calls until one call has, or has not, gone through the topic of jobs.
func (w *world) callUntil(caller *instance, byTopic bool) {
	w.t.Helper()
	eventually(w.t, func(t *assert.CollectT) {
		before := count(t, w.Node(0), isJob)
		_, err := caller.Call(within(w.t, patience), event("job", "x"))
		assert.NoError(t, err)
		assert.Equal(t, byTopic, count(t, w.Node(0), isJob) > before)
	})
}

func TestCallsTakeTheirTopicWhileAnybodyElseReadsIt(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	runs, caller := w.open("app").handle("job", echo), w.open("caller")
	w.callUntil(caller, false)

	testbed.CreateChannel(t, w.Node(0).HTTP, "job", "audit")
	w.callUntil(caller, true)
	for _, r := range runs.all() {
		assert.Equal(t, "job", r.Topic)
	}
}

func TestCallsGoStraightAgainAfterAPause(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	w.open("app").handle("job", echo)
	caller := w.open("caller")
	w.callUntil(caller, false)

	w.operate("pause", "job", "app")
	eventually(t, func(c *assert.CollectT) {
		_, err := caller.Call(within(t, time.Second), event("job", "x"))
		assert.ErrorIs(c, err, colony.ErrPaused)
	})

	w.operate("unpause", "job", "app")
	w.callUntil(caller, false)
}

func TestACallThatWentStraightToAKilledReplicaIsAnsweredByAnother(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	victim, caller := w.spawn(worker{name: "app", id: "victim"}), w.open("caller")
	w.callUntil(caller, false)
	answered := background(func() colony.Message {
		response, err := caller.Call(within(t, patience), event("job", "hang"))
		assert.NoError(t, err)
		return response
	})
	victim.WaitLine("start hang")

	other := w.open("app")
	other.handle("job", echo)
	victim.Kill()
	assert.Equal(t, other.ID, receive(t, answered).FromID)
}
