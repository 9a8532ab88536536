package main

import (
	"context"
	"errors"
	"time"

	"github.com/colonymq/colony"
	"github.com/nats-io/nats.go"
)

// A publisher sends events number seq and up. It may not keep the payloads.
type publisher func(seq int, batch [][]byte) error

// A tracker numbers events and waits for their arrival.
type tracker interface {
	issue(p []byte, caller, seq int) error
	settle()
}

// events measures from publishing to handling, batchSize events at a time.
func (t *trial) events(l tracker, batchSize int, publish publisher) result {
	return t.load(func(caller int) step {
		batch := buffers(batchSize, t.size)
		return func(seq int) (int, error) {
			for i, p := range batch {
				if err := l.issue(p, caller, seq+i); err != nil {
					return 0, err
				}
			}
			return len(batch), publish(seq, batch)
		}
	}, l.settle)
}

// batchSize is for the sides that have a way to publish many events at once.
func (t *trial) batchSize() int { return min(1000, MiB/t.size) }

// singly measures a side that publishes one event at a time.
func (t *trial) singly(l tracker, publish func(p []byte) error) result {
	return t.events(l, 1, func(_ int, batch [][]byte) error { return publish(batch[0]) })
}

var errOnce = errors.New("fails once, on purpose")

func consumer(t *trial, receive func(p []byte)) colony.Func {
	return func(_ context.Context, m colony.Message) ([]byte, error) {
		if t.retries && m.Attempt == 1 {
			if _, seq, _ := verify(m.Payload, t.size); seq%100 == 0 {
				return nil, errOnce
			}
		}
		t.note(t.checkHeader(func(key string) string { return m.Header[key] }))
		receive(m.Payload)
		return nil, nil
	}
}

func colonyPublish(t *trial) result {
	var opts []colony.Option
	if t.retries {
		opts = append(opts, colony.Retry(3, time.Millisecond)) // the default would measure a second's wait
	}
	l := newLedger(t)
	return t.publishTo(t.serve(consumer(t, l.receive), opts...), l)
}

// publishTo measures Publish for a service that reports its events to l.
func (t *trial) publishTo(to *colony.Service, l *ledger) result {
	from := t.open(client)
	compose := t.composer(from, to)
	ms := make([]colony.Message, t.batchSize()) // these rows have one publisher
	return t.events(l, len(ms), func(seq int, batch [][]byte) error {
		for i, p := range batch {
			compose(&ms[i], seq+i, p)
		}
		return from.Publish(context.Background(), ms...)
	})
}

func colonyEmit(t *trial) result {
	l := newLedger(t)
	to, from := t.open(server), t.open(client)
	go func() { // ends at Shutdown
		t.note(to.Consume(subject, func(ms <-chan colony.Message) error {
			for m := range ms {
				l.receive(m.Payload)
			}
			return nil
		}))
	}()
	return t.singly(l, func(p []byte) error { return from.Emit(from.NewMessage(subject, p)) })
}

func colonyPlainInput(t *trial) result {
	l := newLedger(t)
	t.serve(consumer(t, l.receive))
	return multiPublish(t, l)
}

func goNSQMultiPublish(t *trial) result {
	l := newLedger(t)
	t.nsqConsume(subject, 64*KiB, l.receive)
	return multiPublish(t, l)
}

func multiPublish(t *trial, l *ledger) result {
	producer := t.nsqProducer()
	return t.events(l, t.batchSize(), func(_ int, batch [][]byte) error { return producer.MultiPublish(subject, batch) })
}

func goNSQPublish(t *trial) result {
	l, producer := newLedger(t), t.nsqProducer()
	t.nsqConsume(subject, 64*KiB, l.receive)
	return t.singly(l, func(p []byte) error { return producer.Publish(subject, p) })
}

func natsPublish(t *trial) result {
	l, nc := newLedger(t), t.nats()
	t.natsSubscribe(func(m *nats.Msg) { l.receive(m.Data) })
	return t.singly(l, func(p []byte) error { return nc.Publish(subject, p) })
}
