package main

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"
	"github.com/synadia-io/orbit.go/jetstreamext"
)

// jetStreamConsume makes a stream in memory, with a replica on each server, and consumes it in the fastest way
// that still acknowledges: in large pulls, and with one acknowledgement for many events. Later connections go to
// the stream's leader.
func jetStreamConsume(t *trial, l *ledger) {
	config := jetstream.StreamConfig{
		Name: subject, Subjects: t.contentTypes(), Storage: jetstream.MemoryStorage, Replicas: t.nodes, AllowBatchPublish: true,
		MaxMsgs: int64(2 * t.ahead), // drops only what has been handled
	}
	js := t.jetStream()
	var stream jetstream.Stream
	t.retry("the stream", func(ctx context.Context) (err error) {
		stream, err = js.CreateStream(ctx, config)
		return err
	})
	t.connectTo(stream.CachedInfo().Cluster)

	c, err := js.CreateConsumer(t.ctx, subject, jetstream.ConsumerConfig{
		Durable: server, AckPolicy: jetstream.AckAllPolicy, MaxAckPending: -1, MemoryStorage: true,
		Replicas: 1, // faster than three, though the loss of its server then loses its position
	})
	t.check(err)
	publishTo := t.NATS
	t.connectTo(c.CachedInfo().Cluster)
	c, err = t.jetStream().Consumer(t.ctx, subject, server)
	t.check(err)
	t.NATS = publishTo

	handled, perAck := 0, min(1000, t.ahead/4)
	consuming, err := c.Consume(func(m jetstream.Msg) {
		l.receive(m.Data())
		if handled++; handled%perAck == 0 {
			t.note(m.Ack())
		}
	}, jetstream.PullMaxMessages(t.ahead))
	t.check(err)
	t.cleanup(consuming.Stop)
}

// connectTo sends later connections to a leader, which spares their messages a hop.
func (t *trial) connectTo(c *jetstream.ClusterInfo) {
	if c != nil && t.natsServers[c.Leader] != (addresses{}) {
		t.NATS = t.natsServers[c.Leader]
	}
}

// retry is for a cluster of NATS servers, which refuses or ignores requests until it has elected a leader.
func (t *trial) retry(what string, f func(context.Context) error) {
	var last error
	err := t.await(what, func() bool {
		ctx, cancel := context.WithTimeout(t.ctx, time.Second)
		defer cancel()
		if last = f(ctx); last != nil {
			time.Sleep(50 * time.Millisecond)
		}
		return last == nil
	})
	t.check(errors.Join(err, last))
}

// A fastIngest publishes in one open batch, which never waits for an acknowledgement while it has fewer events in
// flight than the ledger allows.
type fastIngest struct {
	*ledger
	js    jetstream.JetStream
	batch jetstreamext.FastPublisher
}

func (f *fastIngest) open() {
	flow := min(500, f.t.ahead/4) // the server acknowledges at least every 500 events
	var err error
	f.batch, err = jetstreamext.NewFastPublisher(f.js,
		jetstreamext.FastPublishFlowControl{Flow: uint16(flow), MaxOutstandingAcks: uint16(f.t.ahead/flow + 1), AckTimeout: waitLimit},
		jetstreamext.WithFastPublisherErrorHandler(f.t.note))
	f.t.check(err)
}

// settle commits the batch, so that the server has acknowledged every event that counts.
func (f *fastIngest) settle() {
	if _, err := f.batch.Close(f.t.ctx); !errors.Is(err, jetstreamext.ErrEmptyBatch) {
		f.t.check(err)
	}
	f.ledger.settle()
	f.open()
}

// jetStreamFast is for rows with one publisher.
func jetStreamFast(t *trial) result {
	l, subjects := newLedger(t), t.contentTypes()
	jetStreamConsume(t, l)
	f := &fastIngest{ledger: l, js: t.jetStream()}
	f.open()
	return t.events(f, 1, func(seq int, batch [][]byte) error {
		_, err := f.batch.Add(subjects[seq%len(subjects)], batch[0])
		return err
	})
}

// jetStreamSync is for publishers that must each know that their event is stored, as Emit's callers do.
func jetStreamSync(t *trial) result {
	l := newLedger(t)
	jetStreamConsume(t, l)
	js, ctx := t.jetStream(), t.deadline()
	return t.singly(l, func(p []byte) error {
		_, err := js.Publish(ctx, subject, p)
		return err
	})
}
