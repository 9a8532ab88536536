package wire_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/wire"
)

func TestTheNodesOfANoteFollowWhatVersion1Reads(t *testing.T) {
	const length = 4 // of the record's length
	plain := wire.Note{Seq: 1, Nodes: 3}
	note := plain
	note.NodeIDs, note.Named = []uint64{1, 1 << 63}, true
	before, record := plain.Append(nil)[length:], note.Append(nil)[length:]
	assert.Equal(t, before, record[:len(before)])

	var got wire.Note
	require.NoError(t, got.Decode(record))
	assert.Equal(t, note, got)
}
