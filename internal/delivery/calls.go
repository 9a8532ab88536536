package delivery

import (
	"bytes"
	"slices"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wire"
)

// A part is the calls of one content type, in a bundle with those of others.
type part struct {
	contentType []byte
	records     [][]byte
	numbers     numbers.Set
	size        int
}

// ReceiveCalls takes a bundle of calls that their caller has sent straight to this
// replica. They still belong to the service, and can be handed back. nsqd does not
// hold them, because their caller sends them again if this replica goes. frame is the
// pooled buffer that the bundle is in, or nil.
func (e *Engine) ReceiveCalls(via *broker.Node, calls wire.Bundle, frame []byte) error {
	parts, err := split(&calls, make([]part, 0, 8))
	if err != nil {
		return err
	}
	h, now := calls.Header, time.Now()
	from, held := OriginOf(&h, via), !h.Doubtful && e.Ledger.Take(h.Numbers)
	h.Kind = wire.Messages
	e.Cork.Woke() // holds the first response back until the last part is queued
	defer e.Cork.Ran()
	bundles, sharing := make([]bundle, len(parts)), new(atomic.Int32)
	sharing.Store(int32(len(parts))) // a part that is forwarded leaves the frame to the garbage collector
	for i, p := range parts {
		b := &bundles[i]
		b.Header, b.Records, b.Numbers.Set = h, p.records, p.numbers
		e.mu.RLock()
		b.sub = e.subs[string(p.contentType)]
		e.mu.RUnlock()
		if !held || b.sub == nil || b.sub.workers() == 0 {
			e.forward(string(p.contentType), b.Bundle, held)
			continue
		}
		b.ContentType, b.from, b.topic, b.arrived, b.size = b.sub.contentType, from, b.sub.topicOf(h.Scope), now, p.size
		b.call, b.tracked, b.frame, b.parts = true, true, frame, sharing
		b.sub.queue.put(b)
	}
	return nil
}

// split appends the parts of a bundle of calls. It takes over the bundle's Records.
func split(calls *wire.Bundle, parts []part) ([]part, error) {
	if len(calls.Numbers.Set) != 1 {
		return nil, wire.ErrCorrupt
	}
	at := 0
	for i, record := range calls.Records {
		contentType, envelope, err := wire.SplitCall(record)
		if err != nil {
			return nil, err
		}
		if at == len(parts) || !bytes.Equal(parts[at].contentType, contentType) {
			if at = slices.IndexFunc(parts, func(p part) bool { return bytes.Equal(p.contentType, contentType) }); at < 0 {
				at, parts = len(parts), append(parts, part{contentType: contentType})
			}
		}
		p, n := &parts[at], calls.Numbers.Set[0].First+uint64(i)
		switch calls.Records[i] = envelope; {
		case len(p.records) == 0:
			p.records, p.numbers = calls.Records[i:i+1:i+1], numbers.Set{{First: n, End: n + 1}}
		case len(p.numbers) == 1 && p.numbers[0].End == n: // a run of one type needs no copy
			p.records = calls.Records[i-len(p.records) : i+1 : i+1]
			p.numbers[0].End++
		default:
			p.records = append(p.records, envelope)
			p.numbers.Add(numbers.Range{First: n, End: n + 1})
		}
		p.size += len(record)
	}
	return parts, nil
}

// forward leaves calls to the service's channel, where they can wait and be claimed.
func (e *Engine) forward(contentType string, b wire.Bundle, held bool) {
	if held {
		e.Ledger.Release(b.Numbers)
	}
	b.ContentType, b.Requeued, b.Doubtful = contentType, true, !held
	dest := outbox.Dest{ContentType: contentType, Service: e.Self.Name}
	e.Outbox.Republish(e.Timeout, dest, b.Encode(), time.Time{}, listenerFunc(func(error) {})) // after a failure their caller repeats them
}

// workers returns how many calls the subscription can start at once, or 0 if they are
// not to come straight to it.
func (sub *Subscription) workers() int {
	if sub.options.Broadcast || sub.handler.Reader != nil || sub.deadLetters {
		return 0
	}
	return sub.options.Concurrency
}
