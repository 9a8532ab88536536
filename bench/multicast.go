package main

import (
	"context"

	"github.com/colonymq/colony"
	"github.com/nats-io/nats.go"
)

// In these rows an operation is one event, handled by every replica. Latency is that of each delivery.

// A fanOut has a ledger for each replica, so that one replica's repeat cannot hide another's loss. Publishers
// run ahead of the slowest replica by no more than they do of a single consumer.
type fanOut [replicas]*ledger

// newFanOut calls subscribe for each replica, with the function that takes its events.
func newFanOut(t *trial, subscribe func(receive func(p []byte))) *fanOut {
	var f fanOut
	for i := range f {
		f[i] = newLedger(t)
		subscribe(f[i].receive)
	}
	return &f
}

func (f *fanOut) issue(p []byte, caller, seq int) error {
	fill(p, caller, seq)
	for _, l := range f {
		if err := l.expect(caller, seq); err != nil {
			return err
		}
	}
	return nil
}

func (f *fanOut) settle() {
	for _, l := range f {
		l.settle()
	}
}

func colonyReplicas(t *trial) *fanOut {
	return newFanOut(t, func(receive func(p []byte)) { t.serve(consumer(t, receive), colony.Broadcast()) })
}

func colonyMulticast(t *trial) result {
	f, from := colonyReplicas(t), t.open(client)
	ms := make([]colony.Message, t.batchSize()) // these rows have one publisher
	return t.events(f, len(ms), func(_ int, batch [][]byte) error {
		for i, p := range batch {
			ms[i] = from.NewMessage(subject, p)
		}
		return from.Publish(context.Background(), ms...)
	})
}

func colonyMulticastEmit(t *trial) result {
	f, from := colonyReplicas(t), t.open(client)
	return t.singly(f, func(p []byte) error { return from.Emit(from.NewMessage(subject, p)) })
}

// natsMulticast gives each subscriber a connection of its own. Publishers share one and never flush it, so the
// client batches their writes. The ledgers keep subscribers within the limits at which NATS drops messages.
func natsMulticast(t *trial) result {
	f := newFanOut(t, func(receive func(p []byte)) { t.natsSubscribe(func(m *nats.Msg) { receive(m.Data) }) })
	nc := t.nats()
	return t.singly(f, func(p []byte) error { return nc.Publish(subject, p) })
}
