package main

import (
	"context"
	"os"
	"time"

	"github.com/colonymq/colony"
)

// A runCost returns what a handler does once in each run, however many events that has.
type runCost func(*trial) func()

func sleeping(d time.Duration) runCost {
	return func(*trial) func() { return func() { time.Sleep(d) } }
}

// oneWrite is about the least that a handler with any effect outside its process can do.
func oneWrite(t *trial) func() {
	null, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	t.check(err)
	t.cleanup(func() { t.note(null.Close()) })
	return func() {
		_, err := null.WriteString("\n")
		t.note(err)
	}
}

// colonyBatch is colonyPublish with a batch handler, which checks each event.
func colonyBatch(size int, cost runCost) side {
	return func(t *trial) result {
		l, pay, to := newLedger(t), cost(t), t.open(server)
		t.check(to.HandleBatch(subject, size, max(5*time.Millisecond, time.Duration(size)*time.Microsecond),
			func(_ context.Context, ms []colony.Message) error {
				pay()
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
	return row{name: name, title: title, work: work{ahead: 1 << 19}, colony: colonyBatch(size, sleeping(takes)), peer: colonyPublish, against: "Handle"}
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

// costlyHandle is colonyPublish with a handler whose runs have a cost.
func costlyHandle(cost runCost) side {
	return func(t *trial) result {
		l, pay := newLedger(t), cost(t)
		return t.publishTo(t.serve(consumer(t, func(p []byte) {
			pay()
			l.receive(p)
		})), l)
	}
}
