package ops

import (
	"testing"

	"github.com/nsqio/go-nsq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAScanVisitsEachMessageFromBeforeTheCutoffOnce(t *testing.T) {
	s := nodeScan{cutoff: 10, capacity: 5, seen: map[nsq.MessageID]bool{}}
	old, recent := &nsq.Message{ID: nsq.MessageID{1}, Timestamp: 9}, &nsq.Message{ID: nsq.MessageID{2}, Timestamp: 10}
	var batches [][]deadLetter
	visit := func(letters []deadLetter) error {
		batches = append(batches, letters)
		return nil
	}
	require.NoError(t, s.visitBatch([]*nsq.Message{old, recent}, visit))
	assert.Equal(t, 3, s.capacity, "a skipped message stays in flight too")
	require.NoError(t, s.visitBatch([]*nsq.Message{old}, visit))
	assert.Equal(t, [][]deadLetter{{{old}}}, batches)
}
