package numbers

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestACounterStartsAtOneAndLeavesNoGaps(t *testing.T) {
	c := NewCounter()
	first := c.Next(3)

	assert.Equal(t, Set{{1, 4}}, first.Set)
	assert.Equal(t, List{first.Sequence, Set{{4, 6}}}, c.Next(2))
	assert.NotEqual(t, first.Sequence, NewCounter().Next(1).Sequence)
}

func TestConcurrentCallersNeverShareANumber(t *testing.T) {
	c, sets := NewCounter(), make([]Set, 4)
	var callers sync.WaitGroup
	for i := range sets {
		callers.Go(func() {
			for range 500 {
				sets[i].Add(c.Next(2).Set...)
			}
		})
	}
	callers.Wait()

	var all Set
	for _, s := range sets {
		all.Add(s...)
	}
	assert.Equal(t, Set{{1, 4001}}, all)
}

func TestDerivedNumbersDependOnlyOnTheName(t *testing.T) {
	l := Derive([]byte("ant"), 3)

	assert.Equal(t, Set{{1, 4}}, l.Set)
	assert.Equal(t, l, Derive([]byte("ant"), 3))
	assert.NotEqual(t, l.Sequence, Derive([]byte("bee"), 3).Sequence)
	assert.Equal(t, uint64(0xcbf29ce484222325), Derive(nil, 1).Sequence, "replicas of different versions must agree")
}

func TestDerivedAndCountedSequencesNeverMeet(t *testing.T) {
	for i := range 256 {
		require.True(t, Derive([]byte{byte(i), byte(i * 7), 1, 2}, 1).IsDerived())
		require.False(t, NewCounter().Next(1).IsDerived())
	}
}
