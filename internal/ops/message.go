package ops

import (
	"cmp"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/wire"
)

// A Message is one event or request, as found in NSQ.
type Message struct {
	ID               string
	Time             time.Time
	FromName, FromID string // empty for a plain NSQ message
	Header           map[string]string
	Payload          []byte
	Request          bool
	// Attempt is what the next handler of the message sees as Message.Attempt.
	Attempt int
	// Err says why the message cannot be read. Payload then has its bytes.
	Err error

	// Reason and Attempts are set for a dead letter, unless it was too large to be
	// wrapped in a bundle.
	Reason   string
	Attempts int
	// Died is when a dead letter became one. If its header does not say, it is when nsqd got it.
	Died time.Time
}

// unpack returns the events and requests in an NSQ message. A plain NSQ message, or
// a bundle that cannot be decoded, becomes one Message with the whole body as its
// payload.
func unpack(m *nsq.Message) []Message {
	id, arrived := wire.PlainID(m.ID, m.Timestamp), time.Unix(0, m.Timestamp)
	whole := Message{ID: id, Time: arrived, Payload: m.Body, Attempt: 1, Died: arrived}
	if !wire.IsBundle(m.Body) {
		return []Message{whole}
	}
	b, err := wire.Decode(m.Body)
	if err != nil {
		whole.Err = err
		return []Message{whole}
	}
	messages := make([]Message, len(b.Records))
	for i, record := range b.Records {
		var e wire.Envelope
		err := e.Decode(record)
		if err != nil {
			e = wire.Envelope{Payload: record}
		}
		if e.Time == 0 {
			e.Time = m.Timestamp
		}
		messages[i] = Message{
			ID: cmp.Or(e.ID, id), Time: wire.Time(e.Time), FromName: b.Name, FromID: b.ID, Header: e.Header, Payload: e.Payload,
			Request: e.Ask != 0, Attempt: b.Attempts + b.Crashes + 1, Err: err,
			Reason: b.Reason, Attempts: b.Failures, Died: wire.Time(cmp.Or(b.Died, m.Timestamp)),
		}
	}
	return messages
}
