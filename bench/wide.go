package main

import (
	"fmt"
	"math"
	"runtime/metrics"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony"
)

// The wide rows have no targets. They exist to show a path that falls off a cliff.
var wide = []row{
	variedCall("wide/direct-call", "to one instance", variation{direct: true}),
	variedEvents("wide/direct-events", "to one instance", variation{direct: true}),
	versusMicro("wide/json", "CallJSON, 256 callers", work{callers: 256, variation: variation{json: true}}),
	versusMicro("wide/headers-call", "Call, 4 headers, 256 callers", work{callers: 256, variation: variation{headers: true}}),
	variedEvents("wide/headers-events", "4 headers", variation{headers: true}),
	// nsqd looks at deferred messages every 100 ms, so a short lead would measure that timer alone.
	{name: "wide/retries", title: "Events, 1 in 100 retried", work: work{ahead: 1 << 20, variation: variation{retries: true}},
		colony: colonyPublish, peer: plain(colonyPublish), against: plainName, slow: true},
	// A longer lead would overflow nsqd's memory queue and measure the disk.
	{name: "wide/plain-nsq", title: "Plain NSQ messages to Handle", work: work{ahead: 1 << 13},
		colony: colonyPlainInput, peer: goNSQMultiPublish, against: "go-nsq Consumer"},
	variedCall("wide/tls-call", "TLS", variation{tls: true}),
	variedEvents("wide/tls-events", "TLS", variation{tls: true}),
	variedCall("wide/3-nsqd-call", "three nsqd", variation{nodes: 3}),
	variedEvents("wide/3-nsqd-events", "three nsqd", variation{nodes: 3}),
	variedCall("wide/100-types-call", "100 content types", variation{types: 100}),
	variedEvents("wide/100-types-events", "100 content types", variation{types: 100}),
	versusMicro("wide/1KiB-call", "Call, 1 KiB, 256 callers", work{callers: 256, size: KiB}),
	versusJetStream("wide/1KiB-events", "Events, 1 KiB", work{size: KiB}),
	versusMicro("wide/512KiB-call", "Call, 512 KiB, 16 callers", work{callers: 16, size: 512 * KiB}),
	versusJetStream("wide/512KiB-events", "Events, 512 KiB", work{size: 512 * KiB}),
	{name: "wide/16KiB-multicast", title: "Multicast events, 3 replicas, 16 KiB", work: work{size: 16 * KiB},
		colony: colonyMulticast, peer: natsMulticast, against: coreName},
	// Two sizes show whether memory grows with the backlog.
	{name: "wide/backlog-1M", title: "Drain one million events",
		colony: drain(1e6), peer: colonyPublish, against: plainName, slow: true},
	{name: "wide/backlog-10M", title: "Drain ten million events",
		colony: drain(1e7), peer: colonyPublish, against: plainName, slow: true},
	versusMicro("wide/processes", "Call, two processes, 256 callers", work{callers: 256, variation: variation{apart: true}}),
	{name: "wide/cache-get-256", title: "Cache Get, 256 callers", work: work{callers: 256},
		colony: reads(colonyCache), peer: reads(natsKV), against: kvGetName},
}

const plainName = "colony, plain"

func variedCall(name, how string, v variation) row {
	return row{name: name, title: "Call, " + how + ", 256 callers", work: work{callers: 256, variation: v},
		colony: colonyCall, peer: plain(colonyCall), against: plainName}
}

func variedEvents(name, how string, v variation) row {
	return row{name: name, title: "Events, " + how, work: work{variation: v},
		colony: colonyPublish, peer: plain(colonyPublish), against: plainName}
}

func versusMicro(name, title string, w work) row {
	return row{name: name, title: title, work: w, colony: colonyCall, peer: microCall, against: microName}
}

func versusJetStream(name, title string, w work) row {
	return row{name: name, title: title, work: w, colony: colonyPublish, peer: jetStreamAsync, against: jetStreamName}
}

// plain is s without the row's variation.
func plain(s side) side {
	return func(t *trial) result {
		t.variation = variation{}
		t.work = t.withDefaults()
		return s(t)
	}
}

// drain publishes n events while their consumer is down, and times it from its return to the last of them.
func drain(n int) side {
	return func(t *trial) result {
		// A bit for each event, because a ledger this long would dwarf the heap that is being measured.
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

		after := t.open(server)
		heap := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
		var peak uint64
		res := t.measure(func() int {
			t.check(after.Handle(subject, handle))
			for word := range seen {
				t.check(t.await("the backlog", func() bool {
					if seen[word].Load() == math.MaxUint64 {
						return true
					}
					metrics.Read(heap)
					peak = max(peak, heap[0].Value.Uint64())
					time.Sleep(time.Millisecond) // looking more often would take time from the consumer
					return false
				}))
			}
			return n
		})
		res.peakHeap = float64(peak)
		return res
	}
}
