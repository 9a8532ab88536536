package interop

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/nsqio/go-nsq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonytest"
	"github.com/colonymq/colony/internal/testbed"
)

const topic = "clicks"

// bodies are distinct, and include some that are not text.
func bodies() [][]byte {
	all := [][]byte{{0}, {0xff, '\n', 0xfe}, []byte(`{"page": "/é"}`), make([]byte, 1<<20)}
	for i := range 100 {
		all = append(all, fmt.Appendf(nil, "click %d", i))
	}
	return all
}

func TestPublishBareReachesAConsumerAndAService(t *testing.T) {
	t.Parallel()
	cluster := colonytest.NewCluster(t)
	for _, nsqd := range cluster.NSQD() {
		testbed.CreateChannel(t, nsqd, topic, "legacy") // a Consumer does not say when it has subscribed
	}
	config := nsq.NewConfig()
	config.MaxInFlight = 200
	consumer, err := nsq.NewConsumer(topic, "legacy", config)
	require.NoError(t, err)
	consumer.SetLogger(nil, nsq.LogLevelError)
	legacy := make(chan colony.Message, 1000)
	consumer.AddHandler(nsq.HandlerFunc(func(m *nsq.Message) error {
		legacy <- colony.Message{Payload: m.Body}
		return nil
	}))
	require.NoError(t, consumer.ConnectToNSQDs(tcpAddrs(t, cluster)))
	t.Cleanup(func() {
		consumer.Stop()
		<-consumer.StopChan
	})
	modern := handle(t, cluster.Service("modern"), topic)

	require.NoError(t, cluster.Service("web").PublishBare(t.Context(), topic, bodies()...))

	requireBodies(t, legacy)
	requireBodies(t, modern)
}

func TestAProducerReachesHandle(t *testing.T) {
	t.Parallel()
	cluster := colonytest.NewCluster(t)
	unicast := handle(t, cluster.Service("counter"), topic)
	multicast := handle(t, cluster.Service("dashboard"), topic, colony.Broadcast())

	produce(t, cluster, bodies()...)

	requireBodies(t, multicast)
	ids := map[string]bool{}
	for _, m := range requireBodies(t, unicast) {
		assert.Equal(t, topic, m.ContentType)
		assert.Equal(t, 1, m.Attempt)
		assert.Empty(t, m.FromName)
		assert.WithinDuration(t, time.Now(), m.Time, time.Minute)
		ids[m.MessageID] = true
	}
	assert.Len(t, ids, len(bodies()), "each has an ID of its own")
}

func TestAProducersBacklogReachesConsume(t *testing.T) {
	t.Parallel()
	cluster := colonytest.NewCluster(t)
	produce(t, cluster, bodies()...)

	require.NoError(t, cluster.Service("counter").Consume(topic, func(clicks <-chan colony.Message) error {
		requireBodies(t, clicks)
		return nil
	}))
}

func TestAProducersMessageIsRetriedAndDeadLettered(t *testing.T) {
	t.Parallel()
	cluster := colonytest.NewCluster(t)
	s := cluster.Service("counter")
	attempts := make(chan colony.Message, 10)
	require.NoError(t, s.Handle(topic, func(_ context.Context, m colony.Message) ([]byte, error) {
		attempts <- m
		return nil, errors.New("no such page")
	}, colony.Retry(2, time.Millisecond)))
	dead := handle(t, s, colony.DeadLetters("counter", topic))

	produce(t, cluster, []byte("click"))

	first, second, letter := receive(t, attempts), receive(t, attempts), receive(t, dead)
	assert.Equal(t, 2, second.Attempt)
	assert.Equal(t, "no such page", letter.Header[colony.HeaderReason])
	for _, m := range []colony.Message{second, letter} {
		assert.Equal(t, first.MessageID, m.MessageID)
		assert.Equal(t, "click", string(m.Payload))
	}
}

// produce spreads bodies over the nodes, with one Producer for each.
func produce(t *testing.T, cluster *colonytest.Cluster, bodies ...[]byte) {
	var producers []*nsq.Producer
	for _, addr := range tcpAddrs(t, cluster) {
		producer, err := nsq.NewProducer(addr, nsq.NewConfig())
		require.NoError(t, err)
		producer.SetLogger(nil, nsq.LogLevelError)
		t.Cleanup(producer.Stop)
		producers = append(producers, producer)
	}
	for i, body := range bodies {
		require.NoError(t, producers[i%len(producers)].Publish(topic, body))
	}
}

func tcpAddrs(t *testing.T, cluster *colonytest.Cluster) (addrs []string) {
	for _, nsqd := range cluster.NSQD() {
		response, err := http.Get("http://" + nsqd + "/info")
		require.NoError(t, err)
		var info struct {
			Port int `json:"tcp_port"`
		}
		require.NoError(t, errors.Join(json.NewDecoder(response.Body).Decode(&info), response.Body.Close()))
		addrs = append(addrs, fmt.Sprintf("127.0.0.1:%d", info.Port))
	}
	return addrs
}

func handle(t *testing.T, s *colony.Service, contentType string, opts ...colony.Option) <-chan colony.Message {
	messages := make(chan colony.Message, 1000)
	require.NoError(t, s.Handle(contentType, func(_ context.Context, m colony.Message) ([]byte, error) {
		messages <- m
		return nil, nil
	}, opts...))
	return messages
}

// requireBodies checks that each of bodies arrives next, untouched, in any order.
func requireBodies(t *testing.T, messages <-chan colony.Message) (got []colony.Message) {
	t.Helper()
	missing := map[string]bool{}
	for _, body := range bodies() {
		missing[string(body)] = true
	}
	for len(missing) > 0 {
		m := receive(t, messages)
		require.True(t, missing[string(m.Payload)], "changed or repeated: %.40q", m.Payload)
		delete(missing, string(m.Payload))
		got = append(got, m)
	}
	return got
}

func receive(t *testing.T, messages <-chan colony.Message) (m colony.Message) {
	t.Helper()
	select {
	case m = <-messages:
	case <-time.After(30 * time.Second):
		t.Fatal("no message arrived")
	}
	return m
}
