package main

import (
	"runtime/debug"
	"sync"
	"syscall"
	"time"
)

// Costs have no peer, and less is better.
var costs = []row{
	{name: "cost/open", title: "Open plus Handle on a running cluster", colony: openTime, unit: " ms", target: 50},
	{name: "cost/idle", title: "CPU of an idle service", colony: idleCPU, unit: "% of a core", target: 0.5, slow: true},
	{name: "cost/join-10k", title: "Open to first cache hit, 10,000 keys", colony: joinTime(10_000), unit: " ms", slow: true},
	{name: "cost/join-100k", title: "Open to first cache hit, 100,000 keys", colony: joinTime(100_000), unit: " ms", slow: true},
}

func millisecondsSince(start time.Time) result {
	return result{value: time.Since(start).Seconds() * 1000}
}

// openTime joins a colony that has members already, because Handle must wait for them.
func openTime(t *trial) result {
	t.open(client)
	t.serve(echo)
	start := time.Now()
	t.serve(echo)
	return millisecondsSince(start)
}

func idleCPU(t *trial) result {
	const period = 3 * time.Second // a whole lease, so that every renewal is counted
	cpu := func() time.Duration {
		var u syscall.Rusage
		t.check(syscall.Getrusage(syscall.RUSAGE_SELF, &u))
		return time.Duration(u.Utime.Nano() + u.Stime.Nano())
	}
	t.serve(echo)
	debug.FreeOSMemory() // or the runtime would return earlier trials' memory in the measured time
	before := cpu()
	time.Sleep(period)
	return result{value: 100 * (cpu() - before).Seconds() / period.Seconds()}
}

func joinTime(keys int) side {
	return func(t *trial) result {
		const writers = 256
		s := colonyCache(t)
		var wg sync.WaitGroup
		for w := range writers {
			wg.Go(func() {
				value := make([]byte, t.size)
				for k := w; k < keys && t.ctx.Err() == nil; k += writers {
					t.note(s.set(key(k), fill(value, k, 0)))
				}
			})
		}
		wg.Wait()

		start := time.Now()
		joiner := t.open(server).Cache()
		want := make([]byte, t.size)
		holds := func(k int) bool {
			v, ok, err := joiner.Get(t.ctx, key(k))
			t.check(err)
			return ok && same(v, fill(want, k, 0)) == nil
		}
		t.check(t.await("the joiner's first hit", func() bool { return holds(keys - 1) }))
		res := millisecondsSince(start)

		for k := range keys { // an early hit must not hide an unfinished copy
			if !holds(k) {
				t.check(errMiss)
			}
		}
		return res
	}
}
