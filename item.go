package colony

import (
	"cmp"
	"fmt"

	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/wire"
)

// An item is a reply that waits in a stream. It is a third the size of the
// Message that it becomes, and usually crosses from one core to another.
type item struct {
	from    *intake.Origin
	payload []byte
	time    int64
	rare    *rareFields // nil if all are zero
	source  int
	credit  int32 // what it cost the responder
	step    wire.Step
	worth   worth
	hit     bool
}

// rareFields are those that a handler's plain return does not have.
type rareFields struct {
	contentType, messageID string
	header                 map[string]string
	err                    error
	asked                  *reply // of a response that is a request too
	pause                  uint64 // of a Pause: the ID to answer
}

// worth orders what Call may return.
type worth uint8

const (
	worthless worth = iota // not a response at all
	emptyReturn
	loss
	failure
	answer
)

func newItem(s *Service, from *intake.Origin, e *wire.Envelope) item {
	it := item{from: from, payload: own(e.Payload), time: e.Time, credit: cost(e), step: e.Step, worth: answer, hit: e.CacheHit}
	if e.Step != wire.Last && e.Step != wire.Done || e.ContentType != "" || e.Header != nil {
		it.rare = &rareFields{contentType: e.ContentType, messageID: e.ID, header: e.Header}
	}
	switch {
	case e.Step == wire.Pause:
		it.worth, it.credit, it.rare.pause = worthless, 0, e.Ask
	case e.Step == wire.Failed:
		it.worth, it.rare.err = failure, fmt.Errorf("%s: %w", who(from.Name, from.ID), &Error{e.Code, e.Text})
	case e.Step == wire.Last && len(e.Payload) == 0 && e.ContentType == "":
		it.worth = emptyReturn
	case e.Step == wire.More && e.Ask != 0:
		it.rare.asked = &reply{s: s, to: from, ask: e.Ask, endless: true, credit: window}
	}
	return it
}

// message turns an item of the stream into a response.
func (st *stream) message(it *item, m *Message) {
	*m = Message{
		FromName: it.from.Name, FromID: it.from.ID, Payload: it.payload, Time: wire.Time(it.time),
		ContentType: st.contentType, MessageID: st.messageID, Attempt: 1, CacheHit: it.hit,
		Topic: st.all.s.labels.inbox, ResponseTopic: it.from.Inbox,
	}
	if r := it.rare; r != nil {
		m.ContentType, m.MessageID = cmp.Or(r.contentType, m.ContentType), cmp.Or(r.messageID, m.MessageID)
		m.Header, m.Err, m.asked = r.header, r.err, r.asked
	}
}
