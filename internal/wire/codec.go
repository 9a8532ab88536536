package wire

import (
	"encoding/binary"
	"math"
	"time"
)

// A reader takes fields off the front of a buffer. After the first field that
// does not fit, it yields zeros and err reports the damage.
type reader struct {
	rest []byte
	bad  bool
}

func (r *reader) err() error {
	if r.bad {
		return errField
	}
	return nil
}

func (r *reader) take(n uint64) []byte {
	if n > uint64(len(r.rest)) {
		r.rest, r.bad = nil, true
		return nil
	}
	b := r.rest[:n:n]
	r.rest = r.rest[n:]
	return b
}

func (r *reader) uvarint() uint64 {
	v, n := binary.Uvarint(r.rest)
	if n <= 0 {
		r.rest, r.bad = nil, true
		return 0
	}
	r.rest = r.rest[n:]
	return v
}

func (r *reader) fixed() uint64 {
	if b := r.take(8); b != nil {
		return binary.LittleEndian.Uint64(b)
	}
	return 0
}

func (r *reader) int() int       { return int(min(r.uvarint(), math.MaxInt32)) }
func (r *reader) nanos() int64   { return int64(r.fixed()) }
func (r *reader) bytes() []byte  { return r.take(r.uvarint()) }
func (r *reader) string() string { return string(r.bytes()) }

// count reads the length of a list whose items take at least size bytes each.
func (r *reader) count(size int) int {
	n := r.uvarint()
	if n > uint64(len(r.rest)/size) {
		r.rest, r.bad = nil, true
		return 0
	}
	return int(n)
}

func appendFixed(b []byte, v uint64) []byte { return binary.LittleEndian.AppendUint64(b, v) }
func appendNanos(b []byte, v int64) []byte  { return appendFixed(b, uint64(v)) }
func appendInt(b []byte, v int) []byte      { return binary.AppendUvarint(b, uint64(v)) }

func appendString(b []byte, s string) []byte { return append(appendInt(b, len(s)), s...) }
func appendBytes(b, value []byte) []byte     { return append(appendInt(b, len(value)), value...) }

// beginRecord leaves room for the length that endRecord fills in.
func beginRecord(b []byte) ([]byte, int) { return append(b, 0, 0, 0, 0), len(b) + 4 }

func endRecord(b []byte, start int) []byte {
	binary.LittleEndian.PutUint32(b[start-4:], uint32(len(b)-start))
	return b
}

// bit returns flag if set is true.
func bit(set bool, flag uint64) uint64 {
	if set {
		return flag
	}
	return 0
}

// Nanos returns t in Unix nanoseconds, and 0 for the zero time. A time outside
// the years 1678 to 2262 becomes the nearest one inside, so that the far
// future never wraps into the past.
func Nanos(t time.Time) int64 {
	const limit = math.MaxInt64 / int64(time.Second)
	switch seconds := t.Unix(); {
	case t.IsZero():
		return 0
	case seconds >= limit:
		return math.MaxInt64
	case seconds <= -limit:
		return math.MinInt64
	}
	return t.UnixNano()
}

// Time is the inverse of [Nanos].
func Time(nanos int64) time.Time {
	if nanos == 0 {
		return time.Time{}
	}
	return time.Unix(0, nanos)
}
