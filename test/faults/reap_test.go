package faults

import (
	"fmt"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/backlog"
	"github.com/colonymq/colony/internal/testbed"
)

// lasting returns the channels of each topic, but for what an instance that is
// gone may have left.
func lasting(topics []testbed.TopicStats) map[string][]string {
	isTransient, names := regexp.MustCompile(transient).MatchString, map[string][]string{}
	for _, topic := range topics {
		if !isTransient(topic.Name) {
			names[topic.Name] = nil
		}
		for _, c := range topic.Channels {
			if c.Clients > 0 || !isTransient(c.Name) {
				names[topic.Name] = append(names[topic.Name], c.Name)
			}
		}
	}
	return names
}

func TestWhatDeadInstancesLeaveIsRemovedAndNothingElse(t *testing.T) {
	long(t)
	each(t, queueSizes, func(t *testing.T, flag string) {
		const pairs = 15 // of which one is killed, and one shuts down
		w := newWorld(t, 1, flag)
		keeper := w.open("keeper")
		answer, answerNow := gated(t, echo)
		questions := keeper.handle("question", answer)
		keeper.handle("job", nil, colony.Broadcast())

		// What must stay, although nobody is connected to it.
		away := w.open("away")
		doomed := away.handle("order", alwaysFail, colony.Retry(1, 0))
		away.publish(event("order", "dead letter"))
		doomed.await(1)
		away.stop()
		named := event("order", "by name")
		named.ToName = "away"
		keeper.publish(event("order", "backlog"), named, event("unheard", "early"))
		testbed.CreateChannel(t, w.Node(0).HTTP, "inbox.transient", "foreign.transient")
		// This replica stays, and with it the topics of its service.
		w.open("app").handle("job", nil, colony.Broadcast())
		testbed.CreateChannel(t, w.Node(0).HTTP, backlog.Topic, "reports") // which may appear at any time
		before := lasting(testbed.Stats(t, w.Node(0).HTTP))

		for i := range pairs {
			victim, leaver := w.spawn(worker{name: "app", broadcast: true}), w.open("app")
			leaver.handle("job", nil, colony.Broadcast())
			keeper.publish(event("job", "ask"))
			require.NoError(t, leaver.Request(event("question", fmt.Sprint(i)), func(<-chan colony.Message) error { return nil }))
			questions.await(2 * (i + 1))
			leaver.stop()
			victim.Kill()
		}
		answerNow() // the responses are late

		require.EventuallyWithT(t, func(t *assert.CollectT) {
			assert.Equal(t, before, testbed.Topics(t, w.Node(0).HTTP), "nsqd")
			assert.Equal(t, before, testbed.LookupdTopics(t, w.lookupd), "nsqlookupd")
		}, time.Minute, 500*time.Millisecond)

		back := w.open("away")
		orders, early := back.handle("order", nil), back.handle("unheard", nil)
		orders.await(2)
		assert.Equal(t, map[string][]int{"backlog": {1}, "by name": {1}}, orders.attempts())
		early.await(1)
		w.deadLetters("away", "order").await(1)
	})
}

func TestAnInstanceThatWasCutOffLongEnoughToBeReapedComesBack(t *testing.T) {
	t.Parallel()
	w, link := newWorld(t, 1, "--mem-queue-size=0"), testbed.NewLink(t)
	keeper, app := w.open("keeper"), w.open("app", through(link))
	app.handle("news", echo, colony.Broadcast())
	link.Cut()
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.Empty(t, testbed.Topics(t, w.Node(0).HTTP)["news"])
	}, time.Minute, 500*time.Millisecond)

	link.Heal()
	app.awaitHealth(true)
	for _, m := range []colony.Message{event("news", "all"), direct(event("news", "one"), app)} {
		response, err := keeper.Call(t.Context(), m)
		require.NoError(t, err)
		assert.Equal(t, m.Payload, response.Payload)
	}
}
