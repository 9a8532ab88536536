package delivery

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wire"
)

const maxReason = 4096

// deadLetter gives up the records of settled jobs.
func (sub *Subscription) deadLetter(b *bundle, records [][]byte, attempts int, cause error) {
	e := sub.engine
	e.Logger.Error("colony: a message became a dead letter", "content_type", sub.contentType, "attempts", attempts, "error", cause)
	e.DeadLettered(sub.contentType, len(records))

	body := encodeDeadLetters(wire.Bundle{Header: b.Header, Records: records}, attempts, fmt.Sprint(cause), e.Broker.MaxMessage())
	(&replacement{parent: b, jobs: len(records), dest: e.deadLetterDest(sub.contentType), body: body}).publish()
}

func (e *Engine) deadLetterDest(contentType string) outbox.Dest {
	return outbox.Dest{ContentType: names.DeadLetters(e.Self.Name, contentType)}
}

// encodeDeadLetters returns a bundle as dead letters. It cuts the reason so that
// the result has at most limit bytes.
func encodeDeadLetters(b wire.Bundle, attempts int, reason string, limit int) []byte {
	b.Header = wire.Header{Scope: b.Scope, Token: b.Token, Name: b.Name, ID: b.ID, ContentType: b.ContentType, Failures: attempts}
	room := min(limit-len(b.Encode())-wire.Headroom/4, maxReason)
	b.Reason = cmp.Or(strings.ToValidUTF8(reason[:min(len(reason), max(room, 0))], ""), "unknown")
	body := b.Encode()
	if plain := new(wire.Envelope); b.Token == 0 && len(body) > limit && plain.Decode(b.Records[0]) == nil {
		return wire.Copy(plain.Payload) // a plain message at the size limit stays whole, but gets no reason
	}
	return body
}

// abandon disposes of messages that only this instance could handle, and whose
// handler is gone. The callers of requests are told. Direct events, and events
// that have failed, become dead letters. Other multicast events do not, because
// they are for live subscribers only.
func (e *Engine) abandon(b *wire.Bundle) {
	events := wire.Bundle{Header: b.Header}
	for _, record := range b.Records {
		var envelope wire.Envelope
		if envelope.Decode(record) == nil && envelope.Ask != 0 {
			e.Outbox.Notify(b.Token, &wire.Envelope{Answer: envelope.Ask, Step: wire.Lost})
		} else if b.Scope == wire.ToInstance || b.Attempts > 0 {
			events.Records = append(events.Records, record)
		}
	}
	if n := len(events.Records); n > 0 {
		reason := names.Describe(e.Self.Name, e.Self.ID) + " stopped handling the content type"
		body := encodeDeadLetters(events, b.Attempts, reason, e.Broker.MaxMessage())
		e.Outbox.Republish(e.Timeout, e.deadLetterDest(b.ContentType), body, time.Time{}, abandoned{e, b.ContentType, n})
	}
}

// abandoned logs what has become of abandoned events.
type abandoned struct {
	engine      *Engine
	contentType string
	count       int
}

func (a abandoned) Published(_ uint64, err error) {
	log := a.engine.Logger.With("content_type", a.contentType, "count", a.count)
	if err != nil {
		log.Error("colony: messages for this instance outlived their handler, and are lost", "error", err)
		return
	}
	log.Error("colony: messages for this instance outlived their handler, and became dead letters")
	a.engine.DeadLettered(a.contentType, a.count)
}
