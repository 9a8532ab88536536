package wire

import (
	"encoding/binary"

	"github.com/colonymq/colony/internal/numbers"
)

// A Verb says what a Control is for. A receiver ignores one that it does not know.
type Verb uint8

// The verbs of a Window bundle.
const (
	Received Verb = iota // the sender holds Numbers; if Busy, it has no room for more
	Missed               // the sender no longer has Numbers, which were of ContentType
	Closing              // the sender is shutting down, and asks for Received and Flushed
	Flushed              // to Closing: the receiver has every event that it will get from the sender
)

// The verbs of a Ledger bundle.
const (
	Finished  Verb = iota + 16 // some replica has finished Numbers
	Claim                      // the sender wants to run Numbers
	Verdict                    // to the Claim of Round: Numbers are the finished and the held ones; if Busy, wait
	Hello                      // the sender asks for Contested
	Contested                  // to the Hello of Round, or unasked if that is 0: there have been claims to Numbers
)

// A Control tells one instance something about the numbers of envelopes.
type Control struct {
	Verb        Verb
	Busy        bool
	Round       uint64
	ContentType string
	Numbers     []numbers.List
}

// Record returns the control in the form that Decode reads.
func (c *Control) Record() []byte {
	b := binary.AppendUvarint(appendInt(make([]byte, 0, 32), int(c.Verb)), bit(c.Busy, 1))
	b = appendInt(appendString(binary.AppendUvarint(b, c.Round), c.ContentType), len(c.Numbers))
	for _, list := range c.Numbers {
		b = appendInt(appendFixed(b, list.Sequence), len(list.Set))
		end := uint64(0)
		for _, r := range list.Set {
			b, end = binary.AppendUvarint(binary.AppendUvarint(b, r.First-end), r.End-r.First), r.End
		}
	}
	return b
}

// Decode fills c from a record.
func (c *Control) Decode(record []byte) error {
	r := reader{rest: record}
	*c = Control{Verb: Verb(r.int()), Busy: r.uvarint()&1 != 0, Round: r.uvarint(), ContentType: r.string()}
	for range r.count(9) {
		list, end := numbers.List{Sequence: r.fixed()}, uint64(0)
		for range r.count(2) {
			first := r.advance(end)
			end = r.advance(first)
			list.Set = append(list.Set, numbers.Range{First: first, End: end})
		}
		c.Numbers = append(c.Numbers, list)
	}
	return r.err()
}
