package wire_test

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/wire"
)

// withUnknownField takes bytes that end in a block of one field of three bytes, and puts
// a field from a later release before that one.
func withUnknownField(b []byte) []byte {
	return slices.Concat(b[:len(b)-4], []byte{7, 99, 2, 0xff, 0xff}, b[len(b)-3:])
}

func TestUnknownOptionalFieldsAreSkipped(t *testing.T) {
	h := wire.Header{Optional: wire.Optional{Crashes: 2}}
	b, err := wire.Decode(wire.Seal(new(wire.Envelope).Append(withUnknownField(h.Begin(nil)))))
	require.NoError(t, err)
	assert.Equal(t, h, b.Header)
	assert.Len(t, b.Records, 1)

	e := wire.Envelope{Run: 5}
	require.NoError(t, e.Decode(append(withUnknownField(e.Record()), "ant"...)))
	assert.Equal(t, wire.Envelope{Run: 5, Payload: []byte("ant")}, e)

	n := wire.Note{Breaks: 4}
	require.NoError(t, n.Decode(withUnknownField(n.Append(nil)[4:])))
	assert.Equal(t, wire.Note{Breaks: 4}, n)
}

func TestAFieldThatRunsPastItsBlockIsRefused(t *testing.T) {
	e := wire.Envelope{Run: 5}
	record := e.Record()
	record[len(record)-2]++
	assert.ErrorIs(t, e.Decode(append(record, "ant"...)), wire.ErrCorrupt)
}

func TestAKindThatVersion1LacksNeedsVersion2(t *testing.T) {
	for kind, version := range map[wire.Kind]byte{wire.Cache: 1, wire.Window: 2, wire.Ledger: 2} {
		assert.Equal(t, version, wire.Bundle{Header: wire.Header{Kind: kind}}.Encode()[versionAt])
	}
}

func TestDowngradeRemovesOnlyTheOptionalFields(t *testing.T) {
	s := source{rand.New(rand.NewPCG(9, 10))}
	for range 100 {
		h, e := s.numbered(1), s.envelope()
		h.Kind, h.Checkpoint = wire.Replies, 0
		body := encode(h, e)
		before := slices.Clone(body)

		old := wire.Downgrade(body)

		require.Equal(t, before, body)
		require.EqualValues(t, 1, old[versionAt])
		h.Optional, e.Run, e.Attempt = wire.Optional{}, 0, 0
		requireDecodes(t, old, h, e)
	}
}

func TestDowngradeReadsNoOtherRecordAsAReply(t *testing.T) {
	h, record := wire.Header{Kind: wire.Cache}, new(wire.Envelope{Run: 5}).Record()
	body := wire.Bundle{Header: h, Records: [][]byte{record}}.Encode()
	assert.Equal(t, body, wire.Downgrade(body))
}

func TestDowngradeLeavesACheckpointAlone(t *testing.T) {
	body := encode(wire.Header{Optional: wire.Optional{Checkpoint: 1}}, wire.Envelope{})
	assert.Equal(t, body, wire.Downgrade(body))
}

func TestMarkDoubtfulChangesNothingElse(t *testing.T) {
	s := source{rand.New(rand.NewPCG(11, 12))}
	for range 100 {
		h, e := s.numbered(2), s.envelope()
		body := encode(h, e, e)
		before := slices.Clone(body)

		marked := wire.MarkDoubtful(body)

		require.Equal(t, before, body)
		require.Len(t, marked, len(body))
		h.Doubtful = true
		requireDecodes(t, marked, h, e, e)
	}
}

func TestWhatIsNoBundleIsNeverRewritten(t *testing.T) {
	for _, body := range [][]byte{nil, []byte("plain"), []byte(wire.Magic + "damaged")} {
		assert.Equal(t, body, wire.Downgrade(body))
		assert.Equal(t, body, wire.MarkDoubtful(body))
	}
}
