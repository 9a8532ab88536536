package rpc

import (
	"time"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

// A transferID names a transfer among those of all responders.
type transferID struct{ responder, id uint64 }

// An assembly is the caller's end of a transfer. It has no lock, clock or I/O of its own.
type assembly struct {
	payload []byte
	filled  numbers.Set // the offsets of the bytes that have come
}

// add takes a piece, in any order and any number of times. It reports whether the
// responder is to hear of it, which is when that frees a slot or ends the transfer.
func (a *assembly) add(offset uint64, piece []byte) (confirm bool) {
	if size := uint64(len(a.payload)); offset > size || uint64(len(piece)) > size-offset {
		return false
	}
	before := a.filled.Len()
	copy(a.payload[offset:], piece)
	a.filled.Add(numbers.Range{First: offset, End: offset + uint64(len(piece))})
	return a.complete() || a.filled.Len()/slotSize > before/slotSize
}

func (a *assembly) complete() bool { return a.filled.Len() == len(a.payload) }

// assemble takes an Offer, a Piece or a Withdraw.
func (ep *Endpoint) assemble(responder uint64, e *wire.Envelope) {
	id, a := transferID{responder, e.Transfer}, (*assembly)(nil)
	confirm, received, wanted := false, 0, false
	if st := ep.streams.lock(e.Answer); st != nil {
		if a = st.assemblies[id]; e.Step == wire.Withdraw || st.done {
			delete(st.assemblies, id)
		} else if a != nil && e.Step == wire.Piece {
			wanted, confirm, received = true, a.add(e.Seq, e.Payload), a.filled.Len()
			st.quietSince = time.Time{}
		} else {
			wanted = e.Step == wire.Offer && e.Seq <= maxPayload
		}
		st.unlock()
	}
	switch {
	case e.Step == wire.Withdraw:
	case !wanted:
		ep.answerTransfer(id, wire.Decline, 0)
	case a == nil:
		// Clearing so much memory would hold up the inbox.
		ask, size := e.Answer, e.Seq
		ep.readers.Go(func() { ep.takeOffer(ask, id, make([]byte, size)) })
	case confirm:
		ep.answerTransfer(id, wire.Confirm, received)
	}
}

// takeOffer gives a stream the memory for a transfer, and lets that begin.
func (ep *Endpoint) takeOffer(ask uint64, id transferID, payload []byte) {
	st := ep.streams.lock(ask)
	if st == nil {
		ep.answerTransfer(id, wire.Decline, 0)
		return
	}
	if st.assemblies == nil {
		st.assemblies = map[transferID]*assembly{}
	}
	st.assemblies[id], st.quietSince = &assembly{payload: payload}, time.Time{}
	st.unlock()
	ep.answerTransfer(id, wire.Confirm, 0)
}

func (ep *Endpoint) answerTransfer(id transferID, step wire.Step, received int) {
	ep.Outbox.Notify(wire.Replies, id.responder, &wire.Envelope{Step: step, Answer: id.id, Seq: uint64(received)})
}

// attach gives a response the payload that has travelled ahead of it. e is the envelope
// that r was made from.
func (c *collector) attach(r *Response, e *wire.Envelope) {
	id := transferID{r.From.Token, e.Transfer}
	a := c.assemblies[id]
	delete(c.assemblies, id)
	if a == nil || !a.complete() {
		r.step, r.Err = wire.Failed, &Failure{Text: "a large response came without its payload"}
		return
	}
	e.Payload = a.payload
	r.Payload, r.cost = a.payload, int32(cost(e))
}
