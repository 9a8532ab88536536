package colony

import (
	"errors"
	"fmt"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// A direct message that cannot be taken yet goes back to nsqd for a moment,
	// so that the responses behind it keep flowing.
	directDelay = 250 * time.Millisecond
	// orphanAttempts is how often that happens while there is no handler, as
	// between two calls of Consume.
	orphanAttempts = 40
)

var errLater = errors.New("its handler is busy or not there")

// openInbox subscribes to this instance's response topic. Nothing there waits
// for a handler, so the whole RDY count is always on offer.
func (s *Service) openInbox() {
	s.inbox = s.cluster.Subscribe(broker.Feed{
		Topic: s.labels.inbox, Channel: names.Own(s.Name, s.token), Ready: 2048, Essential: true,
		Receive: func(link *broker.Link, m *nsq.Message) {
			switch err := s.HandleMessage(m); {
			case err == nil && wire.KindOf(m.Body) == wire.Replies:
				link.Recycle(m) // responses have been copied out
			case errors.Is(err, errLater):
				m.RequeueWithoutBackoff(directDelay)
			case err != nil && !errors.Is(err, ErrClosed):
				s.log.Warn("colony: dropped a message on the response topic", "error", err)
				fallthrough
			default:
				m.Finish()
			}
		},
	})
}

// HandleMessage takes one NSQ message from this instance's response topic, and
// passes on the responses or direct messages in it. The service calls it for
// all that arrives there; programs need not. Like any nsq.Handler it returns
// nil if the message may be finished. It never waits.
func (s *Service) HandleMessage(m *nsq.Message) error {
	return s.failure("receive on", s.labels.inbox, s.handleMessage(m))
}

func (s *Service) handleMessage(m *nsq.Message) error {
	switch {
	case s.invalid != nil:
		return s.invalid
	case m == nil:
		return errors.New("the message is nil")
	case !wire.IsBundle(m.Body):
		return errors.New("a plain NSQ message names neither a request nor a content type")
	}
	select {
	case <-s.closed:
		return ErrClosed
	default:
	}
	b, err := wire.Decode(m.Body)
	if err != nil {
		return err
	}
	var via *broker.Node
	if link, ok := m.Delegate.(*broker.Link); ok {
		via = link.Node
	}

	switch {
	case b.Kind == wire.Replies:
		return s.receiveReplies(&b, via)
	case b.Kind == wire.Messages:
		return s.receiveDirect(&intake.Parcel{Bundle: b, Topic: s.labels.inbox, Size: len(m.Body)}, via, int(m.Attempts))
	case b.Kind == wire.Roster && via != nil:
		s.roster.Receive(via, b)
	case b.Kind == wire.Cache && via != nil:
		s.store.Receive(via, b)
	default:
		return fmt.Errorf("unexpected bundle of kind %d", b.Kind)
	}
	return nil
}

func (s *Service) receiveReplies(b *wire.Bundle, via *broker.Node) error {
	from := intake.OriginOf(&b.Header, via)
	var e wire.Envelope
	for _, record := range b.Records {
		if err := e.Decode(record); err != nil {
			return err
		}
		switch e.Step {
		case wire.Resume, wire.Stop:
			s.resume(&e)
		case wire.Busy:
			s.outbox.Hold(outbox.Dest{ContentType: e.ContentType, Service: b.Name, Instance: b.Token}, 3*directDelay)
		default:
			s.streams.deliver(from, &e)
		}
	}
	return nil
}

// signal sends flow control to an instance without waiting. If it is lost, its
// cause will come up again.
func (s *Service) signal(to uint64, e *wire.Envelope) {
	_, _ = s.outbox.Add(wait.Instant(time.Second), outbox.Dest{Kind: wire.Replies, Instance: to}, e, outbox.Notice{})
}

// receiveDirect takes messages that only this instance can handle. nsqd need
// not hold them meanwhile: they would not outlive the instance there either.
func (s *Service) receiveDirect(p *intake.Parcel, via *broker.Node, attempts int) error {
	s.mu.RLock()
	sub := s.subs[p.ContentType]
	s.mu.RUnlock()
	switch {
	case sub != nil && sub.ctx.Err() == nil && !sub.queue.Full():
		sub.put(p, via)
	case s.accepting.Err() == nil && (sub != nil || attempts < orphanAttempts):
		if !p.Requeued {
			// An ephemeral channel drops what does not fit, so the sender must wait.
			s.signal(p.Token, &wire.Envelope{Step: wire.Busy, ContentType: p.ContentType})
		}
		s.deferredAt.Store(time.Now().UnixNano())
		return errLater
	default:
		s.orphan(&p.Header, p.Records)
	}
	return nil
}
