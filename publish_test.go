package colony_test

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

func TestASenderMayVanishRightAfterPublish(t *testing.T) {
	c := newCluster(t)
	got := record(t, c.Service("anteater"), "ants")
	link := testbed.NewLink(t)
	sender := c.Service("anthill", func(c *colony.Config) { c.Dial = link.Dial })

	publish(t, sender, numbered("ants", 500)...)
	link.Cut()

	assert.ElementsMatch(t, numbers(500), payloads(got.await(t, 500)))
}

func TestUnicastGivesEachServiceEachEventOnce(t *testing.T) {
	c := newCluster(t)
	shared := newRecorder()
	for range 3 {
		handle(t, c.Service("anteater"), "ants", shared.before(echo))
	}
	other := record(t, c.Service("aardvark"), "ants")
	sender := c.Service("anthill")

	events := numbered("ants", 600)
	publish(t, sender, events[:500]...)
	for _, m := range events[500:] {
		require.NoError(t, sender.Emit(m))
	}

	settle(t, c)
	assert.ElementsMatch(t, numbers(600), payloads(shared.all()))
	assert.ElementsMatch(t, numbers(600), payloads(other.all()))
}

func TestEventsWaitForAServiceThatIsDown(t *testing.T) {
	c := newCluster(t)
	record(t, c.Service("aardvark"), "ants") // takes whatever waits on the topic itself
	first := c.Service("anteater")
	record(t, first, "ants")
	require.NoError(t, first.Shutdown(t.Context()))

	sender := c.Service("anthill")
	publish(t, sender, message("ants", "for all"), to("anteater", "", message("ants", "by name")))

	got := record(t, c.Service("anteater"), "ants").await(t, 2)
	assert.ElementsMatch(t, []string{"for all", "by name"}, payloads(got))
}

func TestTheFirstSubscriberGetsWhatCameBefore(t *testing.T) {
	c := newCluster(t)
	sender := c.Service("anthill")
	publish(t, sender, numbered("ants", 20)...)
	require.NoError(t, sender.Shutdown(t.Context()))

	got := record(t, c.Service("anteater"), "ants").await(t, 20)
	assert.ElementsMatch(t, numbers(20), payloads(got))
}

func TestMulticastReachesEveryLiveReplica(t *testing.T) {
	c := newCluster(t)
	var replicas []*recorder
	for range 3 {
		replicas = append(replicas, record(t, c.Service("anteater"), "ants", colony.Broadcast()))
	}
	publish(t, c.Service("anthill"), numbered("ants", 300)...)
	settle(t, c)
	late := record(t, c.Service("anteater"), "ants", colony.Broadcast())

	settle(t, c)
	for _, got := range replicas {
		assert.ElementsMatch(t, numbers(300), payloads(got.all()))
	}
	assert.Empty(t, late.all())
}

// dropCounter is an Observer that adds up colony.Dropped.
type dropCounter struct{ atomic.Int64 }

func (*dropCounter) Begin(ctx context.Context, a colony.Activity) (context.Context, map[string]string, func(error)) {
	return ctx, a.Message.Header, func(error) {}
}

func (d *dropCounter) Count(_ string, c colony.Counter, _ string, n int) {
	if c == colony.Dropped {
		d.Add(int64(n))
	}
}

func TestMulticastDropsAreLoggedAndCounted(t *testing.T) {
	const sent = 2500 // more than both nodes hold
	c := newCluster(t, withNSQD(func(o *nsqd.Options) { o.MemQueueSize = 1000 }))
	var log journal
	var dropped dropCounter
	slow := c.Service("slow", log.attach, func(c *colony.Config) { c.Observer = &dropped })
	gate, open := newGate(t)
	got := newRecorder()
	handle(t, slow, "ticks", after(gate, got.before(echo)), colony.Broadcast(), colony.Concurrency(1))

	// Bare, so that each is an NSQ message of its own.
	require.NoError(t, c.Service("clock").PublishBare(t.Context(), "ticks", slices.Repeat([][]byte{[]byte("tick")}, sent)...))
	open()

	log.await(t, "dropped multicast messages")
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.Equal(t, sent, len(got.all())+int(dropped.Load()))
	}, patience, 20*time.Millisecond)
}

func TestAHandlerIsReachedAsSoonAsHandleReturns(t *testing.T) {
	c := newCluster(t)
	client, a, b := c.Service("client"), c.Service("worker", withID("a")), c.Service("worker", withID("b"))
	for i := range 15 {
		contentType := "job" + strconv.Itoa(i)
		handle(t, a, contentType, answer("a"), colony.Broadcast())
		assert.Equal(t, "a", string(call(t, client, message(contentType, "")).Payload))

		got := record(t, b, contentType, colony.Broadcast())
		publish(t, client, message(contentType, "event"))
		assert.ElementsMatch(t, []string{"a", "b"}, payloads(gather(t, client, message(contentType, "b"))))
		assert.ElementsMatch(t, []string{"event", "b"}, payloads(got.await(t, 2)))
	}
}

func TestHandleDoesNotWaitLongForASilentPeer(t *testing.T) {
	c := newCluster(t)
	link := testbed.NewLink(t)
	worker, silent := c.Service("worker"), c.Service("silent", func(c *colony.Config) { c.Dial = link.Dial })
	link.Freeze()

	start := time.Now()
	handle(t, worker, "job", answer("done"))
	assert.Less(t, time.Since(start), 6*time.Second, "a lease lasts 3 s")

	link.Heal()
	assert.Equal(t, "done", string(call(t, silent, message("job", "")).Payload), "it syncs before it calls")
}

func TestAFailedEventIsRedelivered(t *testing.T) {
	c := newCluster(t)
	s, got := c.Service("anteater"), newRecorder()
	handle(t, s, "ants", got.before(func(ctx context.Context, m colony.Message) ([]byte, error) {
		_, hasDeadline := ctx.Deadline()
		assert.False(t, hasDeadline)
		if m.Attempt == 1 {
			return nil, errors.New("not hungry")
		}
		return nil, nil
	}), colony.Retry(3, time.Millisecond))

	publish(t, s, message("ants", "ant"))

	attempts := got.await(t, 2)
	assert.Equal(t, []string{"ant", "ant"}, payloads(attempts))
	assert.Equal(t, attempts[0].MessageID, attempts[1].MessageID)
	assert.Equal(t, 2, attempts[1].Attempt)
}

func TestAnEventArrivesWithAllItsFields(t *testing.T) {
	c := newCluster(t)
	got := record(t, c.Service("anteater"), "ants")
	sender := c.Service("anthill", withID("north"))
	sent := sender.NewMessage("ants", []byte{0, 0xff, '\n'})
	sent.Header = map[string]string{"caste": "worker", "": "", "größe": "3\x00mm"}

	publish(t, sender, sent)

	m := got.await(t, 1)[0]
	assert.Equal(t, []string{"anthill", "north", "ants", "ants"}, []string{m.FromName, m.FromID, m.ContentType, m.Topic})
	assert.Equal(t, sent.Payload, m.Payload)
	assert.Equal(t, sent.Header, m.Header)
	assert.Equal(t, sent.MessageID, m.MessageID)
	assert.Equal(t, sent.ResponseTopic, m.ResponseTopic)
	assert.WithinDuration(t, sent.Time, m.Time, 0)
	assert.Equal(t, 1, m.Attempt)
}

func TestMessageIDsAreUniqueAcrossRestarts(t *testing.T) {
	c := newCluster(t)
	got := record(t, c.Service("anteater"), "ants")
	for range 2 {
		sender := c.Service("anthill", withID("north"))
		publish(t, sender, numbered("ants", 50)...)
		require.NoError(t, sender.Shutdown(t.Context()))
	}

	ids := map[string]bool{}
	for _, m := range got.await(t, 100) {
		ids[m.MessageID] = true
	}
	assert.Len(t, ids, 100)
}

func TestAReceiverOwnsItsPayload(t *testing.T) {
	c := newCluster(t)
	s, got := c.Service("vandal"), newRecorder()
	handle(t, s, "walls", func(_ context.Context, m colony.Message) ([]byte, error) {
		got.add(message("walls", string(m.Payload)))
		clear(m.Payload[:cap(m.Payload)])
		return nil, nil
	}, colony.Concurrency(1))

	publish(t, s, numbered("walls", 50)...)

	assert.ElementsMatch(t, numbers(50), payloads(got.await(t, 50)))
}

func TestNotBeforeDelaysOnlyItsOwnMessage(t *testing.T) {
	c := newCluster(t)
	s := c.Service("alarm")
	got := record(t, s, "rings")
	later := message("rings", "later")
	later.NotBefore = time.Now().Add(time.Second)

	publish(t, s, later, message("rings", "now"))

	rings := got.await(t, 2)
	assert.False(t, time.Now().Before(later.NotBefore))
	assert.Equal(t, []string{"now", "later"}, payloads(rings))
}

func TestPlainNSQMessagesArriveAsThePayload(t *testing.T) {
	c := newCluster(t)
	s := c.Service("reader")
	handled, consumed := record(t, s, "logs"), newRecorder()
	consume(t, s, c.Service("archive"), "logs", consumed.read)

	bodies := []string{`{"Payload":"stays JSON"}`, "\xc0LN\x00", "bare"}
	for i, node := range c.NSQD() {
		testbed.Pub(t, node, "logs", []byte(bodies[i]))
	}
	require.NoError(t, s.PublishBare(t.Context(), "logs", []byte(bodies[2])))

	for _, got := range []*recorder{handled, consumed} {
		assert.ElementsMatch(t, bodies, payloads(got.await(t, 3)))
		for _, m := range got.all() {
			assert.Equal(t, "logs", m.ContentType)
			assert.Empty(t, m.FromName)
			assert.NotEmpty(t, m.MessageID)
		}
	}
}
