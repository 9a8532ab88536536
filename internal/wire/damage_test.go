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

	"github.com/colonymq/colony/internal/wire"
)

const versionAt = len(wire.Magic)

func TestEveryCutOrFlippedBitIsNoticed(t *testing.T) {
	s := source{rand.New(rand.NewPCG(3, 4))}
	body := encode(s.header(), s.envelope(), s.envelope())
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
		encode(s.header(), s.envelope(), s.envelope()), encode(s.header(), s.note()), encode(s.header(), s.entry()), encode(s.header(), s.frame()),
	} {
		b, err := wire.Decode(body)
		require.NoError(f, err)
		f.Add(body[len(start):])
		f.Add(b.Records[0])
	}
	// Lengths that lie: of a record, an ID, a header, a key and a note's lists.
	f.Add(append(new(wire.Header).Begin(nil)[len(start):], 0xff, 0xff, 0xff, 0x7f))
	f.Add(append([]byte{0x01}, huge...))
	f.Add(append([]byte{0x80, 0x01}, huge...))
	f.Add(huge)
	f.Add(append(make([]byte, 20), huge...))
	f.Add(append(make([]byte, 21), huge...))

	f.Fuzz(func(t *testing.T, data []byte) {
		body := wire.Seal(append(bytes.Clone(start), data...))
		var (
			envelope wire.Envelope
			note     wire.Note
			entry    wire.Entry
			frame    wire.Frame
		)
		before := allocated()
		b, err := wire.Decode(body)
		errs := [...]error{err, envelope.Decode(data), note.Decode(data), entry.Decode(data), frame.Decode(data)}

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
