package rpc

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/wire"
)

func ofRun(run uint64, e wire.Envelope) wire.Envelope { e.Run = run; return e }

func TestTwoRunsOfARequestNeverMix(t *testing.T) {
	type sent struct{ token, run, seq uint64 }
	for seed := range uint64(200) {
		var network []sent
		for seq := range uint64(3) {
			network = append(network, sent{1, 1, seq}, sent{1, 2, seq}, sent{2, 1, seq})
		}
		rand.New(rand.NewPCG(seed, 0)).Shuffle(len(network), func(i, j int) { network[i], network[j] = network[j], network[i] })

		c := call(service)
		for _, s := range network {
			e := step(wire.More, s.seq, fmt.Sprint(s))
			if s.seq == 2 {
				e.Step = wire.Last
			}
			c.reply(s.token, shared(ofRun(s.run, e)))
		}
		var want []string
		for seq := range uint64(3) {
			want = append(want, fmt.Sprint(sent{network[0].token, network[0].run, seq}))
		}
		require.Equal(t, want, c.read(), "seed %d", seed)
		require.True(t, c.done, "seed %d", seed)
	}
}

func TestARetriedConsumeRunIsHeardWithItsAttempt(t *testing.T) {
	c, retry := &collector{peers: []peer{service}}, ofRun(2, step(wire.More, 0, "again"))
	retry.Attempt = 2
	for _, e := range []wire.Envelope{ofRun(1, step(wire.More, 0, "first")), retry, retry, ofRun(1, step(wire.More, 1, "late"))} {
		c.reply(1, shared(endless(e)))
	}
	var got []string
	for r := (Response{}); c.pop(&r); {
		got = append(got, fmt.Sprintf("%s %d", r.Payload, r.Attempt))
	}
	assert.Equal(t, []string{"first 0", "again 2", "late 0"}, got)
}

func TestASecondRunIsHeardOnlyFromConsumeAndWithoutADeadline(t *testing.T) {
	for c, consume := range map[*collector]bool{call(service, instance(9)): true, {peers: []peer{service}}: false} {
		for run := range uint64(2) {
			c.reply(1, wire.Envelope{Run: run + 1, Shared: true, Endless: consume, Payload: []byte("a")})
		}
		assert.Equal(t, []string{"a"}, c.read())
	}
}

func TestLostEndsWhicheverRunIsHeard(t *testing.T) {
	c := call(instance(1))
	c.reply(1, ofRun(5, step(wire.More, 0, "a")))
	c.reply(1, wire.Envelope{Step: wire.Lost})
	assert.Equal(t, []string{"a", `responder lost: instance "1" of "app" stopped handling the content type`}, c.read())
	assert.True(t, c.done)
}
