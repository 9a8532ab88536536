package rpc

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony/internal/roster"
)

var threeReplicas = &roster.Consumer{Workers: 4, Members: []*roster.Member{{Token: 1}, {Token: 2}, {Token: 3}}}

func (b *balancer) picks(n int, quick bool, pause time.Duration) (tokens []uint64) {
	for range n {
		tokens = append(tokens, b.pick(threeReplicas, quick, b.lastTime.Add(pause)))
	}
	return tokens
}

func TestSlowOrSparseCallsGoWhereTheFewestAreOpen(t *testing.T) {
	assert.Equal(t, []uint64{1, 2, 3, 1, 2, 3}, new(balancer).picks(6, false, 0))
	b := new(balancer)
	assert.Equal(t, []uint64{1, 2, 3}, b.picks(3, true, burst))
	b.done(2)
	assert.Equal(t, []uint64{2}, b.picks(1, true, burst))
}

func TestABurstOfQuickCallsStaysWithOneReplicaWhileItHasWorkers(t *testing.T) {
	assert.Equal(t, []uint64{1, 1, 1, 1, 2, 2, 2, 2, 3}, new(balancer).picks(9, true, 0))
}

func TestIdleReplicasTakeTurns(t *testing.T) {
	var b balancer
	var tokens []uint64
	for range 4 {
		tokens = append(tokens, b.picks(1, true, 0)...)
		b.done(b.last)
	}
	assert.Equal(t, []uint64{1, 2, 3, 1}, tokens)
	assert.Empty(t, b.load)
}
