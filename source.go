package colony

import (
	"fmt"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wire"
)

// gapTimeout is how long a missing response may take once a later one is here.
// It covers a publisher's failover to another nsqd.
const gapTimeout = 5 * time.Second

// A source is one responder: an instance or, if shared, a service.
type source struct {
	name, id string
	token    uint64 // of a shared source: 0 until one of its replicas answers
	shared   bool
	endless  bool
	done     bool

	next     uint64          // the Seq that is due
	early    map[uint64]item // replies that overtook it
	gapSince int64           // when a sweep first found it missing, in Unix nanoseconds
	unread   int             // in units of credit

	// The node by which its last streamed response came, and its attachment then.
	via        *broker.Node
	attachment uint64
}

// expect adds a source for each responder that will get m.
func (st *stream) expect(v *roster.View, m *Message) error {
	switch {
	case m.answers != nil && m.answers.s == nil:
		// The response to an event goes nowhere, so nothing can come back.
		st.over = true
	case m.answers != nil:
		to := m.answers.to
		st.sources = append(st.sources, source{name: to.Name, id: to.ID, token: to.Token, endless: true})
	case m.ToID != "":
		to, sub, err := m.addressee(v)
		if err != nil {
			return err
		}
		st.sources = append(st.sources, source{name: to.Name, id: to.ID, token: to.Token, endless: sub.Endless})
	default:
		for _, c := range v.Consumers(m.ContentType) {
			switch first := c.Members[0]; {
			case m.ToName != "" && m.ToName != first.Name:
			case c.Shared:
				st.sources = append(st.sources, source{name: first.Name, shared: true, endless: c.Endless})
			default:
				st.sources = append(st.sources, source{name: first.Name, id: first.ID, token: first.Token, endless: c.Endless})
			}
		}
	}
	switch {
	case len(st.sources) > 0 || st.ofRequest:
		return nil
	case m.ToName != "":
		return fmt.Errorf("%w in service %q", ErrNoResponders, m.ToName)
	}
	return ErrNoResponders
}

// sourceOf returns the index of a reply's source, or -1 if the reply is not
// wanted. A responder that came after the request is added.
func (st *stream) sourceOf(from *intake.Origin, e *wire.Envelope) int {
	i := 0
	for ; i < len(st.sources); i++ {
		if src := &st.sources[i]; src.shared == e.Shared && (src.token == from.Token || src.shared && src.name == from.Name) {
			break
		}
	}
	if i == len(st.sources) {
		st.sources = append(st.sources, source{name: from.Name, shared: e.Shared})
	}
	src := &st.sources[i]
	if src.token == 0 {
		src.token, src.id = from.Token, from.ID
	}
	// If a request ran twice, the replica that answered first has the word.
	if st.over || src.done || src.token != from.Token {
		return -1
	}
	src.endless = e.Endless
	if (e.Step == wire.More || e.Step == wire.Pause) && !e.Endless && from.Via != nil {
		src.via, src.attachment = from.Via, from.Via.Attachment()
	}
	return i
}

func (st *stream) finish(src *source) {
	src.done, src.early = true, nil
	for i := range st.sources {
		if !st.sources[i].done {
			return
		}
	}
	st.over = true
}

// lose ends a source with ErrResponderLost.
func (st *stream) lose(i int, why string) {
	src := &st.sources[i]
	st.items = append(st.items, item{
		from: &intake.Origin{Name: src.name, ID: src.id}, time: time.Now().UnixNano(), source: i, step: wire.Failed, worth: loss,
		rare: &rareFields{err: fmt.Errorf("%w: %s %s", ErrResponderLost, who(src.name, src.id), why)},
	})
	st.finish(src)
	st.wake()
}

// missing reports whether a response has been missing for too long. No later one
// shows the loss of a stream's end, so silence after a broken connection counts.
func (src *source) missing(now time.Time) bool {
	if len(src.early) == 0 && (src.via == nil || src.via.Attachment() == src.attachment) {
		src.gapSince = 0
		return false
	}
	if src.gapSince == 0 {
		src.gapSince = now.UnixNano()
	}
	return now.Sub(wire.Time(src.gapSince)) > gapTimeout
}

// checkSources ends those that will never finish.
func (st *stream) checkSources(r *roster.Roster, now time.Time) {
	r.Hurry()
	v := r.View()
	for i := 0; i < len(st.sources) && !st.over; i++ {
		switch src := &st.sources[i]; {
		case src.done:
		case src.missing(now):
			st.lose(i, "sent a response that never arrived, or fell silent when a connection broke")
		case src.token == 0:
			// The request waits in the service's channel. Without a deadline it
			// can wait for a replica that has yet to start.
			if !st.ofRequest && !v.MayAnswer(src.name, st.contentType) {
				st.lose(i, "has no replica left")
			}
		case v.Knows(src.token):
		case !r.SaidGoodbye(src.token):
			st.lose(i, "died")
		case src.next == 0 && len(st.sources) > 1, src.next > 0 && src.endless:
			// It left before the request reached it, or after it had answered.
			st.finish(src)
			st.wake()
		default:
			st.lose(i, "left before it had finished")
		}
	}
}

func who(name, id string) string {
	if id == "" {
		return fmt.Sprintf("service %q", name)
	}
	return fmt.Sprintf("instance %q of %q", id, name)
}
