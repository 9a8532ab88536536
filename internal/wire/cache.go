package wire

import "encoding/binary"

// A Key names a cache entry. Space is empty for a service's own keys, and the
// content type for a cached query.
type Key struct{ Space, Name string }

// A Stamp orders the writes to a key. Time is on the clock that a service's
// replicas keep among themselves, in nanoseconds.
type Stamp struct {
	Time  int64
	Token uint64 // the writer, to break ties
}

// After reports whether s is the later stamp.
func (s Stamp) After(other Stamp) bool {
	return s.Time > other.Time || s.Time == other.Time && s.Token > other.Token
}

// A State is what an Entry says of its key.
type State uint8

// The states.
const (
	Present State = iota
	Deleted
	Claimed       // the writer is loading the value
	PrefixDeleted // all keys of the Space that start with Name are deleted
)

// An Entry is one write to the cache.
type Entry struct {
	Key     Key
	Stamp   Stamp
	State   State
	Expires int64 // on the clock of Stamp; 0 for never
	Value   []byte
}

// Append adds the entry to a bundle as one record.
func (e *Entry) Append(b []byte) []byte {
	b, start := beginRecord(b)
	b = appendString(appendString(b, e.Key.Space), e.Key.Name)
	b = appendFixed(appendNanos(b, e.Stamp.Time), e.Stamp.Token)
	b = binary.AppendUvarint(appendInt(b, int(e.State)), uint64(e.Expires))
	return endRecord(append(b, e.Value...), start)
}

// Decode fills e from a record. Value points into the record.
func (e *Entry) Decode(record []byte) error {
	r := reader{rest: record}
	e.Key, e.Stamp = Key{r.string(), r.string()}, Stamp{r.nanos(), r.fixed()}
	e.State, e.Expires = State(r.int()), int64(r.uvarint())
	e.Value = r.rest
	return r.err()
}

// A Purpose says what a cache bundle is for.
type Purpose uint8

// The purposes. Heartbeat and Bye go to all replicas, the others to one.
const (
	Heartbeat Purpose = iota // renews the sender's lease, and carries its writes
	Bye                      // the sender has given up its lease
	Ack                      // the sender has every Heartbeat of Session up to Seq
	Want                     // the sender asks for a copy, and calls that transfer Session
	Part                     // part number Seq of the transfer Session
	LastPart                 // the same, and there are no more
)

// A Frame is the last record of a cache bundle.
type Frame struct {
	Purpose Purpose
	Session int64 // of a Heartbeat: the sender's clock when it last started afresh
	Seq     uint64
	Clock   int64  // the sender's clock
	Synced  bool   // of a Heartbeat: the sender can give a copy
	Claims  uint64 // of an Ack: the Seq of the sender's last Heartbeat with a claim
	Floor   int64  // of a LastPart: the latest write that the sender has forgotten
}

// Append adds the frame to a bundle as one record.
func (f *Frame) Append(b []byte) []byte {
	b, start := beginRecord(b)
	b = binary.AppendUvarint(appendInt(b, int(f.Purpose)), bit(f.Synced, 1))
	b = appendNanos(appendNanos(appendNanos(b, f.Session), f.Clock), f.Floor)
	return endRecord(binary.AppendUvarint(binary.AppendUvarint(b, f.Seq), f.Claims), start)
}

// Decode fills f from a record.
func (f *Frame) Decode(record []byte) error {
	r := reader{rest: record}
	f.Purpose, f.Synced = Purpose(r.int()), r.uvarint()&1 != 0
	f.Session, f.Clock, f.Floor = r.nanos(), r.nanos(), r.nanos()
	f.Seq, f.Claims = r.uvarint(), r.uvarint()
	return r.err()
}
