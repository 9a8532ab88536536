package delivery

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wire"
)

const (
	maxReason = 4096
	// maxMerged bounds the size of the dead letters that abandon puts in one bundle.
	maxMerged = 256 << 10
)

// deadLetter gives up settled jobs, with the records that are to stand for them.
func (sub *Subscription) deadLetter(jobs []*Job, records [][]byte, attempts int, cause error) {
	e := sub.engine
	e.Logger.Error("colony: a message became a dead letter", "content_type", sub.contentType, "attempts", attempts, "error", cause)
	e.DeadLettered(sub.contentType, len(records))

	body := e.encodeDeadLetters(wire.Bundle{Header: jobs[0].bundle.Header, Records: records}, attempts, cause)
	(&replacement{jobs: jobs, outcome: finished, dest: e.deadLetterDest(sub.contentType), body: body}).publish()
}

func (e *Engine) deadLetterDest(contentType string) outbox.Dest {
	return outbox.Dest{ContentType: names.DeadLetters(e.Self.Name, contentType)}
}

// encodeDeadLetters returns a bundle as dead letters. It cuts the reason so that
// nsqd accepts the result.
func (e *Engine) encodeDeadLetters(b wire.Bundle, attempts int, cause error) []byte {
	b.Header = wire.Header{Scope: b.Scope, Token: b.Token, Name: b.Name, ID: b.ID, ContentType: b.ContentType, Failures: attempts}
	b.Numbers = e.letters.Next(len(b.Records))
	limit, reason := e.Broker.MaxMessage(), fmt.Sprint(cause)
	room := min(limit-len(b.Encode())-wire.Headroom/4, maxReason)
	b.Reason = cmp.Or(strings.ToValidUTF8(reason[:min(len(reason), max(room, 0))], ""), "unknown")
	body := b.Encode()
	if plain := new(wire.Envelope); b.Token == 0 && len(body) > limit && plain.Decode(b.Records[0]) == nil {
		return wire.Copy(plain.Payload) // a plain message at the size limit stays whole, but gets no reason
	}
	return body
}

func (e *Engine) stoppedHandling() error {
	return errors.New(names.Describe(e.Self.Name, e.Self.ID) + " stopped handling the content type")
}

// abandon disposes of messages that only this instance could handle. The callers of
// requests are told, and events become dead letters, in as few bundles as it can.
func (e *Engine) abandon(contentType string, list []stored, cause error) {
	var events wire.Bundle
	size, room := 0, min(e.Broker.MaxMessage()/2, maxMerged)
	flush := func() {
		if n := len(events.Records); n > 0 {
			(&abandoned{e, contentType, n, e.encodeDeadLetters(events, events.Attempts, cause)}).publish()
		}
	}
	for _, s := range list {
		b, _ := wire.Decode(s.body) // it has been encoded here
		if size += len(s.body); size > room || b.Token != events.Token || b.Scope != events.Scope || b.Attempts != events.Attempts || len(events.Records) == 0 {
			flush()
			events, size = wire.Bundle{Header: b.Header}, len(s.body)
		}
		for _, record := range b.Records {
			var envelope wire.Envelope
			if envelope.Decode(record) == nil && envelope.Ask != 0 {
				e.Outbox.Notify(wire.Replies, b.Token, &wire.Envelope{Answer: envelope.Ask, Step: wire.Lost})
			} else {
				events.Records = append(events.Records, record)
			}
		}
	}
	flush()
}

// abandoned is a bundle of abandoned events on its way to the dead letters.
type abandoned struct {
	engine      *Engine
	contentType string
	count       int
	body        []byte
}

func (a *abandoned) publish() {
	a.engine.Outbox.Republish(a.engine.Timeout, a.engine.deadLetterDest(a.contentType), a.body, time.Time{}, a)
}

// Published implements outbox.Listener.
func (a *abandoned) Published(_ uint64, err error) {
	switch log := a.engine.Logger.With("content_type", a.contentType, "count", a.count); {
	case err == nil:
		log.Error("colony: messages for this instance outlived their handler, and became dead letters")
		a.engine.DeadLettered(a.contentType, a.count)
	case a.engine.mayRepeat(err):
		a.publish()
	default:
		log.Error("colony: messages for this instance outlived their handler, and are lost", "error", err)
		a.engine.Dropped(a.contentType, a.count)
	}
}
