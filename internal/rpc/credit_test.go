package rpc

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// blockedCall returns a call whose responder has used all its credit in run 7.
func blockedCall() *collector {
	c := call(instance(1))
	for seq := range uint64(maxCredit) {
		c.reply(1, wire.Envelope{Run: 7, Seq: seq, Blocked: seq == maxCredit-1})
	}
	return c
}

func TestCreditIsGrantedOnceWhenTheReaderHasReadHalf(t *testing.T) {
	c := blockedCall()
	for range maxCredit / 2 {
		require.Empty(t, c.grants)
		require.True(t, c.pop(new(Response)))
	}
	c.reply(1, wire.Envelope{Run: 7, Seq: maxCredit - 1, Blocked: true})
	c.read()
	assert.Equal(t, []grant{{responder: 1, run: 7, credit: maxCredit / 2}}, c.grants)
}

func TestASlowReaderGrantsWhatRoomItHasAtTheNextCheck(t *testing.T) {
	c := blockedCall()
	c.checkUntil(fakeRoster{live: true}, time.Second)
	require.Empty(t, c.grants)
	require.True(t, c.pop(new(Response)))
	c.checkUntil(fakeRoster{live: true}, time.Second)
	assert.Equal(t, []grant{{responder: 1, run: 7, credit: 1}}, c.grants)
}

func TestABlockedResponderIsStoppedWhenTheReaderLeaves(t *testing.T) {
	for _, seq := range []uint64{0, 1} { // the second has overtaken another
		c := call(instance(1))
		c.reply(1, wire.Envelope{Run: 7, Seq: seq, Blocked: true})
		c.discard()
		assert.Equal(t, []grant{{responder: 1, run: 7}}, c.grants)
	}
}

func TestABlockedRunThatIsNotHeardIsStopped(t *testing.T) {
	c := blockedCall()
	c.reply(1, wire.Envelope{Run: 8})
	c.reply(1, wire.Envelope{Run: 8, Seq: 1, Blocked: true})
	assert.Equal(t, []grant{{responder: 1, run: 8}}, c.grants)
}

func TestAResponderSaysThatItIsBlockedAndObeysTheAnswer(t *testing.T) {
	ep := &Endpoint{Config: Config{Outbox: new(outbox.Outbox)}}
	r := &Responder{endpoint: ep, attempt: 2, credit: 3}
	send := func(size int) (wire.Envelope, error) {
		e := wire.Envelope{Payload: make([]byte, size)}
		_, _, err := r.reserve(wait.On(t.Context()), &e)
		r.sending = false
		return e, err
	}
	answer := func(e wire.Envelope) {
		ep.blocked.add(r.run, r)
		require.NoError(t, ep.Receive(nil, wire.Bundle{Records: [][]byte{e.Record()}}))
	}

	first, err := send(0)
	require.NoError(t, err)
	assert.False(t, first.Blocked)
	assert.NotZero(t, first.Run)
	assert.Equal(t, 2, first.Attempt)
	second, err := send(5 * creditUnit)
	require.NoError(t, err)
	assert.True(t, second.Blocked)
	assert.Equal(t, first.Run, second.Run)

	answer(wire.Envelope{Answer: first.Run, Step: wire.Credit, Seq: 1 << 40})
	assert.Equal(t, maxCredit, r.credit)
	answer(wire.Envelope{Answer: first.Run, Step: wire.Stop})
	require.True(t, r.stopped)
	_, err = send(0)
	assert.ErrorIs(t, err, errReaderGone)
}
