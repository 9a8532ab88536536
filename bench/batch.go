package main

import (
	"context"
	"time"

	"github.com/colonymq/colony"
)

// colonyBatch is colonyPublish with a batch handler. Like that one's, it does nothing but check each event.
func colonyBatch(t *trial) result {
	l := newLedger(t)
	to, from := t.open(server), t.open(client)
	t.check(to.HandleBatch(subject, 500, 5*time.Millisecond, func(_ context.Context, ms []colony.Message) error {
		for i := range ms {
			l.receive(ms[i].Payload)
		}
		return nil
	}))
	compose := t.composer(from, to)
	ms := make([]colony.Message, t.batchSize())
	return t.events(l, len(ms), func(seq int, batch [][]byte) error {
		for i, p := range batch {
			compose(&ms[i], seq+i, p)
		}
		return from.Publish(context.Background(), ms...)
	})
}
