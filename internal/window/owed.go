package window

import (
	"bytes"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

// Unacknowledged returns, for each live instance, copies of the bundles of a kind that it may
// still lack.
func (w *Window) Unacknowledged(kind wire.Kind) map[uint64][][]byte {
	bodies := map[uint64][][]byte{}
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, s := range w.sequences {
		if s.Kind != kind {
			continue
		}
		for token, rc := range s.sender.receivers {
			for _, b := range s.sender.bundles {
				if rc.absentSince.IsZero() && rc.owed.Overlaps(numbers.Set{b.Range}) {
					bodies[token] = append(bodies[token], bytes.Clone(b.body))
				}
			}
		}
	}
	return bodies
}
