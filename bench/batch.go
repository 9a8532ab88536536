package main

import (
	"context"
	"time"

	"github.com/colonymq/colony"
)

// colonyBatch is colonyPublish with a batch handler, which takes the given time and checks each event.
func colonyBatch(size int, takes time.Duration) side {
	return func(t *trial) result {
		l, to := newLedger(t), t.open(server)
		t.check(to.HandleBatch(subject, size, max(5*time.Millisecond, time.Duration(size)*time.Microsecond),
			func(_ context.Context, ms []colony.Message) error {
				time.Sleep(takes)
				for i := range ms {
					l.receive(ms[i].Payload)
				}
				return nil
			}))
		return t.publishTo(to, l)
	}
}

// versusHandle is a row for a batch handler. Its publisher may be far enough ahead to fill several batches.
func versusHandle(name, title string, size int, takes time.Duration) row {
	return row{name: name, title: title, work: work{ahead: 1 << 19}, colony: colonyBatch(size, takes), peer: colonyPublish, against: "Handle"}
}

// inBatches has a batch handler give each event to f.
func inBatches(s *colony.Service, f colony.Func) error {
	return s.HandleBatch(subject, 500, 5*time.Millisecond, func(ctx context.Context, ms []colony.Message) error {
		for i := range ms {
			if _, err := f(ctx, ms[i]); err != nil {
				return err
			}
		}
		return nil
	})
}

// slowHandle is colonyPublish with a handler that takes the given time.
func slowHandle(takes time.Duration) side {
	return func(t *trial) result {
		l := newLedger(t)
		return t.publishTo(t.serve(consumer(t, func(p []byte) {
			time.Sleep(takes)
			l.receive(p)
		})), l)
	}
}
