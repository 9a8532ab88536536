package rpc

import (
	"encoding/binary"

	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// maxCredit is the credit with which a response stream starts. It pays for
	// 256 small responses, or for 1 MiB.
	maxCredit  = 256
	creditUnit = 4096
)

// cost returns the credit that a response uses.
func cost(e *wire.Envelope) int { return 1 + sizeOf(e)/creditUnit }

// sizeOf returns the size of a response's payload and header.
func sizeOf(e *wire.Envelope) int {
	size := len(e.Payload)
	if e.Header == nil {
		return size
	}
	for key, value := range e.Header {
		size += len(key) + len(value) + 2*binary.MaxVarintLen32
	}
	return size
}

// A Response is what a caller gets from a responder, or about one.
type Response struct {
	From    *delivery.Origin
	Payload []byte
	Time    int64
	Header  map[string]string
	// ContentType and MessageID are empty if they are those of the request.
	ContentType, MessageID string
	// Err is a *Failure if the responder has failed, or wraps ErrResponderLost or ErrPaused.
	Err error
	// Asked is not nil if the response is a request too.
	Asked    *Responder
	CacheHit bool
	// Attempt is that of the request's run which made the response, or 0 for the first.
	Attempt int

	step    wire.Step
	cost    int32
	peer    int32 // the index of its responder in the collector
	run     uint64
	blocked bool
}

func newResponse(from *delivery.Origin, e *wire.Envelope) Response {
	r := Response{
		From: from, Payload: wire.Copy(e.Payload), Time: e.Time, Header: e.Header,
		ContentType: e.ContentType, MessageID: e.ID, CacheHit: e.CacheHit, Attempt: e.Attempt,
		step: e.Step, cost: int32(cost(e)), run: e.Run, blocked: e.Blocked,
	}
	if e.Step == wire.Failed {
		r.Err = &Failure{e.Code, e.Text}
	}
	return r
}

// A rank orders the responses that a Call could return, from worst to best.
type rank int

const (
	rankNone rank = iota
	rankEmpty
	rankLost
	rankFailure
	rankAnswer
)

func (r *Response) rank() rank {
	_, failed := r.Err.(*Failure) //nolint:errorlint // it is never wrapped
	switch {
	case failed:
		return rankFailure
	case r.Err != nil:
		return rankLost
	case r.step == wire.Last && len(r.Payload) == 0 && r.ContentType == "":
		return rankEmpty
	}
	return rankAnswer
}
