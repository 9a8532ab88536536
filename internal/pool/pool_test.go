package pool

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestABufferFitsAndWastesAtMostAnEighth(t *testing.T) {
	for size := 0; size < 1<<21; size += 1 + size/37 {
		b := Get(size)
		require.Len(t, b, size)
		require.LessOrEqual(t, cap(b), size+size/8)
		Put(b)
	}
}
