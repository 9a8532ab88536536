package backlog

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony/internal/broker"
)

func TestBundlesOfDifferentSizesGetSpansOfTheirOwnUpToALimit(t *testing.T) {
	r, m := NewReporter(nil, broker.Config{}), &Meter{Topic: "t"}
	add := func(sizes ...int) {
		for _, size := range sizes {
			r.Add(m, nil, []broker.Message{{Envelopes: size}})
		}
	}
	add(1, 1, 999, 1000, 700, 2)
	var got [][2]int
	r.readCounters()
	for _, s := range r.unsent[place{nil, "t"}] {
		got = append(got, [2]int{s.Messages, s.Events})
	}
	assert.Equal(t, [][2]int{{2, 2}, {3, 2699}, {1, 2}}, got)

	for range 1000 {
		add(1, 1000)
	}
	r.readCounters()
	all := r.unsent[place{nil, "t"}][len(got):]
	assert.Len(t, all, maxSplits+1)
	assert.Equal(t, 1001000, all.latest(2000).Events)
}
