package colony

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// gapTimeout is how long a missing response may take once a later one is here.
// It covers a publisher's failover to another nsqd.
const gapTimeout = 5 * time.Second

// A stream collects the responses to one request at a time, for one reader.
type stream struct {
	all  *streams
	bell wait.Bell // wakes the reader of a Call or Gather

	mu sync.Mutex
	id uint64
	exchange
	// Room for the usual case, next to the rest.
	firstSource [1]source
	firstItem   [1]item
}

// An exchange is what a stream knows of its present request.
type exchange struct {
	open    bool
	over    bool   // nothing more will be added
	swept   bool   // it has lived through a sweep
	patient bool   // it is a Request's, which has no deadline
	head    int    // the first unread item
	items   []item // in the order in which they are to be read
	sources []source
	channel *channel // of a Request
	err     error    // what the reader gets after the items

	contentType, messageID string
	deadline               time.Time
}

// A source is one responder: an instance or, if shared, a service.
type source struct {
	name, id string
	token    uint64 // of a shared source: 0 until one of its replicas answers
	shared   bool
	endless  bool
	done     bool

	next     uint64          // the Seq that is due
	early    map[uint64]item // replies that overtook it
	gapSince int64           // in Unix nanoseconds
	unread   int             // in units of credit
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
	case len(st.sources) > 0 || st.patient:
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
	return i
}

// add puts a reply in its place. It reports false for one that came before.
func (st *stream) add(seq uint64, it *item) bool {
	src := &st.sources[it.source]
	switch {
	case seq < src.next:
		return false
	case seq > src.next:
		if src.early == nil {
			src.early = map[uint64]item{}
		}
		if len(src.early) == 0 {
			src.gapSince = time.Now().UnixNano()
		}
		src.early[seq] = *it
		return true
	}
	for st.accept(src, it); len(src.early) > 0 && !src.done; {
		later, ok := src.early[src.next]
		src.gapSince = time.Now().UnixNano()
		if !ok {
			break
		}
		delete(src.early, src.next)
		st.accept(src, &later)
	}
	st.wake()
	return true
}

func (st *stream) accept(src *source, it *item) {
	src.next++
	src.unread += int(it.credit)
	if it.step != wire.Done {
		st.items = append(st.items, *it)
	}
	if it.step != wire.Pause && (it.step != wire.More || src.endless && !st.patient) {
		st.finish(src)
	}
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

// end adds nothing more, and has err follow what is unread.
func (st *stream) end(err error) {
	if !st.over {
		st.over, st.err = true, err
		st.wake()
	}
}

func (st *stream) wake() {
	if st.patient {
		st.push()
	} else {
		st.bell.Ring()
	}
}

// pop takes the next unread item. Getting to a Pause, which is worthless, gives
// its sender new credit.
func (st *stream) pop(into *Message) worth {
	it := st.items[st.head]
	st.items[st.head] = item{}
	st.head++
	if st.head == len(st.items) || st.head >= 2*window {
		st.items, st.head = st.items[:copy(st.items, st.items[st.head:])], 0
	}
	src := &st.sources[it.source]
	src.unread -= int(it.credit)
	if it.step == wire.Pause {
		st.all.s.grant(src.token, it.rare.pause, wire.Resume, window-src.unread)
	} else {
		st.message(&it, into)
	}
	return it.worth
}

// discard drops what is unread, and tells paused responders to stop.
func (st *stream) discard() {
	for i := st.head; i < len(st.items); i++ {
		if it := &st.items[i]; it.step == wire.Pause {
			st.all.s.grant(it.from.Token, it.rare.pause, wire.Stop, 0)
		}
	}
	clear(st.items)
	st.items, st.head, st.over = st.items[:0], 0, true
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

// sweep ends what has run out of time, or will never finish.
func (st *stream) sweep(now time.Time) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if !st.open || st.over {
		return
	}
	if st.swept {
		st.checkSources(st.all.s.roster, now)
	}
	st.swept = true
	if st.patient {
		st.checkSilence(st.all.s.timeout.Duration, now)
	} else if !st.deadline.IsZero() && now.After(st.deadline) {
		st.end(context.DeadlineExceeded)
	}
}

func (st *stream) checkSources(r *roster.Roster, now time.Time) {
	r.Hurry()
	v := r.View()
	for i := 0; i < len(st.sources) && !st.over; i++ {
		switch src := &st.sources[i]; {
		case src.done:
		case len(src.early) > 0 && now.Sub(wire.Time(src.gapSince)) > gapTimeout:
			st.lose(i, "sent a response that never arrived")
		case src.token == 0:
			// The request waits in the service's channel. Without a deadline it
			// can wait for a replica that has yet to start.
			if !st.patient && !v.MayAnswer(src.name, st.contentType) {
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

// next waits for the next response, and reports false at the end of the stream.
func (st *stream) next(ctx context.Context, into *Message) (w worth, more bool, err error) {
	for {
		st.mu.Lock()
		for st.head < len(st.items) {
			if w = st.pop(into); w != worthless {
				st.mu.Unlock()
				return w, true, nil
			}
		}
		over, err := st.over, st.err
		st.mu.Unlock()
		if over {
			return worthless, false, err
		}
		if err := wait.On(ctx).For(st.bell); err != nil {
			return worthless, false, err
		}
	}
}
