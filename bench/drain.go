package main

import (
	"errors"
	"fmt"
	"math"
	"runtime/debug"
	"runtime/metrics"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/names"
)

// drain publishes n events while their consumer is down, and times it from its return to the last of them.
// It then waits until any standby copies are gone, and watches the memory throughout.
func drain(n int) side {
	return drainBy(n, func(s *colony.Service, f colony.Func) error { return s.Handle(subject, f) })
}

func drainBy(n int, subscribe func(*colony.Service, colony.Func) error) side {
	return func(t *trial) result {
		// A bit for each event, because a ledger this long would dwarf the memory that is being measured.
		seen := make([]atomic.Uint64, n/64)
		handle := consumer(t, func(p []byte) {
			_, seq, err := verify(p, t.size)
			if bit := uint64(1) << (seq % 64); err != nil {
				t.fail(err)
			} else if seen[seq/64].Or(bit)&bit != 0 {
				t.fail(fmt.Errorf("event %d arrived twice", seq))
			}
		})
		before := t.open(server)
		t.check(before.Handle(subject, handle))
		t.check(before.Shutdown(t.ctx))

		producer := t.open(client)
		batch, ms := buffers(64, t.size), make([]colony.Message, 64)
		for word := range seen {
			for i, p := range batch {
				ms[i] = producer.NewMessage(subject, fill(p, 0, word*64+i))
			}
			t.check(producer.Publish(t.ctx, ms...))
		}
		t.check(producer.Shutdown(t.ctx))
		copied := t.nodes > 1 && t.copies != 1
		if copied && t.standbyCopies() == 0 {
			t.check(errors.New("the backlog has no standby copies"))
		}

		memory, after := newGauge(), t.open(server)
		res := t.measure(func() int {
			t.check(subscribe(after, handle))
			for word := range seen {
				t.check(t.await("the backlog", func() bool {
					if seen[word].Load() == math.MaxUint64 {
						return true
					}
					memory.read()
					time.Sleep(time.Millisecond) // looking more often would take time from the consumer
					return false
				}))
			}
			return n
		})
		if copied {
			res.copiesFor = float64(t.awaitNoCopies(memory))
		}
		res.peakMemory = float64(memory.peak)
		return res
	}
}

// A gauge keeps the peak of the memory that the Go runtime has taken from the system and not given back.
type gauge struct {
	samples []metrics.Sample
	peak    uint64
}

func newGauge() *gauge {
	debug.FreeOSMemory() // the publisher's and earlier trials' memory is not the replica's
	return &gauge{samples: []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}}
}

func (g *gauge) read() {
	metrics.Read(g.samples)
	g.peak = max(g.peak, g.samples[0].Value.Uint64()-g.samples[1].Value.Uint64())
}

// awaitNoCopies returns how long it took for the last standby copy to go.
func (t *trial) awaitNoCopies(memory *gauge) time.Duration {
	const limit = time.Minute
	start := time.Now()
	for left := t.standbyCopies(); left > 0; left = t.standbyCopies() {
		if time.Since(start) > limit {
			t.check(fmt.Errorf("%d standby copies are left %v after the last event", left, limit))
		}
		memory.read()
		time.Sleep(50 * time.Millisecond)
	}
	return time.Since(start)
}

// standbyCopies counts the NSQ messages in the twins of all nsqd.
func (t *trial) standbyCopies() (n int) {
	for _, node := range t.nsqds {
		var stats struct {
			Topics []struct {
				Name     string `json:"topic_name"`
				Depth    int
				Channels []struct {
					Depth    int
					InFlight int `json:"in_flight_count"`
					Deferred int `json:"deferred_count"`
				}
			}
		}
		t.getJSON(node.HTTP, "/stats?format=json&include_mem=false&include_clients=false", &stats)
		for _, topic := range stats.Topics {
			if names.MayBeTwin(topic.Name) {
				n += topic.Depth
				for _, c := range topic.Channels {
					n += c.Depth + c.InFlight + c.Deferred
				}
			}
		}
	}
	return n
}
