package colony

import (
	"context"
	"time"

	"github.com/colonymq/colony/internal/wire"
)

// Request sends a request and returns once an nsqd has accepted it. h reads the
// responses on a goroutine of its own; its error is logged. The request is
// published whether or not anyone listens yet, and does not expire.
//
// If all responders use Handle, the channel closes when they have finished. One
// that uses Consume may answer any number of times, so then it closes after
// Config.Timeout of silence. A responder's failure or loss arrives as a Message
// with Err set.
//
// A response may itself be sent with Request, to carry on a conversation.
func (s *Service) Request(m Message, h Handler) (err error) {
	if h == nil {
		return s.failure("request", m.ContentType, errNilHandler)
	}
	if s.observer != nil {
		_, end := s.beginSending(context.Background(), Requesting, &m)
		defer func() { end(err) }()
	}
	st, l, batch, err := s.ask(context.Background(), &m, Requesting)
	if err == nil && batch != nil {
		if err = m.outcome(batch.Wait(l)); err != nil {
			st.close()
		}
	}
	if err != nil {
		return s.failure("request", m.ContentType, err)
	}
	s.readers.Go(func() {
		defer st.close()
		if err := s.read(h, st.channel.responses); err != nil {
			s.log.Error("colony: a response handler failed", "content_type", st.contentType, "error", err)
		}
	})
	return nil
}

func (s *Service) read(h Handler, messages <-chan Message) (err error) {
	defer s.recovered(&err)
	return h(messages)
}

// A channel is the part of a stream that feeds the Handler of a Request. It has
// room for one response from each responder, and needs a goroutine only while
// the Handler is further behind than that.
type channel struct {
	responses  chan Message
	closed     bool
	relaying   chan struct{} // not nil while relay runs; closed to stop it
	quietSince time.Time     // zero if there has been news since the last sweep
	notBefore  time.Time
}

// push moves what it can to the channel. The caller holds the lock.
func (st *stream) push() {
	c := st.channel
	c.quietSince = time.Time{}
	if c.relaying != nil || c.closed {
		return
	}
	for st.head < len(st.items) {
		if st.items[st.head].step == wire.Pause || len(c.responses) == cap(c.responses) {
			c.relaying = make(chan struct{})
			st.all.s.readers.Go(st.relay)
			return
		}
		var next Message
		st.pop(&next)
		c.responses <- next
	}
	if st.over {
		c.closed = true
		close(c.responses)
	}
}

// relay waits for the Handler until it has caught up, or has gone.
func (st *stream) relay() {
	st.mu.Lock()
	defer st.mu.Unlock()
	c := st.channel
	for stop := c.relaying; st.head < len(st.items); {
		var next Message
		if st.pop(&next) == worthless {
			continue
		}
		st.mu.Unlock()
		taken := false
		select {
		case c.responses <- next:
			taken = true
		case <-stop:
		case <-st.all.s.working.Done():
		}
		st.mu.Lock()
		if !taken {
			st.discard()
		}
	}
	c.relaying = nil
	st.push()
	if !st.open {
		st.release()
	}
}

// checkSilence ends the stream of a Request that has had no news for too long.
func (st *stream) checkSilence(limit time.Duration, now time.Time) {
	c := st.channel
	if c.quietSince.IsZero() || c.relaying != nil || now.Before(c.notBefore) {
		c.quietSince = now
	}
	if now.Sub(c.quietSince) < limit {
		return
	}
	for i, src := range st.sources {
		if !src.done && (!src.endless || len(src.early) > 0) {
			st.lose(i, "had not finished after "+limit.String()+" of silence")
		}
	}
	st.end(nil)
}
