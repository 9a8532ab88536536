package rpc

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAnAssemblyIsCompleteWithItsLastMissingPiece(t *testing.T) {
	t.Parallel()
	source := rand.NewChaCha8([32]byte{1})
	random, payload := rand.New(source), make([]byte, 3*slotSize+17)
	_, _ = source.Read(payload) // never fails
	for _, size := range []int{3000, slotSize - 1, slotSize} {
		a, order := assembly{payload: make([]byte, len(payload))}, random.Perm((len(payload)+size-1)/size)
		add := func(i int) bool { return a.add(uint64(i*size), payload[i*size:min((i+1)*size, len(payload))]) }
		for n, i := range order[:len(order)-1] {
			add(i)
			require.False(t, add(order[random.IntN(n+1)]), "a repeat is no news")
			require.False(t, a.complete())
		}
		assert.False(t, a.add(uint64(len(payload)), []byte{1}) || a.add(math.MaxUint64, []byte{1}), "a piece past the end")
		assert.True(t, add(order[len(order)-1]))
		assert.True(t, a.complete() && bytes.Equal(payload, a.payload))
	}
}
