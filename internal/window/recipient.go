package window

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// MaxHeld is the size of the unfinished envelopes of one content type at which
	// their senders must wait.
	MaxHeld = 64 << 20
	// acknowledgeAfter is the number of bytes that are acknowledged at once, so that
	// a fast sender never runs out of window.
	acknowledgeAfter = maxUnacknowledged / 8
	// remembered bounds the ranges by which a recipient recognises repeats.
	remembered = 32 << 10
	// maxRanges keeps a control within the smallest message size that anyone uses.
	maxRanges = 16
)

// A Credit counts the bytes that this instance holds of one content type.
type Credit struct{ used atomic.Int64 }

// Use counts n more bytes. [Window.Release] gives them back.
func (c *Credit) Use(n int) { c.used.Add(int64(n)) }

// Used returns the count.
func (c *Credit) Used() int { return int(c.used.Load()) }

// Overdrawn reports whether nothing more should be taken. That happens only if
// many senders have each sent what they may before they hear that there is no room.
func (c *Credit) Overdrawn() bool { return c.Used() >= 2*MaxHeld }

func (c *Credit) full() bool { return c != nil && c.Used() >= MaxHeld }

// A recipient recognises repeats, and knows what to acknowledge. It has no lock,
// clock or I/O of its own.
type recipient struct {
	held     *numbers.Recent
	receipts map[uint64]*receipt // by sequence
}

// A receipt is an acknowledgement that has yet to be sent.
type receipt struct {
	sender  uint64
	credit  *Credit
	arrived numbers.Set // since the last acknowledgement, with repeats
	bytes   int
}

func newRecipient() recipient {
	return recipient{numbers.NewRecent(remembered), map[uint64]*receipt{}}
}

// arrived notes that a sender awaits an answer about some numbers, and reports
// whether that should be sent now.
func (r *recipient) arrived(sender uint64, l numbers.List, size int, credit *Credit) (urgent bool) {
	rc := r.receipts[l.Sequence]
	if rc == nil {
		rc = &receipt{sender: sender}
		r.receipts[l.Sequence] = rc
	}
	rc.arrived.Add(l.Set...)
	// News of missed bundles comes without a credit, and must not hide a full one.
	rc.credit, rc.bytes = cmp.Or(credit, rc.credit), rc.bytes+size+overhead
	return rc.bytes >= acknowledgeAfter
}

// hold records numbers as received, and returns how many of them are new.
func (r *recipient) hold(l numbers.List) (fresh int) {
	fresh = l.Set.Len() - l.Set.Intersect(r.held.Of(l.Sequence)).Len()
	r.held.Add(l)
	return fresh
}

// acknowledgements returns the controls for each sender with a receipt that matches.
// They are cumulative, so that a later one makes up for one that is lost. A
// sender that is told that there is no room is told again each time.
func (r *recipient) acknowledgements(match func(*receipt) bool) map[uint64][]wire.Control {
	controls := map[uint64][]wire.Control{}
	for sequence, rc := range r.receipts {
		if !match(rc) {
			continue
		}
		var held numbers.Set
		for _, arrived := range rc.arrived {
			held.Add(r.held.Of(sequence).Touching(arrived)...)
		}
		full := rc.credit.full()
		controls[rc.sender] = append(controls[rc.sender], inPieces(wire.Control{Verb: wire.Received, Busy: full}, sequence, held)...)
		if rc.arrived, rc.bytes = nil, 0; !full {
			delete(r.receipts, sequence)
		}
	}
	return controls
}

// inPieces returns one or more copies of a control, which between them name a set.
func inPieces(c wire.Control, sequence uint64, set numbers.Set) (controls []wire.Control) {
	for {
		n := min(len(set), maxRanges)
		c.Numbers = []numbers.List{{Sequence: sequence, Set: slices.Clip(set[:n])}}
		if controls, set = append(controls, c), set[n:]; len(set) == 0 {
			return controls
		}
	}
}
