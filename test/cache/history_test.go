package cache

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

var seed = flag.Uint64("seed", 1, "of the random history")

// A seat is the place of one replica, whoever holds it at the time.
type seat struct {
	link    *testbed.Link
	service atomic.Pointer[colony.Service]
}

func TestRandomHistoryHasNoStaleRead(t *testing.T) {
	w := newWorld(t)
	t.Logf("-seed=%d", *seed)
	seats := make([]seat, 3)
	for i := range seats {
		seats[i].link = testbed.NewLink(t)
		seats[i].service.Store(w.replica(via(seats[i].link)))
	}

	h := &history{start: time.Now()}
	ctx, cancel := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer cancel()
	// Writers wait out each fault, so every replica also has a client that only reads.
	for i := range 3 * len(seats) {
		act := h.write
		if i < len(seats) {
			act = h.read
		}
		random := rand.New(rand.NewPCG(*seed, uint64(i)+1))
		clients.Go(func() {
			for ctx.Err() == nil {
				act(ctx, seats[i%len(seats)].service.Load().Cache(), random)
				time.Sleep(time.Duration(random.IntN(8)) * time.Millisecond)
			}
		})
	}
	w.disturb(seats, rand.New(rand.NewPCG(*seed, 0)))
	time.Sleep(time.Second) // the history is to cover the recovery from the last fault
	cancel()
	clients.Wait()
	var replicas []*colony.Service
	for i := range seats {
		replicas = append(replicas, seats[i].service.Load())
	}
	writesWork(t, replicas) // only now, since the clients delete the empty prefix

	t.Logf("%d writes returned nil; %d of %d reads were hits", h.writes.Load(), h.hits.Load(), h.reads.Load())
	assert.Empty(t, staleKeys(h.operations), "keys with a stale read")
	assert.Greater(t, h.writes.Load(), int64(100))
	assert.Greater(t, h.hits.Load(), max(1000, h.reads.Load()/4))
}

// disturb causes each kind of fault, in a random order and at random replicas.
func (w world) disturb(seats []seat, random *rand.Rand) {
	first, second := w.byAddress()
	// A long fault outlasts the lease, so that writes complete without the replica.
	const brief, long = 300 * time.Millisecond, lease + 300*time.Millisecond
	replace := func(s, _ *seat) {
		leaver := s.service.Load()
		var leaving sync.WaitGroup
		defer leaving.Wait()
		leaving.Go(func() { stop(w.t, leaver) })
		s.service.Store(w.replica(via(s.link)))
	}
	faults := []func(s, other *seat){
		replace, replace, replace,
		func(s, _ *seat) { s.link.Cut(); time.Sleep(brief) },
		func(s, _ *seat) { s.link.Cut(); time.Sleep(long) },
		func(s, _ *seat) { s.link.Freeze(); time.Sleep(brief) },
		func(s, _ *seat) { s.link.Freeze(); time.Sleep(long) },
		func(s, _ *seat) { s.link.Cut(first.Addrs()...); time.Sleep(brief) },
		func(s, other *seat) { s.link.Freeze(first.Addrs()...); replace(other, nil) },
		func(s, other *seat) {
			s.link.Freeze(first.Addrs()...)
			other.link.Cut(second.Addrs()...)
			time.Sleep(long)
		},
	}
	for _, i := range random.Perm(len(faults)) {
		time.Sleep(brief + time.Duration(random.Int64N(int64(brief))))
		order := random.Perm(len(seats))
		faults[i](&seats[order[0]], &seats[order[1]])
		for i := range seats {
			seats[i].link.Heal()
		}
	}
}

// A history records what clients did and saw.
type history struct {
	start                    time.Time
	ids, writes, reads, hits atomic.Int64

	mu         sync.Mutex
	operations []operation
}

// randomKey returns three binary digits, so that keys share prefixes of each length.
func randomKey(random *rand.Rand) string { return fmt.Sprintf("%03b", random.IntN(8)) }

func (h *history) now() int64 { return int64(time.Since(h.start)) }

func (h *history) add(op operation) {
	op.to = h.now()
	h.mu.Lock()
	defer h.mu.Unlock()
	h.operations = append(h.operations, op)
}

func (h *history) write(ctx context.Context, cache *colony.Cache, random *rand.Rand) {
	// Some writers give up, and leave a write that may or may not take effect.
	ctx, cancel := context.WithTimeout(ctx, []time.Duration{5 * tick, patience}[random.IntN(2)])
	defer cancel()
	op := operation{kind: write, key: randomKey(random), value: fmt.Sprint(h.ids.Add(1)), from: h.now()}
	var err error
	switch random.IntN(16) {
	case 0:
		op.kind, op.key = prefixWrite, op.key[:random.IntN(4)]
		err = cache.DeletePrefix(ctx, op.key)
	case 1, 2:
		err = cache.Delete(ctx, op.key)
	default:
		err = cache.Set(ctx, op.key, []byte(op.value), 0)
	}
	if err != nil {
		op.kind = failedWrite
	} else {
		h.writes.Add(1)
	}
	h.add(op)
}

func (h *history) read(ctx context.Context, cache *colony.Cache, random *rand.Rand) {
	op := operation{kind: read, key: randomKey(random), from: h.now()}
	value, ok, _ := cache.Get(ctx, op.key) // an error, as from a replica that has left, is as good as a miss
	h.reads.Add(1)
	if op.value = string(value); ok {
		h.hits.Add(1)
		h.add(op)
	}
}

func TestModelTellsStaleFromConcurrent(t *testing.T) {
	t.Parallel()
	old := operation{write, "k", "old", 0, 10}
	for name, c := range map[string]struct {
		between []operation
		stale   bool
	}{
		"overwritten":                  {[]operation{{write, "k", "new", 20, 30}}, true},
		"not overwritten":              {nil, false},
		"another key":                  {[]operation{{write, "j", "new", 20, 30}}, false},
		"its prefix deleted":           {[]operation{{prefixWrite, "", "gone", 20, 30}}, true},
		"another prefix deleted":       {[]operation{{prefixWrite, "kk", "gone", 20, 30}}, false},
		"the writes overlap":           {[]operation{{write, "k", "new", 5, 30}}, false},
		"the write overlaps the read":  {[]operation{{write, "k", "new", 20, 105}, {read, "k", "new", 30, 40}}, false},
		"the write failed":             {[]operation{{failedWrite, "k", "new", 20, 30}}, false},
		"a failed write shows late":    {[]operation{{failedWrite, "k", "new", 1, 2}, {read, "k", "new", 30, 40}}, false},
		"a value that was never there": {[]operation{{read, "k", "new", 20, 30}}, true},
	} {
		history := slices.Concat([]operation{old, {read, "k", "old", 100, 110}}, c.between)
		require.Equal(t, c.stale, len(staleKeys(history)) > 0, name)
	}
}
