package main

import (
	"bytes"
	"context"
	"sync/atomic"

	"github.com/colonymq/colony"
)

// largeResponses measures calls whose response has so many MiB. Its rate is MiB a second, so two sizes have the
// same rate if the time is in proportion to the size.
func largeResponses(mebibytes int) side {
	return func(t *trial) result {
		call := t.downloader(t.open(client), t.open(server), mebibytes)
		r := t.closedLoop(shared(func(int) error { return call() }))
		r.value *= float64(mebibytes)
		return r
	}
}

// besideLarge measures small calls while large responses travel between the same two instances.
func besideLarge(mebibytes int) side {
	return func(t *trial) result {
		responder, s := colonyResponder(t), t.open(client)
		call := t.downloader(s, responder, mebibytes)
		var stop atomic.Bool
		stopped := make(chan struct{})
		go func() {
			defer close(stopped)
			for !stop.Load() && t.ctx.Err() == nil {
				t.note(call())
			}
		}()
		defer func() { stop.Store(true); <-stopped }()
		return t.calls(func(caller int) roundTrip { return colonyCaller(t, caller, s, responder) })
	}
}

// downloader returns a function that gets one large response, and checks every byte.
func (t *trial) downloader(s, responder *colony.Service, mebibytes int) func() error {
	const contentType = "download"
	// The length of the noise is no multiple of a piece, so a misplaced piece shows.
	payload := bytes.Repeat(noise, mebibytes*MiB/len(noise)+1)[:mebibytes*MiB]
	t.check(responder.Handle(contentType, func(context.Context, colony.Message) ([]byte, error) { return payload, nil }))
	return func() error {
		r, err := s.Call(context.Background(), s.NewMessage(contentType, nil))
		return answered(r.Payload, payload, err)
	}
}
