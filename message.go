package colony

import (
	"cmp"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/rpc"
	"github.com/colonymq/colony/internal/wire"
)

// A Message is an event, a request or a response. To send one, only ContentType
// must be set. colony copies what it sends, and a receiver owns what it gets.
type Message struct {
	// FromName is the sending service. It is empty for a plain NSQ message.
	FromName string
	Payload  []byte
	// Time is when the message was made.
	Time time.Time
	// ContentType decides who gets the message.
	ContentType string
	// MessageID is unique across restarts and stays the same across retries. A
	// sender may set its own. A response carries that of its request.
	MessageID string
	// Topic is the NSQ topic on which the message travels, and ResponseTopic the
	// one on which its sender gets responses. Setting them has no effect.
	Topic         string
	ResponseTopic string

	// FromID is the sending instance.
	FromID string
	// ToName narrows the message to one service and, with it, ToID to one
	// instance of that service.
	ToName, ToID string
	Header       map[string]string
	// NotBefore delays delivery until the receiver's clock shows that time.
	NotBefore time.Time
	// Attempt is 1 on the first delivery. On a response, it is the attempt of the
	// request that made it.
	Attempt int

	// CacheKey and CacheTTL make a request a cached query: for CacheTTL, the
	// answering service gives its first successful response to every request
	// with this content type and key, from any caller, without running the
	// handler. The key must contain all that the answer depends on, such as the
	// user.
	CacheKey string
	CacheTTL time.Duration
	// CacheHit says that a response came from the cache.
	CacheHit bool

	// Err says, on a response, why the responder failed, or that it was lost or is paused.
	Err error

	asked   *rpc.Responder // of a received request: where its responses go
	answers *rpc.Responder // of a message made by NewResponse
}

// NewMessage returns a message from this instance, with a new MessageID.
func (s *Service) NewMessage(contentType string, payload []byte) Message {
	return Message{
		FromName: s.Name, FromID: s.ID,
		Payload: payload, Time: time.Now(), ContentType: contentType, MessageID: s.ids.Next(),
		Topic: s.topics.Topic(contentType), ResponseTopic: s.inbox,
	}
}

// NewResponse returns a response to m, which reaches only the instance that
// sent m, whatever the content type. Send it like any other message. If m was
// not a request, sending the response does nothing.
func (s *Service) NewResponse(m Message, contentType string, payload []byte) Message {
	answers := m.asked
	if answers == nil {
		answers = new(rpc.Responder)
	}
	return Message{
		FromName: s.Name, FromID: s.ID,
		Payload: payload, Time: time.Now(), ContentType: contentType, MessageID: m.MessageID,
		Topic: m.ResponseTopic, ResponseTopic: s.inbox,
		answers: answers,
	}
}

// check finds the mistakes that make a message unfit to send.
func (m *Message) check() error {
	switch {
	case m.ContentType == "":
		return errNoContentType
	case m.answers != nil && !m.NotBefore.IsZero():
		return errors.New("a response cannot have NotBefore")
	case m.answers == nil && m.ToID != "" && m.ToName == "":
		return fmt.Errorf("ToID %q needs ToName, since IDs are unique only within a service", m.ToID)
	case m.Header[HeaderReason] != "" && names.IsDeadLetters(m.ContentType):
		return errors.New("this dead letter would come straight back; to replay it, set its first ContentType, and ToName to the service that failed")
	}
	return nil
}

// fill puts what travels of a message into an empty envelope, with an ID and a
// time if the message has none.
func (s *Service) fill(e *wire.Envelope, m *Message) {
	e.ID, e.Time, e.NotBefore, e.Header, e.Payload = m.MessageID, wire.Nanos(m.Time), wire.Nanos(m.NotBefore), m.Header, m.Payload
	if e.ID == "" {
		e.ID = s.ids.Next()
	}
	if e.Time == 0 {
		e.Time = time.Now().UnixNano()
	}
}

func (m *Message) address() outbox.Address {
	return outbox.Address{ContentType: m.ContentType, Service: m.ToName, ID: m.ToID}
}

// receive puts a delivery into an empty message. asked is nil for an event.
func (s *Service) receive(m *Message, d *delivery.Delivery, asked *rpc.Responder) {
	m.Payload = wire.Copy(d.Payload)
	s.describe(m, d, asked)
}

// describe is receive for all but the payload.
func (s *Service) describe(m *Message, d *delivery.Delivery, asked *rpc.Responder) {
	m.FromName, m.FromID, m.ResponseTopic, m.Topic = d.From.Name, d.From.ID, d.From.Inbox, d.Topic
	m.ContentType, m.MessageID, m.Header = d.ContentType, d.ID, d.Header
	m.Time, m.NotBefore, m.Attempt = wire.Time(d.Time), wire.Time(d.NotBefore), d.Attempt
	m.CacheKey, m.CacheTTL, m.asked = d.CacheKey, time.Duration(d.CacheTTL), asked
	if d.Scope != wire.ToAll {
		m.ToName = s.Name
	}
	if d.Scope == wire.ToInstance {
		m.ToID = s.ID
	}
	if d.Reason != "" {
		if m.Header == nil {
			m.Header = map[string]string{}
		}
		m.Header[HeaderReason], m.Header[HeaderAttempts] = d.Reason, strconv.Itoa(d.Failures)
	}
}

// response returns the message of a response to the request with the given
// content type and ID.
func (s *Service) response(r *rpc.Response, contentType, id string) (m Message) {
	m = Message{
		FromName: r.From.Name, FromID: r.From.ID, Payload: r.Payload, Time: wire.Time(r.Time), Header: r.Header,
		ContentType: cmp.Or(r.ContentType, contentType), MessageID: cmp.Or(r.MessageID, id), Attempt: max(r.Attempt, 1),
		Topic: s.inbox, ResponseTopic: r.From.Inbox, CacheHit: r.CacheHit, Err: r.Err, asked: r.Asked,
	}
	if f, ok := r.Err.(*rpc.Failure); ok { //nolint:errorlint // it is never wrapped
		m.Err = fmt.Errorf("%s: %w", names.Describe(m.FromName, m.FromID), &Error{f.Code, f.Text})
	}
	return m
}
