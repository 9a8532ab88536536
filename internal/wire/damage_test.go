package wire_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"runtime/metrics"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

const versionAt = len(wire.Magic)

func TestEveryCutOrFlippedBitIsNoticed(t *testing.T) {
	s := source{rand.New(rand.NewPCG(3, 4))}
	body := encode(s.numbered(2), s.envelope(), s.envelope())
	for i := range body {
		_, err := wire.Decode(body[:i])
		require.ErrorIs(t, err, wire.ErrCorrupt, "cut at %d", i)

		for bit := range 8 {
			damaged := bytes.Clone(body)
			damaged[i] ^= 1 << bit
			_, err := wire.Decode(damaged)
			require.Error(t, err, "bit %d of byte %d", bit, i)
		}
	}
}

func TestALaterVersionIsNotMistakenForDamage(t *testing.T) {
	body := wire.Bundle{}.Encode()
	body[versionAt] = wire.Version + 1

	_, err := wire.Decode(body)

	assert.ErrorIs(t, err, wire.ErrLater)
	assert.NotErrorIs(t, err, wire.ErrCorrupt)
}

func TestDamageUnderAValidChecksumNeverPanics(t *testing.T) {
	s := source{rand.New(rand.NewPCG(7, 8))}
	damage := func(b []byte, from int) []byte {
		for range 1 + s.IntN(3) {
			b[from+s.IntN(len(b)-from)] = []byte{0, 1, 0xff, byte(s.Uint32())}[s.IntN(4)]
		}
		return b[:len(b)-s.IntN(2)*s.IntN(len(b)-from)]
	}
	for range 5000 {
		h := wire.Header{Kind: wire.Replies, Optional: s.numbered(3).Optional}
		e := wire.Envelope{Answer: 1, Run: s.uint64(), Attempt: s.int()}
		body := wire.Seal(damage(encode(h, e, e, e), versionAt+5))
		b, err := wire.Decode(body)
		for _, changed := range [][]byte{wire.Downgrade(body), wire.MarkDoubtful(body)} {
			_, again := wire.Decode(changed)
			require.Equal(t, err, again)
		}
		require.Contains(t, []int{0, len(b.Records)}, b.Numbers.Set.Len())

		var c wire.Control
		if err := c.Decode(damage(new(s.control()).Record(), 0)); err != nil {
			require.ErrorIs(t, err, wire.ErrCorrupt)
		}
	}
}

func TestNumbersThatAreNoSetAreRefused(t *testing.T) {
	for name, set := range map[string]numbers.Set{
		"from zero":  {{First: 0, End: 2}},
		"empty":      {{First: 1, End: 1}, {First: 3, End: 4}},
		"touching":   {{First: 1, End: 2}, {First: 2, End: 3}},
		"descending": {{First: 5, End: 6}, {First: 1, End: 2}},
		"too high":   {{First: 1 << 63, End: 1<<63 + 2}},
	} {
		l := numbers.List{Sequence: 1, Set: set}
		_, err := wire.Decode(encode(wire.Header{Optional: wire.Optional{Numbers: l}}, wire.Envelope{}, wire.Envelope{}))
		assert.ErrorIs(t, err, wire.ErrCorrupt, name)
		c := wire.Control{Numbers: []numbers.List{l}}
		assert.ErrorIs(t, c.Decode(c.Record()), wire.ErrCorrupt, name)
	}
}

func TestABundleWithMoreNumbersThanRecordsIsRefused(t *testing.T) {
	var h wire.Header
	h.Numbers = numbers.List{Sequence: 1, Set: numbers.Set{{First: 1, End: 2}, {First: 3, End: 4}}}
	_, err := wire.Decode(encode(h, wire.Envelope{}))
	assert.ErrorIs(t, err, wire.ErrCorrupt)
}

// allocated does not stop the world, as runtime.ReadMemStats would.
func allocated() uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}

// FuzzDecode reads its input as the inside of a bundle, under a valid checksum,
// and as each type of record.
func FuzzDecode(f *testing.F) {
	s := source{rand.New(rand.NewPCG(5, 6))}
	start := wire.Bundle{}.Encode()[:versionAt+5]
	huge := binary.AppendUvarint(nil, 1<<30)
	for _, body := range [][]byte{
		encode(s.numbered(2), s.envelope(), s.envelope()), encode(s.header(), s.note()), encode(s.header(), s.entry()), encode(s.header(), s.frame()),
	} {
		b, err := wire.Decode(body)
		require.NoError(f, err)
		f.Add(body[len(start):])
		f.Add(b.Records[0])
	}
	f.Add(new(s.control()).Record())
	// Lengths that lie: of a record, an ID, a header, a key and a note's lists.
	f.Add(append(new(wire.Header).Begin(nil)[len(start):], 0xff, 0xff, 0xff, 0x7f))
	f.Add(append([]byte{0x01}, huge...))
	f.Add(append([]byte{0x80, 0x01}, huge...))
	f.Add(huge)
	f.Add(append(make([]byte, 4), huge...))
	f.Add(append(make([]byte, 20), huge...))
	f.Add(append(make([]byte, 21), huge...))

	f.Fuzz(func(t *testing.T, data []byte) {
		body := wire.Seal(append(bytes.Clone(start), data...))
		var (
			envelope wire.Envelope
			note     wire.Note
			entry    wire.Entry
			frame    wire.Frame
			control  wire.Control
		)
		before := allocated()
		b, err := wire.Decode(body)
		errs := [...]error{err, envelope.Decode(data), note.Decode(data), entry.Decode(data), frame.Decode(data), control.Decode(data)}

		// A byte may become a string header in a growing slice. The constant is
		// for earlier small objects, which the runtime counts late.
		require.Less(t, allocated()-before, uint64(200*len(data)+8<<20))
		for _, err := range errs {
			require.True(t, err == nil || errors.Is(err, wire.ErrCorrupt), "%v", err)
		}
		if err == nil {
			again, err := wire.Decode(b.Encode())
			require.NoError(t, err)
			require.Equal(t, b, again)
		}
	})
}
