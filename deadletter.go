package colony

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wire"
)

// The keys that a dead letter has in its Header, beside those of the message.
const (
	// HeaderReason holds the last error, cut to 4 KiB or to what nsqd has room for.
	HeaderReason = "Colony-Reason"
	// HeaderAttempts holds the number of attempts, in decimal.
	HeaderAttempts = "Colony-Attempts"
)

const maxReason = 4096

// DeadLetters returns the content type under which the messages of a content
// type wait that a service has given up on. Read it with Handle or Consume, from
// any service; all readers share one queue. Each message has its payload,
// sender, ID, time and header, plus [HeaderReason] and [HeaderAttempts]. Nothing
// removes a dead letter but reading it. To replay one, publish it with the
// original ContentType, and with ToName set to the service.
func DeadLetters(service, contentType string) string { return names.DeadLetters(service, contentType) }

// deadLetter gives up claimed records. They are released when nsqd has the copy.
func (sub *subscription) deadLetter(p *intake.Parcel, records [][]byte, attempts int, cause error) {
	s := sub.s
	s.log.Error("colony: a message became a dead letter", "content_type", sub.contentType, "attempts", attempts, "error", cause)
	s.count(DeadLettered, sub.contentType, len(records))

	body := s.obituary(p.Header, records, attempts, fmt.Sprint(cause))
	dest := outbox.Dest{ContentType: DeadLetters(s.Name, sub.contentType)}
	s.republish(dest, body, time.Time{}, p, len(records))
}

// obituary returns records as a bundle of dead letters.
func (s *Service) obituary(h wire.Header, records [][]byte, attempts int, reason string) []byte {
	b := wire.Bundle{Records: records, Header: wire.Header{
		Scope: h.Scope, Token: h.Token, Name: h.Name, ID: h.ID, ContentType: h.ContentType, Failures: attempts,
	}}
	room := min(s.cluster.MaxMessage()-len(b.Encode())-wire.Headroom/4, maxReason)
	b.Reason = cmp.Or(strings.ToValidUTF8(reason[:min(len(reason), max(room, 0))], ""), "unknown")
	body := b.Encode()
	if plain := new(wire.Envelope); h.Token == 0 && len(body) > s.cluster.MaxMessage() && plain.Decode(records[0]) == nil {
		return own(plain.Payload) // a plain message at the size limit stays whole, but without a reason
	}
	return body
}

// orphan disposes of records that were for this instance alone, and whose
// handler is gone. The callers of requests are told. Direct events, and events
// that have failed, become dead letters. Other multicast events do not: they
// are for live subscribers only.
func (s *Service) orphan(h *wire.Header, records [][]byte) {
	var events [][]byte
	for _, record := range records {
		var e wire.Envelope
		if e.Decode(record) == nil && e.Ask != 0 {
			s.signal(h.Token, &wire.Envelope{Answer: e.Ask, Step: wire.Lost})
		} else if h.Scope == wire.ToInstance || h.Attempts > 0 {
			events = append(events, record)
		}
	}
	if len(events) > 0 {
		body := s.obituary(*h, events, h.Attempts, who(s.Name, s.ID)+" stopped handling the content type")
		s.outbox.Return(s.timeout.Duration, outbox.Dest{ContentType: DeadLetters(s.Name, h.ContentType)}, body, time.Time{},
			outbox.Notice{Waiter: &orphans{s, h.ContentType}, Tag: uint64(len(events))})
	}
}

// orphans logs what has become of them.
type orphans struct {
	s           *Service
	contentType string
}

func (o *orphans) Published(n uint64, err error) {
	log := o.s.log.With("content_type", o.contentType, "count", n)
	if err != nil {
		log.Error("colony: messages for this instance outlived their handler, and are lost", "error", err)
		return
	}
	log.Error("colony: messages for this instance outlived their handler, and became dead letters")
	o.s.count(DeadLettered, o.contentType, int(n))
}

// explainDeath completes a message that was read from the dead letters.
func (m *Message) explainDeath(h *wire.Header) {
	m.Attempt = h.Attempts + 1
	if h.Reason == "" {
		return
	}
	if m.Header == nil {
		m.Header = map[string]string{}
	}
	m.Header[HeaderReason], m.Header[HeaderAttempts] = h.Reason, strconv.Itoa(h.Failures)
}
