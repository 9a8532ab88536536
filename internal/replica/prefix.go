package replica

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

// The deletion of a prefix is one write, which leaves one tombstone. That hides the older
// entries under the prefix and refuses older writes, so applying it takes no scan of the
// table. Sweeps free those entries later, and the floors then take the tombstone's place.

const (
	// settleTime is how long a tombstone stays at least, if there is room. Raising the floors
	// any sooner would refuse writes to other keys that are still on their way.
	settleTime = 2 * peerTimeout
	// tombstoneShare is the part of the table's size that tombstones may take in addition.
	tombstoneShare = 16
)

// DeletePrefix removes the keys that start with a prefix from every replica.
func (s *Store) DeletePrefix(ctx context.Context, prefix wire.Key) error {
	if _, err := s.await(s.config.Timeout.Limit(ctx, time.Now())); err != nil { // the roster is complete by then
		return err
	}
	for _, m := range s.siblings() {
		if m.Outdated() {
			return fmt.Errorf("%s runs a release of colony that cannot delete a prefix; upgrade it first", names.Describe(m.Name, m.ID))
		}
	}
	return s.write(ctx, wire.Entry{Key: prefix, State: wire.PrefixDeleted}, 0)
}

// A tombstone is the latest deletion of one prefix.
type tombstone struct {
	stamp   wire.Stamp
	arrived int64 // in local time
}

// tombstones has no lock, clock or I/O of its own. The zero value is empty.
type tombstones struct {
	byPrefix map[wire.Key]tombstone
	lengths  []int // of the prefixes, in ascending order
	weight   int64
	latest   int64 // the time of the latest stamp
	oldest   int64 // none has arrived before this
}

func (ts *tombstones) add(prefix wire.Key, t tombstone) {
	if ts.byPrefix == nil {
		ts.byPrefix, ts.oldest = map[wire.Key]tombstone{}, t.arrived
	}
	if old, found := ts.byPrefix[prefix]; !found {
		ts.weight += weight(prefix, nil)
	} else if !t.stamp.After(old.stamp) {
		return
	}
	if i, found := slices.BinarySearch(ts.lengths, len(prefix.Name)); !found {
		ts.lengths = slices.Insert(ts.lengths, i, len(prefix.Name))
	}
	ts.byPrefix[prefix], ts.latest, ts.oldest = t, max(ts.latest, t.stamp.Time), min(ts.oldest, t.arrived)
}

// hide reports whether a write is older than the deletion of a prefix of its key.
func (ts *tombstones) hide(key wire.Key, stamp wire.Stamp) bool {
	for _, n := range ts.lengths {
		if n > len(key.Name) || stamp.Time > ts.latest {
			break
		}
		if t, found := ts.byPrefix[wire.Key{Space: key.Space, Name: key.Name[:n]}]; found && t.stamp.After(stamp) {
			return true
		}
	}
	return false
}

// deletePrefix applies the deletion of a prefix.
func (t *table) deletePrefix(prefix wire.Key, stamp wire.Stamp, now int64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.prefixes.add(prefix, tombstone{stamp, now})
	t.hiddenUntil.Store(t.prefixes.latest)
	t.firstDead.Store(0)
}

// lookup returns the entry of a key, unless a tombstone hides it.
func (t *table) lookup(key wire.Key) (entry, bool) {
	// The time is read first, since a sweep may remove both the entry and its tombstone.
	until := t.hiddenUntil.Load()
	if e, ok := t.entries.GetIfPresent(key); !ok || e.stamp.Time > until {
		return e, ok
	}
	t.mu.RLock()
	defer t.mu.RUnlock()
	e, ok := t.entries.GetIfPresent(key)
	return e, ok && !t.prefixes.hide(key, e.stamp)
}

// tombstones returns a copy of the table's.
func (t *table) tombstones() tombstones {
	t.mu.RLock()
	defer t.mu.RUnlock()
	ts := t.prefixes
	ts.byPrefix, ts.lengths = maps.Clone(ts.byPrefix), slices.Clone(ts.lengths)
	return ts
}

// forgetPrefixes frees the tombstones that are old, or all if they take too much room.
// Only one goroutine may call it, and only once the table has its copy.
func (t *table) forgetPrefixes(now int64) {
	t.mu.RLock()
	crowded := t.prefixes.weight > int64(t.entries.GetMaximum()/tombstoneShare)
	due := t.prefixes.weight > 0 && now-t.prefixes.oldest >= int64(sweepInterval)
	t.mu.RUnlock()
	if !crowded && !due {
		return
	}
	swept := t.tombstones()
	t.sweep(now)

	t.mu.Lock()
	defer t.mu.Unlock()
	var kept tombstones
	var floor int64
	for prefix, stone := range t.prefixes.byPrefix {
		if swept.byPrefix[prefix] == stone && (crowded || now-stone.arrived >= int64(settleTime)) {
			floor = max(floor, stone.stamp.Time)
		} else {
			kept.add(prefix, stone)
		}
	}
	t.raiseFloors(floor)
	t.prefixes = kept
	t.hiddenUntil.Store(kept.latest)
}
