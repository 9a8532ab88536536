package colony

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/wire"
)

// laterDelay is how long a bundle from a later release waits before it is
// offered again, perhaps to a replica that can read it.
const laterDelay = 5 * time.Second

// receiver returns the function that takes NSQ messages from one topic.
func (sub *subscription) receiver(topic string) func(*broker.Link, *nsq.Message) {
	return func(link *broker.Link, m *nsq.Message) {
		p := &intake.Parcel{Link: link, Message: m, Topic: topic, Size: len(m.Body)}
		if !wire.IsBundle(m.Body) {
			p.Bundle, p.Bare = plain(m), p.Size+len(sub.contentType) > sub.s.cluster.MaxMessage()-wire.Headroom
			sub.put(p, link.Node)
			return
		}

		var err error
		if p.Bundle, err = wire.Decode(m.Body); err == nil && p.Kind != wire.Messages {
			err = fmt.Errorf("%w: kind %d does not belong on this topic", wire.ErrCorrupt, p.Kind)
		}
		switch {
		case errors.Is(err, wire.ErrLater):
			if !sub.sawLater.Swap(true) {
				sub.s.log.Warn("colony: leaving messages in NSQ for a later release", "content_type", sub.contentType, "error", err)
			}
			m.RequeueWithoutBackoff(laterDelay)
		case err != nil && sub.deadLetters:
			p.Bundle, p.Bare = plain(m), true // it was too large to be wrapped
			sub.put(p, link.Node)
		case err != nil:
			p.Bundle = plain(m)
			sub.queue.Divert(p, func(records [][]byte) { sub.deadLetter(p, records, attempt(p), err) })
		case p.Requeued && sub.broadcast:
			m.Finish() // it is for the service's unicast replicas
		default:
			sub.put(p, link.Node)
		}
	}
}

// plain makes a bundle of an NSQ message that is not one.
func plain(m *nsq.Message) wire.Bundle {
	// nsqd's IDs alone can repeat between nodes.
	e := wire.Envelope{ID: string(m.ID[:]) + "-" + strconv.FormatInt(m.Timestamp, 36), Time: m.Timestamp, Payload: m.Body}
	return wire.Bundle{Records: [][]byte{e.Record()}}
}

// put queues a parcel, unless it is early or has been seen at too many deaths.
func (sub *subscription) put(p *intake.Parcel, via *broker.Node) {
	p.Arrived, p.From = time.Now(), intake.OriginOf(&p.Header, via)
	switch {
	case len(p.Records) == 0:
		if p.Message != nil {
			p.Message.Finish()
		}
	case p.Due > p.Arrived.UnixNano():
		// nsqd caps a delay at an hour, and forgets it when it restarts.
		sub.queue.Divert(p, func(records [][]byte) { sub.requeue(p, sub.again(p), records, len(records)) })
	case sub.isKiller(p):
		sub.queue.Divert(p, func(records [][]byte) { sub.deadLetter(p, records, attempt(p)-1, errKiller) })
	case sub.isSuspect(p):
		sub.queue.Divert(p, func(records [][]byte) { sub.split(p, records) })
	default:
		sub.queue.Put(p)
	}
}

// work turns a job into a Message, and gives that to the handler.
func (sub *subscription) work(job intake.Job) {
	var e wire.Envelope
	if err := e.Decode(job.Record()); err != nil {
		if job.Claim() {
			sub.deadLetter(job.Parcel, [][]byte{(&wire.Envelope{Payload: job.Record()}).Record()}, attempt(job.Parcel), err)
		}
		return
	}

	var req *request
	if e.Ask != 0 && !sub.deadLetters {
		req = &request{
			reply: reply{
				s: sub.s, to: job.From, ask: e.Ask, credit: window,
				shared: !sub.broadcast && job.Scope != wire.ToInstance, endless: sub.reader != nil,
			},
			ctx: requestContext{parent: sub.ctx, deadline: e.Deadline}, expires: e.Deadline,
		}
		if e.CacheKey != "" && !sub.query(job, &e, req) {
			return
		}
		if e.Deadline != 0 && sub.s.clock.Now().UnixNano() >= e.Deadline {
			req.end(nil)
			job.Finish()
			return
		}
	}

	m := Message{
		FromName: job.Name, FromID: job.ID, Payload: own(e.Payload), Time: wire.Time(e.Time), Header: e.Header,
		ContentType: sub.contentType, MessageID: e.ID, Topic: job.Topic, ResponseTopic: job.From.Inbox,
		NotBefore: wire.Time(e.NotBefore), CacheKey: e.CacheKey, CacheTTL: time.Duration(e.CacheTTL),
	}
	if sub.deadLetters {
		m.explainDeath(&job.Header)
	} else {
		sub.address(&m, job.Parcel)
	}
	if req != nil {
		m.asked = &req.reply
	}
	if sub.reader != nil {
		sub.reader.offer(sub, job, &m, req)
	} else {
		sub.handle(job, &m, req)
	}
}

func (sub *subscription) address(m *Message, p *intake.Parcel) {
	m.Attempt = attempt(p)
	if p.Scope != wire.ToAll {
		m.ToName = sub.s.Name
	}
	if p.Scope == wire.ToInstance {
		m.ToID = sub.s.ID
	}
}
