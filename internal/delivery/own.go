package delivery

import (
	"errors"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

// The functions here take multicast and direct messages, which only this instance
// can handle. nsqd need not hold those, since they would not outlive the instance
// there either. Their senders keep them until the window has acknowledged them.

var errOverdrawn = errors.New("this instance holds too many messages of the content type")

// ReceiveDirect takes a bundle from the inbox: direct messages, or multicast ones
// that their sender is sending again.
func (e *Engine) ReceiveDirect(via *broker.Node, b wire.Bundle, size int) {
	switch credit := e.backlogs.credit(b.ContentType); {
	case len(b.Records) == 0:
	case credit.Overdrawn() && b.Numbers.Sequence != 0:
		e.Window.Refuse(&b.Header, credit)
	case credit.Overdrawn(): // nobody would send it again
		e.abandon(b.ContentType, []stored{{body: b.Encode()}}, errOverdrawn)
	case e.Window.Admit(&b.Header, size, credit):
		e.backlogs.take(b.ContentType, b, size, nil, via)
	}
}

// receiveMulticast takes a bundle from one of this instance's own channels.
func (sub *Subscription) receiveMulticast(b *bundle) {
	e, numbered := sub.engine, b.Numbers.Sequence != 0
	switch {
	case b.Requeued: // it is for the service's unicast replicas
	case !e.Window.Admit(&b.Header, b.size, sub.credit):
	case !numbered || sub.credit.Overdrawn():
		// Only the RDY count can slow these down, so they stay in flight.
		if !numbered && !sub.sawPlain.Load() {
			sub.sawPlain.Store(true)
		}
		sub.admit(b)
		return
	default:
		e.backlogs.take(sub.contentType, b.Bundle, b.size, b.link.Detach(b.message), b.link.Node)
	}
	b.message.Finish()
	sub.queue.passed(b.link)
}

// takeOwn queues a bundle from the backlog, which has charged it to the credit.
func (sub *Subscription) takeOwn(decoded wire.Bundle, size int, frame []byte, via *broker.Node) {
	b := &bundle{Bundle: decoded, sub: sub, size: size, frame: frame, charge: charge(&decoded, size), arrived: time.Now()}
	b.from, b.topic = OriginOf(&b.Header, via), sub.topicOf(b.Scope)
	sub.queue.put(b)
}

// topicOf returns the topic of the messages with a scope.
func (sub *Subscription) topicOf(scope wire.Scope) string {
	switch scope {
	case wire.ToInstance:
		return names.Inbox(sub.engine.Self.Token)
	case wire.ToService:
		return sub.privateTopic
	}
	return sub.topic
}

// requeueOwn returns settled jobs to the backlog.
func (sub *Subscription) requeueOwn(jobs []*Job, h wire.Header) {
	b := jobs[0].bundle
	// No sender would wait for room, for plain messages or those that the topic has kept.
	if b.message != nil && sub.credit.Overdrawn() && (b.Numbers.Sequence == 0 || b.link.LocalTime(b.message.Timestamp).Before(sub.started)) {
		sub.deadLetter(jobs, records(jobs), h.Attempts, errOverdrawn)
		return
	}
	h.Optional = wire.Optional{}
	sub.engine.backlogs.add(sub.contentType, wire.Bundle{Header: h, Records: records(jobs)}, b.from.Via)
	b.conclude(jobs, moved)
}

// dropped reports that nsqd has dropped messages from a full multicast channel.
// Nothing shows whether they had numbers, in which case they are sent again.
func (sub *Subscription) dropped(node *broker.Node, count int) {
	log := sub.engine.Logger.With("content_type", sub.contentType, "nsqd", node.String(), "nsq_messages", count)
	if !sub.sawPlain.Load() {
		log.Warn("colony: nsqd dropped multicast messages; their senders repeat them, unless they were plain NSQ messages")
		return
	}
	log.Error("colony: nsqd dropped multicast messages, because this replica fell too far behind")
	sub.engine.Dropped(sub.contentType, count)
}
