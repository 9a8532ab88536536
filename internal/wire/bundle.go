// Package wire encodes and decodes what colony puts into NSQ messages. It does
// no I/O. docs/wire-format.md describes the bytes.
//
// One NSQ message is one bundle: a header with what its records share, then
// the records. The header's Kind says what those are.
package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"strconv"
)

const (
	// Magic starts every bundle. Its first byte occurs in no UTF-8 text.
	Magic = "\xc0LNY"
	// Version is the latest format that this package reads. It writes each bundle in
	// the earliest version that can express it.
	Version = 2
	// Headroom is what a publisher leaves free below nsqd's size limit, so that
	// its message still fits when the header grows for a retry or a dead letter.
	Headroom = 256
	// MinSize is the size to which a bundle is padded, with empty records, so
	// that nsqd's output buffer never holds one back.
	MinSize = 96
	// PadStep is the size of an empty record.
	PadStep = 4

	checksumAt = len(Magic) + 1
	headerAt   = checksumAt + 4
)

var (
	// ErrCorrupt means that a body has the magic but is not a whole bundle.
	ErrCorrupt = errors.New("corrupt bundle")
	// ErrLater means that a body is a whole bundle of a later version.
	ErrLater = errors.New("bundle of a later format version")

	errField   = fmt.Errorf("%w: a field runs past its end", ErrCorrupt)
	zeros      [2048]byte
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// A Kind says what the records of a bundle are.
type Kind uint8

// The kinds of bundle.
const (
	Messages Kind = iota // events and requests, as Envelopes
	Replies              // responses and their flow control, as Envelopes
	Roster               // one Note
	Cache                // any number of Entries, then one Frame
	Window               // Controls that acknowledge bundles
	Ledger               // Envelopes, each with a Control for the other replicas as its payload
	Calls                // requests for one replica of a service, as Envelopes with CallType
)

// A Scope says whom the sender addressed.
type Scope uint8

// The scopes.
const (
	ToAll Scope = iota
	ToService
	ToInstance
)

// A Header holds what all records of a bundle share.
type Header struct {
	Kind        Kind
	Scope       Scope
	Token       uint64 // the sending instance; 0 for a plain NSQ message
	Name, ID    string
	ContentType string
	Due         int64 // not to be handled before this Unix time in nanoseconds
	Doubtful    bool  // another copy of the records may exist
	Optional

	// A receiver sets the rest when it publishes records again.

	Requeued bool   // a retry or hand-back, not meant for multicast subscribers
	Isolated bool   // was in flight when processes died, and now travels alone
	Hops     int    // hand-backs so far
	Attempts int    // attempts used up
	Failures int    // of a dead letter: the attempts that led to it
	Reason   string // of a dead letter: the last error
}

const (
	headerRequeued = 1 << iota
	headerIsolated
	headerDoubtful
)

// A Bundle is a decoded NSQ message. Its records point into that message.
type Bundle struct {
	Header
	Records [][]byte
}

// Begin starts a bundle in buf, which it overwrites. Append records to the
// result, then [Seal] it.
func (h *Header) Begin(buf []byte) []byte {
	version, fields := byte(1), h.append(make([]byte, 0, 48))
	if len(fields) > 0 || h.Kind > Cache {
		version = 2
	}
	b := append(append(buf[:0], Magic...), version, 0, 0, 0, 0)
	b = appendInt(b, int(h.Kind))
	b = appendInt(b, int(h.Scope))
	b = binary.AppendUvarint(b, bit(h.Requeued, headerRequeued)|bit(h.Isolated, headerIsolated)|bit(h.Doubtful, headerDoubtful))
	b = appendFixed(b, h.Token)
	b = appendString(b, h.Name)
	b = appendString(b, h.ID)
	b = appendString(b, h.ContentType)
	b = binary.AppendUvarint(b, uint64(h.Due))
	b = appendInt(b, h.Hops)
	b = appendInt(b, h.Attempts)
	b = appendInt(b, h.Failures)
	if b = appendString(b, h.Reason); version > 1 {
		b = appendBytes(b, fields)
	}
	return b
}

// Seal pads a finished bundle, writes its checksum and returns it.
func Seal(b []byte) []byte {
	for len(b) < MinSize {
		b = append(b, 0, 0, 0, 0)
	}
	binary.LittleEndian.PutUint32(b[checksumAt:], crc32.Checksum(b[headerAt:], castagnoli))
	return b
}

// Pad appends a body to b. If that is a bundle, it adds empty records until the bundle
// has at least the given size.
func Pad(b, body []byte, size int) []byte {
	start := len(b)
	if b = append(b, body...); len(body) >= size || len(body) < headerAt || !IsBundle(body) {
		return b
	}
	b = append(b, make([]byte, (size-len(body)+PadStep-1)/PadStep*PadStep)...)
	sum := crc32.Update(binary.LittleEndian.Uint32(body[checksumAt:]), castagnoli, b[start+len(body):])
	binary.LittleEndian.PutUint32(b[start+checksumAt:], sum)
	return b
}

// Encode returns the bundle as the body of an NSQ message.
func (b Bundle) Encode() []byte {
	body := b.Begin(nil)
	for _, record := range b.Records {
		body = append(binary.LittleEndian.AppendUint32(body, uint32(len(record))), record...)
	}
	return Seal(body)
}

// IsBundle reports whether body starts with the magic. One that does not is a
// plain NSQ message.
func IsBundle(body []byte) bool { return bytes.HasPrefix(body, []byte(Magic)) }

// PlainID returns the message ID of a plain NSQ message. nsqd's own IDs can repeat between
// nodes, so it includes nsqd's timestamp.
func PlainID(id [16]byte, timestamp int64) string {
	return string(id[:]) + "-" + strconv.FormatInt(timestamp, 36)
}

// IsIntact reports whether body is a bundle with the right checksum.
func IsIntact(body []byte) bool {
	return IsBundle(body) && len(body) >= headerAt &&
		binary.LittleEndian.Uint32(body[checksumAt:]) == crc32.Checksum(body[headerAt:], castagnoli)
}

// IsKind reports whether a body is of a kind, provided that [Decode] accepts it.
func IsKind(body []byte, k Kind) bool {
	return IsBundle(body) && len(body) > headerAt && Kind(body[headerAt]) == k
}

// Decode checks a bundle and finds its records, without looking into them.
func Decode(body []byte) (Bundle, error) {
	switch {
	case !IsBundle(body) || len(body) < headerAt:
		return Bundle{}, fmt.Errorf("%w: no header", ErrCorrupt)
	case !IsIntact(body):
		return Bundle{}, fmt.Errorf("%w: wrong checksum", ErrCorrupt)
	case body[len(Magic)] > Version:
		return Bundle{}, fmt.Errorf("%w (%d; this release reads %d)", ErrLater, body[len(Magic)], Version)
	case body[len(Magic)] == 0:
		return Bundle{}, fmt.Errorf("%w: version 0", ErrCorrupt)
	}

	var b Bundle
	r := reader{rest: body[headerAt:]}
	b.Kind, b.Scope = Kind(r.int()), Scope(r.int())
	flags := r.uvarint()
	b.Requeued, b.Isolated, b.Doubtful = flags&headerRequeued != 0, flags&headerIsolated != 0, flags&headerDoubtful != 0
	b.Token, b.Name, b.ID, b.ContentType = r.fixed(), r.string(), r.string(), r.string()
	b.Due = int64(r.uvarint())
	b.Hops, b.Attempts, b.Failures, b.Reason = r.int(), r.int(), r.int(), r.string()
	if body[len(Magic)] > 1 {
		b.decode(&r)
	}

	count, ahead := 0, r
	for len(ahead.rest) > 0 {
		if len(ahead.record()) > 0 {
			count++
		} else if len(ahead.rest)%PadStep == 0 && bytes.HasPrefix(zeros[:], ahead.rest) {
			break // the rest is padding
		}
	}
	b.Records = make([][]byte, 0, count)
	for len(b.Records) < count {
		if record := r.record(); len(record) > 0 {
			b.Records = append(b.Records, record)
		}
	}
	if ahead.bad || !b.cover(count) {
		return Bundle{}, errField
	}
	return b, nil
}

func (r *reader) record() []byte {
	if length := r.take(4); length != nil {
		return r.take(uint64(binary.LittleEndian.Uint32(length)))
	}
	return nil
}
