package wire

import (
	"encoding/binary"
	"iter"

	"github.com/colonymq/colony/internal/numbers"
)

// A header, an envelope and a note can each have optional fields. A field is a
// tag and a length, so a reader skips the fields that it does not know, and a new
// one needs no new version of the format. A field whose value is zero is left out.

// maxNumber keeps sums of envelope numbers from overflowing.
const maxNumber = 1 << 62

func appendField(b []byte, tag int, value []byte) []byte {
	return appendBytes(appendInt(b, tag), value)
}

func appendNumberField(b []byte, tag int, value uint64) []byte {
	if value == 0 {
		return b
	}
	return appendField(b, tag, binary.AppendUvarint(make([]byte, 0, binary.MaxVarintLen64), value))
}

// fields reads a block of optional fields, and yields the tag and value of each.
func (r *reader) fields() iter.Seq2[int, reader] {
	return func(yield func(int, reader) bool) {
		block := reader{rest: r.bytes()}
		for len(block.rest) > 0 && yield(block.int(), reader{rest: block.bytes()}) {
		}
		r.bad = r.bad || block.bad
	}
}

// Optional holds the fields that a header has had since version 2.
type Optional struct {
	// Numbers names the records, in their order. A plain NSQ message has none.
	Numbers numbers.List
	// Crashes counts the deliveries that no live replica has accounted for, since
	// Attempts last changed.
	Crashes int
	// Checkpoint, if not 0, marks a copy of records that a replica is still working
	// on. At its first delivery the copy counts only if that replica gets it.
	Checkpoint uint64
	// Died is the Unix time in nanoseconds at which the records became dead letters.
	Died int64
}

const (
	tagNumbers = 1 + iota
	tagCrashes
	tagCheckpoint
	tagDied
)

// append adds the fields. The last range of the numbers is written without its
// end, which follows from the count of the records.
func (o *Optional) append(b []byte) []byte {
	if set := o.Numbers.Set; len(set) > 0 {
		value := binary.AppendUvarint(appendFixed(make([]byte, 0, 24), o.Numbers.Sequence), set[0].First)
		for i, r := range set[1:] {
			value = binary.AppendUvarint(binary.AppendUvarint(value, set[i].End-set[i].First), r.First-set[i].End)
		}
		b = appendField(b, tagNumbers, value)
	}
	b = appendNumberField(appendNumberField(b, tagCrashes, uint64(o.Crashes)), tagCheckpoint, o.Checkpoint)
	return appendNumberField(b, tagDied, uint64(o.Died))
}

// decode reads the fields, and leaves the last range of the numbers empty.
func (o *Optional) decode(r *reader) {
	for tag, value := range r.fields() {
		switch tag {
		case tagNumbers:
			o.Numbers = numbers.List{Sequence: value.fixed()}
			first := value.advance(0)
			for len(value.rest) > 0 {
				end := value.advance(first)
				o.Numbers.Set = append(o.Numbers.Set, numbers.Range{First: first, End: end})
				first = value.advance(end)
			}
			o.Numbers.Set = append(o.Numbers.Set, numbers.Range{First: first, End: first})
		case tagCrashes:
			o.Crashes = value.int()
		case tagCheckpoint:
			o.Checkpoint = value.uvarint()
		case tagDied:
			o.Died = int64(value.uvarint())
		}
		r.bad = r.bad || value.bad
	}
}

// cover extends the last range of the numbers to the last of so many records. It
// reports false if the other ranges leave no record for it.
func (o *Optional) cover(records int) bool {
	set := o.Numbers.Set
	if len(set) == 0 {
		return true
	}
	left := records - set.Len()
	set[len(set)-1].End += uint64(max(left, 0))
	return left > 0
}

// advance reads a positive distance, and returns the envelope number that lies so
// far after from.
func (r *reader) advance(from uint64) uint64 {
	distance := r.uvarint()
	if distance == 0 || distance > maxNumber-from {
		r.rest, r.bad = nil, true
		return from
	}
	return from + distance
}

// MarkDoubtful returns a bundle with Doubtful set, and any other body unchanged.
func MarkDoubtful(body []byte) []byte {
	b, err := Decode(body)
	if err != nil || b.Doubtful {
		return body
	}
	b.Doubtful = true
	return b.Encode()
}

// Downgrade returns a bundle in version 1, which has no optional fields. It returns
// a checkpoint unchanged, because that would turn into a second copy.
func Downgrade(body []byte) []byte {
	b, err := Decode(body)
	if err != nil || b.Checkpoint != 0 {
		return body
	}
	b.Optional = Optional{}
	for i, record := range b.Records {
		if e := new(Envelope); b.Kind <= Replies && e.Decode(record) == nil && (e.Run != 0 || e.Attempt != 0 || e.Path != nil) {
			e.Run, e.Attempt, e.Path = 0, 0, nil
			b.Records[i] = e.Record()
		}
	}
	return b.Encode()
}

// Narrow keeps only the records whose numbers are in a subset of the bundle's.
func (b *Bundle) Narrow(keep numbers.Set) {
	var records [][]byte
	for i, record := range b.Records {
		if keep.Contains(b.Numbers.Set.At(i)) {
			records = append(records, record)
		}
	}
	b.Records, b.Numbers.Set = records, keep
}
