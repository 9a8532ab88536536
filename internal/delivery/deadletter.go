package delivery

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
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
	e.Logger.Error("colony: a message became a dead letter",
		"content_type", sub.contentType, "message_id", jobs[0].messageID(), "attempts", attempts, "error", cause)
	e.DeadLettered(sub.contentType, len(records))

	b := jobs[0].bundle
	body := e.encodeDeadLetters(wire.Bundle{Header: b.Header, Records: records}, attempts, cause)
	if b.message == nil {
		e.publishOnlyCopy(sub.contentType, len(records), body, func(bool) { b.conclude(jobs, finished) })
	} else {
		(&replacement{jobs: jobs, outcome: finished, dest: e.deadLetterDest(sub.contentType), body: body}).publish()
	}
}

func (e *Engine) deadLetterDest(contentType string) outbox.Dest {
	return outbox.Dest{ContentType: names.DeadLetters(e.Self.Name, contentType)}
}

// encodeDeadLetters returns a bundle as dead letters. It cuts the reason so that
// nsqd accepts the result.
func (e *Engine) encodeDeadLetters(b wire.Bundle, attempts int, cause error) []byte {
	b.Header = wire.Header{Scope: b.Scope, Token: b.Token, Name: b.Name, ID: b.ID, ContentType: b.ContentType, Failures: attempts}
	b.Numbers, b.Died = e.letters.Next(len(b.Records)), time.Now().UnixNano()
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
	bundles := make([]wire.Bundle, len(list))
	for i, s := range list {
		bundles[i], _ = wire.Decode(s.body) // it has been encoded here
	}
	slices.SortStableFunc(bundles, compareOrigins)

	var events wire.Bundle
	total, size, room := 0, 0, min(e.Broker.MaxMessage()/2, maxMerged)
	flush := func() {
		if n := len(events.Records); n > 0 {
			e.publishOnlyCopy(contentType, n, e.encodeDeadLetters(events, events.Attempts, cause), func(accepted bool) {
				if accepted {
					e.DeadLettered(contentType, n)
				}
			})
			total += n
		}
	}
	for _, b := range bundles {
		for _, record := range b.Records {
			var envelope wire.Envelope
			if envelope.Decode(record) == nil && envelope.Ask != 0 {
				e.Outbox.Notify(wire.Replies, b.Token, &wire.Envelope{Answer: envelope.Ask, Step: wire.Lost})
				continue
			}
			if size += len(record) + 4; size > room || len(events.Records) == 0 || compareOrigins(b, events) != 0 {
				flush()
				events, size = wire.Bundle{Header: b.Header}, len(record)+4
			}
			events.Records = append(events.Records, record)
		}
	}
	if flush(); total > 0 {
		e.Logger.Error("colony: messages for this instance outlived their handler, and became dead letters", "content_type", contentType, "count", total)
	}
}

// compareOrigins returns 0 for bundles whose dead letters can share a header.
func compareOrigins(a, b wire.Bundle) int {
	return cmp.Or(cmp.Compare(a.Token, b.Token), cmp.Compare(a.Scope, b.Scope), cmp.Compare(a.Attempts, b.Attempts))
}

// publishOnlyCopy publishes dead letters that nsqd would not deliver again, and keeps
// trying until the instance shuts down.
func (e *Engine) publishOnlyCopy(contentType string, n int, body []byte, done func(accepted bool)) {
	e.unpublished.Add(1)
	e.Outbox.Republish(e.Timeout, e.deadLetterDest(contentType), body, time.Time{}, listenerFunc(func(err error) {
		defer e.unpublished.Add(-1)
		switch {
		case errors.Is(err, context.DeadlineExceeded) && !e.leaving():
			e.publishOnlyCopy(contentType, n, body, done)
			return
		case err != nil:
			e.Logger.Error("colony: messages for this instance are lost, because their dead letters could not be published",
				"content_type", contentType, "count", n, "error", err)
			e.Dropped(contentType, n)
			if e.leaving() {
				e.lost.Add(int64(n))
			}
		}
		done(err == nil)
	}))
}
