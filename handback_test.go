package colony_test

import (
	"context"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

// A slowConn writes at about 100 MB/s, so that an outbox can fill up.
type slowConn struct{ net.Conn }

func (c slowConn) Write(p []byte) (int, error) {
	time.Sleep(time.Duration(10 * len(p)))
	return c.Conn.Write(p)
}

func withSlowWrites(c *colony.Config) {
	c.Dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		return slowConn{conn}, err
	}
}

func TestALargeDirectBacklogWaitsForTheNextConsume(t *testing.T) {
	c := newCluster(t)
	worker, boss := c.Service("worker", withSlowWrites), c.Service("boss")
	gate, open := newGate(t)
	first := consume(t, boss, worker, "job", func(<-chan colony.Message) error {
		<-gate
		return nil
	})
	jobs := make([]colony.Message, 700)
	for i := range jobs {
		jobs[i] = to("worker", worker.ID, colony.Message{ContentType: "job", Payload: make([]byte, 10_000)})
	}
	publish(t, boss, jobs...)
	settle(t, c)
	open()
	require.NoError(t, receive(t, first))

	var handled atomic.Int64
	consume(t, boss, worker, "job", func(ms <-chan colony.Message) error {
		for range ms {
			handled.Add(1)
		}
		return nil
	})
	eventually(t, func() bool { return handled.Load() == int64(len(jobs)) }, "every job is handled")
}

func TestGatherNamesAReplicaWhoseShutdownCutItsHandlerOff(t *testing.T) {
	c := newCluster(t)
	quick, stuck, boss := c.Service("worker"), c.Service("worker"), c.Service("boss")
	handle(t, quick, "status", answer("fine"), colony.Broadcast())
	handle(t, stuck, "status", func(ctx context.Context, _ colony.Message) ([]byte, error) {
		background(func() error { return stuck.Shutdown(within(t, 100*time.Millisecond)) })
		<-ctx.Done()
		return nil, ctx.Err()
	}, colony.Broadcast())

	outcomes := map[string]error{}
	for response, err := range boss.Gather(within(t, patience), message("status", "")) {
		outcomes[response.FromID] = err
	}
	require.Len(t, outcomes, 2)
	assert.NoError(t, outcomes[quick.ID])
	assert.ErrorIs(t, outcomes[stuck.ID], colony.ErrResponderLost)
}

func TestARequestThatExpiresOnOfferNeverReachesConsume(t *testing.T) {
	c := newCluster(t)
	worker, boss := c.Service("worker"), c.Service("boss")
	gate, open := newGate(t)
	taken := make(chan string, 2)
	consume(t, boss, worker, "job", func(ms <-chan colony.Message) error {
		<-gate
		for m := range ms {
			taken <- string(m.Payload)
		}
		return nil
	})
	_, err := boss.Call(within(t, 200*time.Millisecond), message("job", "expired"))
	require.ErrorIs(t, err, context.DeadlineExceeded)
	settle(t, c)

	open()
	publish(t, boss, message("job", "fresh"))
	assert.Equal(t, "fresh", receive(t, taken))
}

func TestBusyReplicasUseNoAttemptsOfAPlainMessageAtTheSizeLimit(t *testing.T) {
	c := newCluster(t)
	boss := c.Service("boss")
	gate, open := newGate(t)
	attempts := make(chan int, 1)
	for range 2 {
		consume(t, boss, c.Service("worker"), "job", func(ms <-chan colony.Message) error {
			<-gate
			for m := range ms {
				attempts <- m.Attempt
			}
			return nil
		})
	}
	require.NoError(t, boss.PublishBare(t.Context(), "job", make([]byte, 1<<20-100)))
	time.AfterFunc(time.Second, open) // long enough for several hand-backs
	assert.Equal(t, 1, receive(t, attempts))
}

func TestQueriesThatWaitForOneAnswerStayInNSQ(t *testing.T) {
	if testing.Short() {
		t.Skip("it sends 50 MiB")
	}
	c := newCluster(t)
	worker, boss := c.Service("worker"), c.Service("boss")
	gate, open := newGate(t)
	handle(t, worker, "price", after(gate, answer("7")))

	const queries = 200 // of 256 KiB, and so one to an NSQ message
	query := colony.Message{ContentType: "price", Payload: make([]byte, 256<<10), CacheKey: "k", CacheTTL: time.Minute}
	var callers sync.WaitGroup
	for range queries {
		callers.Go(func() {
			response, err := boss.Call(within(t, 2*patience), query)
			assert.NoError(t, err)
			assert.Equal(t, "7", string(response.Payload))
		})
	}
	load := func() (waiting, inFlight int) {
		for _, node := range c.NSQD() {
			for _, topic := range testbed.Stats(t, node) {
				if strings.HasPrefix(topic.Name, "price") && !strings.Contains(topic.Name, ".standby") {
					waiting, inFlight = waiting+topic.Channels[0].Depth, inFlight+topic.Channels[0].InFlight
				}
			}
		}
		return waiting, inFlight
	}
	eventually(t, func() bool { waiting, _ := load(); return waiting > queries/8 }, "some queries wait in NSQ")
	// The worker wants 8 MiB. Its RDY count may have doubled twice before it has them.
	assert.Never(t, func() bool { _, inFlight := load(); return inFlight > queries*3/4 }, time.Second, 50*time.Millisecond)
	open()
	callers.Wait()
}

func TestShutdownReportsAHandlerThatItCancelled(t *testing.T) {
	c := newCluster(t)
	worker := c.Service("worker")
	started := make(chan struct{}, 1)
	handle(t, worker, "job", func(ctx context.Context, _ colony.Message) ([]byte, error) {
		started <- struct{}{}
		<-ctx.Done()
		return nil, nil
	})
	publish(t, worker, message("job", ""))
	receive(t, started)
	assert.ErrorIs(t, worker.Shutdown(within(t, 0)), context.DeadlineExceeded)
}
