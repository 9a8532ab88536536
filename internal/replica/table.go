package replica

import (
	"bytes"
	"hash/maphash"
	"iter"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/colonymq/colony/internal/wire"
)

const (
	// entryOverhead is about what otter and an entry take, beside key and value.
	entryOverhead = 192
	// sweepInterval is the time between the sweeps of a table that has room.
	sweepInterval = 30 * time.Second
	// sweepRest is how many times its own duration must pass after a sweep, which
	// limits sweeping to that share of one core.
	sweepRest = 20
	// quickSweep is the most entries that a write may wait to have swept.
	quickSweep = 8192
)

// An entry is the latest known write to a key. A deleted or expired one stays,
// as long as there is room, so that an older write cannot take its place.
type entry struct {
	stamp   wire.Stamp
	expires int64 // on this process's clock; 0 for never
	value   []byte
	claim   *claim // if the state is Claimed
	state   wire.State
}

func (e *entry) expired(now int64) bool { return e.expires != 0 && now >= e.expires }

// A table is one copy of the cache. Writes may reach it in any order, any
// number of times: the latest stamp wins.
type table struct {
	entries *otter.Cache[wire.Key, entry]
	seed    maphash.Seed
	// floors hold, for each group of keys, the time of the latest write that has
	// been evicted or swept. A write to an absent key is refused unless it is
	// later than the floor, because the forgotten write may have replaced it.
	floors [1024]atomic.Int64

	// mu guards prefixes. It is taken before the locks inside entries, and held while an
	// entry is written, so that a sweep finds every entry that an earlier tombstone hides.
	mu          sync.RWMutex
	prefixes    tombstones
	hiddenUntil atomic.Int64 // prefixes.latest, for readers without the lock

	firstDead atomic.Int64 // no entry is deleted, hidden or expired before this time
	sweptAt   atomic.Int64
	restUntil atomic.Int64
}

func weight(key wire.Key, value []byte) int64 {
	return int64(len(key.Space) + len(key.Name) + len(value) + entryOverhead)
}

func newTable(maxBytes int64) *table {
	t := &table{seed: maphash.MakeSeed()}
	t.firstDead.Store(math.MaxInt64)
	t.entries = otter.Must(&otter.Options[wire.Key, entry]{
		MaximumWeight: uint64(maxBytes),
		Weigher: func(key wire.Key, e entry) uint32 {
			if e.claim != nil {
				return 0 // a claim is never evicted, or a second load would start
			}
			return uint32(min(weight(key, e.value), math.MaxUint32))
		},
		OnAtomicDeletion: func(event otter.DeletionEvent[wire.Key, entry]) {
			if event.Value.claim != nil {
				close(event.Value.claim.replaced)
			}
			if event.Cause != otter.CauseReplacement {
				raise(t.floor(event.Key), event.Value.stamp.Time)
			}
		},
		Executor: func(task func()) { task() }, // no goroutines, and eviction keeps up with writes
	})
	return t
}

func (t *table) floor(key wire.Key) *atomic.Int64 {
	return &t.floors[maphash.Comparable(t.seed, key)%uint64(len(t.floors))]
}

func raise(floor *atomic.Int64, to int64) {
	for old := floor.Load(); old < to && !floor.CompareAndSwap(old, to); {
		old = floor.Load()
	}
}

// get returns the value of a key. The caller must not change it.
func (t *table) get(key wire.Key, now int64) ([]byte, bool) {
	e, ok := t.lookup(key)
	if !ok || e.state != wire.Present || e.expired(now) {
		return nil, false
	}
	return e.value, true
}

// apply stores an entry unless the table has a later write to the key, or may
// have forgotten one.
func (t *table) apply(key wire.Key, e entry) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	if t.prefixes.hide(key, e.stamp) {
		return
	}
	t.entries.Compute(key, func(old entry, found bool) (entry, otter.ComputeOp) {
		if found && !e.stamp.After(old.stamp) || !found && e.stamp.Time <= t.floor(key).Load() {
			return old, otter.CancelOp
		}
		return e, otter.WriteOp
	})
	t.expect(&e)
}

// expect lowers firstDead to the time from which an entry holds no value.
func (t *table) expect(e *entry) {
	if e.state != wire.Deleted && e.expires == 0 {
		return
	}
	for old := t.firstDead.Load(); old > e.expires && !t.firstDead.CompareAndSwap(old, e.expires); {
		old = t.firstDead.Load()
	}
}

// store applies one write. It keeps e.Value without copying it.
func (t *table) store(e *wire.Entry, c *clock, l *load) {
	if e.State == wire.PrefixDeleted {
		t.deletePrefix(e.Key, e.Stamp, c.local())
		return
	}
	stored := entry{stamp: e.Stamp, state: e.State, expires: c.toLocal(e.Expires), value: e.Value}
	if e.State == wire.Claimed {
		stored.claim = &claim{replaced: make(chan struct{}), load: l}
	}
	if now := c.local(); now >= t.firstDead.Load() && t.entries.EstimatedSize() <= quickSweep {
		t.tidy(now)
	}
	t.apply(e.Key, stored)
}

// merge applies the entries of a peer's heartbeat or copy.
func (t *table) merge(records [][]byte, c *clock) {
	var e wire.Entry
	for _, record := range records {
		if e.Decode(record) == nil {
			e.Value = bytes.Clone(e.Value)
			t.store(&e, c, nil)
		}
	}
}

// writes yields what another table needs to become a copy of this one, but for the floor.
func (t *table) writes(c *clock) iter.Seq[wire.Entry] {
	return func(yield func(wire.Entry) bool) {
		prefixes := t.tombstones() // first, since they may be forgotten once their entries are swept
		for prefix, stone := range prefixes.byPrefix {
			if !yield(wire.Entry{Key: prefix, Stamp: stone.stamp, State: wire.PrefixDeleted}) {
				return
			}
		}
		for key, e := range t.entries.All() {
			if !prefixes.hide(key, e.stamp) && !yield(wire.Entry{Key: key, Stamp: e.stamp, State: e.state, Expires: c.toShared(e.expires), Value: e.value}) {
				return
			}
		}
	}
}

// highestFloor returns the time of the latest forgotten write.
func (t *table) highestFloor() (highest int64) {
	for i := range t.floors {
		highest = max(highest, t.floors[i].Load())
	}
	return highest
}

func (t *table) raiseFloors(to int64) {
	for i := range t.floors {
		raise(&t.floors[i], to)
	}
}

// tidy sweeps the table if some entry holds no value any more, and the table is
// nearly full or has not been swept for sweepInterval. Eviction alone would keep
// such an entry in preference to a new one, if its key was read often.
func (t *table) tidy(now int64) {
	if now < max(t.firstDead.Load(), t.restUntil.Load()) {
		return
	}
	if now-t.sweptAt.Load() < int64(sweepInterval) && t.entries.WeightedSize() < t.entries.GetMaximum()/4*3 {
		return
	}
	start := time.Now()
	t.sweep(now)
	t.sweptAt.Store(now)
	t.restUntil.Store(now + sweepRest*int64(time.Since(start)))
}

// sweep frees the entries that hold no value any more.
func (t *table) sweep(now int64) {
	t.firstDead.Store(math.MaxInt64)
	prefixes := t.tombstones()
	for key, e := range t.entries.All() {
		if e.state == wire.Deleted || e.expired(now) || prefixes.hide(key, e.stamp) {
			t.entries.ComputeIfPresent(key, func(current entry) (entry, otter.ComputeOp) {
				if current.stamp != e.stamp {
					return current, otter.CancelOp
				}
				return current, otter.InvalidateOp
			})
		} else {
			t.expect(&e)
		}
	}
}
