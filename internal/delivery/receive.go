package delivery

import (
	"errors"
	"fmt"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wire"
)

// laterDelay is how long a bundle from a later release waits before nsqd offers
// it again, perhaps to a replica that can read it.
const laterDelay = 5 * time.Second

// receiver returns the function that takes the NSQ messages of one topic.
func (sub *Subscription) receiver(topic string) func(*broker.Link, *nsq.Message) {
	return func(link *broker.Link, m *nsq.Message) {
		sub.receive(&bundle{sub: sub, link: link, message: m, topic: topic, size: len(m.Body), arrived: time.Now()})
	}
}

func (sub *Subscription) receive(b *bundle) {
	var err error
	m := b.message
	if !wire.IsBundle(m.Body) {
		b.Bundle, b.oversize = wrap(m), b.size+len(sub.contentType) > sub.engine.Broker.MaxMessage()-wire.Headroom
	} else if b.Bundle, err = wire.Decode(m.Body); err == nil && b.Kind != wire.Messages {
		err = fmt.Errorf("%w: kind %d does not belong on this topic", wire.ErrCorrupt, b.Kind)
	}
	switch {
	case errors.Is(err, wire.ErrLater):
		if !sub.sawLater.Swap(true) {
			sub.engine.Logger.Warn("colony: leaving messages in NSQ for a later release", "content_type", sub.contentType, "error", err)
		}
		m.RequeueWithoutBackoff(laterDelay)
		return
	case err != nil && sub.deadLetters: // a corrupt bundle that was too large to be wrapped
		b.Bundle, b.oversize = wrap(m), true
	case err != nil:
		b.Bundle = wrap(m)
		sub.queue.divert(b, func(jobs []*Job) { sub.deadLetter(jobs, b.Records, 1, err) })
		return
	}

	switch b.from = OriginOf(&b.Header, b.link.Node); {
	case len(b.Records) == 0:
		m.Finish()
	case sub.options.Broadcast:
		sub.receiveMulticast(b)
	default:
		sub.receiveShared(b)
	}
}

// wrap makes a bundle with one envelope of a plain NSQ message.
func wrap(m *nsq.Message) wire.Bundle {
	e := wire.Envelope{ID: wire.PlainID(m.ID, m.Timestamp), Time: m.Timestamp, Payload: m.Body}
	return wire.Bundle{Records: [][]byte{e.Record()}}
}

// admit queues a bundle that is in flight for the workers, unless it is not due yet
// or has been in flight at too many crashes.
func (sub *Subscription) admit(b *bundle) {
	switch h := b.history(); {
	case len(b.Records) == 0:
		b.message.Finish()
	case b.Due > b.arrived.UnixNano():
		// nsqd caps a delay at an hour, and forgets it when it restarts.
		sub.queue.divert(b, func(jobs []*Job) { sub.handBack(jobs, len(jobs)) })
	case sub.isPoison(h):
		sub.queue.divert(b, func(jobs []*Job) { sub.deadLetter(jobs, b.Records, h.attempt()-1, errPoison) })
	case sub.mustIsolate(h):
		sub.queue.divert(b, sub.isolate)
	default:
		sub.queue.put(b)
	}
}

func (sub *Subscription) isPoison(h history) bool {
	return h.isPoison(sub.options.Attempts) && (h.isolated || !sub.deadLetters)
}

func (sub *Subscription) mustIsolate(h history) bool {
	return h.mustIsolate() && !sub.options.Broadcast && !sub.deadLetters
}
