package faults

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
	"github.com/colonymq/colony/internal/wire"
)

func TestDeadLettersKeepTheMessageTheReasonAndTheCount(t *testing.T) {
	bothStyles(t, func(t *testing.T, on subscribe) {
		w := steadyWorld(t)
		runs := on(w.open("app"), "job", func(_ context.Context, m colony.Message) ([]byte, error) {
			switch string(m.Payload) {
			case "fails":
				return nil, errFlaky
			case "panics":
				panic("out of range")
			case "invalid":
				return nil, fmt.Errorf("parse: %w", colony.Permanent(errors.New("no such user")))
			}
			return nil, nil
		}, colony.Retry(3, soon))
		sender := w.open("sender")
		var ms []colony.Message
		for _, payload := range []string{"before", "fails", "panics", "invalid", "after"} {
			m := sender.NewMessage("job", []byte(payload))
			m.Header = map[string]string{"tenant": "7"}
			ms = append(ms, m)
		}
		sender.publish(ms...)
		runs.await(9)

		letters := map[string]colony.Message{}
		for _, r := range w.deadLetters("app", "job").await(3) {
			letters[string(r.Payload)] = r.Message
		}
		for i, want := range []struct{ reason, attempts string }{{errFlaky.Error(), "3"}, {"out of range", "3"}, {"parse: no such user", "1"}} {
			sent := ms[i+1]
			got := letters[string(sent.Payload)]
			assertSameMessage(t, sent, got)
			assert.Equal(t, "7", got.Header["tenant"])
			assert.Contains(t, got.Header[colony.HeaderReason], want.reason)
			assert.Equal(t, want.attempts, got.Header[colony.HeaderAttempts])
			assert.Equal(t, 1, got.Attempt)
		}
		assert.Equal(t, map[string][]int{
			"before": {1}, "fails": {1, 2, 3}, "panics": {1, 2, 3}, "invalid": {1}, "after": {1},
		}, runs.attempts())
	})
}

func TestMulticastAndDirectEventsBecomeDeadLettersToo(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	a, b := w.open("app"), w.open("app")
	a.handle("news", alwaysFail, colony.Broadcast(), colony.Retry(2, soon))
	b.handle("news", alwaysFail, colony.Broadcast(), colony.Retry(2, soon))
	w.open("sender").publish(event("news", "all"), direct(event("news", "one"), a))

	letters := w.deadLetters("app", "news")
	for _, r := range letters.await(3) {
		assert.Equal(t, "2", r.Header[colony.HeaderAttempts])
	}
	assert.Equal(t, map[string][]int{"all": {1, 1}, "one": {1}}, letters.attempts())
}

func TestDeadLettersOutlastARestartAndAreSharedByTheirReaders(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 2)
	app, jobs := w.open("app"), numbered("job", 200)
	runs := app.handle("job", alwaysFail, colony.Retry(1, 0))
	app.publish(jobs...)
	runs.await(len(jobs))
	app.stop()
	w.Node(0).Restart()
	w.Node(1).Restart()

	letters := &journal{t: t}
	for _, reader := range []string{"audit", "repair"} {
		require.NoError(t, w.open(reader).Handle(colony.DeadLetters("app", "job"), letters.record(nil)))
	}
	letters.await(len(jobs))
	w.awaitDrained("dead-letters")
	assert.Equal(t, once(jobs...), letters.attempts())
}

func TestADeadLetterWhoseReaderFailsComesAgain(t *testing.T) {
	bothStyles(t, func(t *testing.T, on subscribe) {
		w := steadyWorld(t)
		app := w.open("app")
		app.handle("job", alwaysFail, colony.Retry(2, soon))
		app.publish(event("job", "x"))
		letters := on(w.open("repair"), colony.DeadLetters("app", "job"), failUntil(3), colony.Retry(5, soon))
		for i, r := range letters.await(3) {
			assert.Equal(t, i+1, r.Attempt)
			assert.Equal(t, map[string]string{colony.HeaderReason: errFlaky.Error(), colony.HeaderAttempts: "2"}, r.Header)
		}
	})
}

func TestADeadLetterCanBeSentBack(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	app, repair := w.open("app"), w.open("repair")
	runs := app.handle("job", func(_ context.Context, m colony.Message) ([]byte, error) {
		if m.Header["repaired"] == "" {
			return nil, errFlaky
		}
		return nil, nil
	}, colony.Retry(2, soon))
	repair.handle(colony.DeadLetters("app", "job"), func(ctx context.Context, m colony.Message) ([]byte, error) {
		m.ContentType, m.ToName, m.Header = "job", "app", map[string]string{"repaired": "yes"}
		return nil, repair.Publish(ctx, m)
	})
	app.publish(event("job", "x"))
	all := runs.await(3)
	assert.Equal(t, map[string][]int{"x": {1, 2, 1}}, runs.attempts())
	assert.Equal(t, all[0].MessageID, all[2].MessageID)
}

func bundle(payload string) []byte {
	e := wire.Envelope{ID: "id", Payload: []byte(payload)}
	return wire.Bundle{Header: wire.Header{Token: 1, Name: "sender"}, Records: [][]byte{e.Record()}}.Encode()
}

func TestACorruptBundleBecomesADeadLetter(t *testing.T) {
	whole := bundle("payload")
	each(t, map[string][]byte{
		"only the magic": []byte(wire.Magic),
		"cut short":      whole[:len(whole)-3],
		"changed":        bytes.Replace(whole, []byte("payload"), []byte("paylord"), 1),
	}, func(t *testing.T, body []byte) {
		w := steadyWorld(t)
		runs := w.open("app").handle("job", nil)
		testbed.Pub(t, w.nsqd()[0], "job", body)
		testbed.Pub(t, w.nsqd()[0], "job", whole)

		letter := w.deadLetters("app", "job").await(1)[0]
		assert.Equal(t, body, letter.Payload)
		assert.Contains(t, letter.Header[colony.HeaderReason], "corrupt")
		runs.await(1)
		assert.Equal(t, map[string][]int{"payload": {1}}, runs.attempts())
	})
}

func TestABundleOfALaterVersionIsKept(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	app := w.open("app")
	runs := app.handle("job", nil, colony.Retry(1, 0))
	later := bundle("later")
	later[len(wire.Magic)] = wire.Version + 1
	testbed.Pub(t, w.nsqd()[0], "job", later)
	testbed.Pub(t, w.nsqd()[0], "job", bundle("now"))

	eventually(t, func(t *assert.CollectT) { assert.GreaterOrEqual(t, w.channel(t, "app").Requeued, 3) })
	app.stop()
	eventually(t, func(t *assert.CollectT) {
		c := w.channel(t, "app")
		assert.Equal(t, 1, c.Depth+c.Deferred)
	})
	assert.Equal(t, map[string][]int{"now": {1}}, runs.attempts())
	assert.Zero(t, w.channel(t, "dead-letters").Messages)
	assert.Len(t, app.log.lines("later release"), 1)
}

func TestADirectEventThatAwaitsItsTimeAtShutdownBecomesADeadLetter(t *testing.T) {
	each(t, map[string]time.Duration{"a retry": 0, "NotBefore": time.Minute}, func(t *testing.T, delay time.Duration) {
		w := steadyWorld(t)
		app := w.open("app")
		app.handle("job", alwaysFail, colony.Retry(2, time.Minute))
		m := direct(event("job", "x"), app)
		m.NotBefore = time.Now().Add(delay)
		w.open("sender").publish(m)
		time.Sleep(time.Second) // into the delay, wherever the message spends it

		app.stop()
		assert.Equal(t, "x", string(w.deadLetters("app", "job").await(1)[0].Payload))
	})
}
