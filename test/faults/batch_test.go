package faults

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/standby"
	"github.com/colonymq/colony/internal/testbed"
)

// runBatchWorker finishes its first batch of 100, and hangs in the next two.
func runBatchWorker(args []string) {
	s, err := colony.Open(standby.WithWaits(context.Background(), shortWaits), colony.Config{Name: "app", Lookupd: args})
	must(err)
	first := make(chan struct{}, 1)
	must(s.HandleBatch("job", 100, time.Hour, func(_ context.Context, ms []colony.Message) error {
		select {
		case first <- struct{}{}:
		default:
			fmt.Println("hanging")
			select {}
		}
		for _, m := range ms {
			fmt.Printf("done %s\n", m.Payload)
		}
		return nil
	}, colony.Concurrency(2)))
	fmt.Println("live")
	time.Sleep(time.Hour) // until the test kills it
}

func TestAKillLosesNoEventOfARunningOrGatheredBatch(t *testing.T) {
	t.Parallel()
	const total = 350
	w := steadyWorld(t)
	victim := testbed.Spawn(t, "batch-worker", w.lookupd)
	victim.WaitLine("live")
	sender, jobs := w.open("sender"), numbered("job", total)
	sender.publish(jobs[:total/2]...)
	sender.publishSingly(jobs[total/2:]...)
	eventually(t, func(t *assert.CollectT) { assert.Len(t, victim.Lines(), 1+100+2) })
	victim.Kill()

	ran := newTally(t)
	for _, payload := range finishedBy(victim) {
		ran.add(event("job", payload))
	}
	require.NoError(t, w.open("app").HandleBatch("job", 100, 10*time.Millisecond, func(_ context.Context, ms []colony.Message) error {
		for _, m := range ms {
			ran.add(m)
		}
		return nil
	}))
	ran.await(total)
	w.awaitDrained("app")
	_, repeated := ran.below(total)
	assert.LessOrEqual(t, repeated, 100)
}
