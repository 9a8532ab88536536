package ops

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A Hindrance is why a dead letter was not replayed.
type Hindrance string

// The hindrances.
const (
	Expired    Hindrance = "expired_request" // the service would discard it unseen
	Direct     Hindrance = "direct"          // it was for one instance, and does not say which
	Unreadable Hindrance = "unreadable"      // corrupt, or of a later format
)

// An Outcome counts letters, which are NSQ messages.
type Outcome struct {
	Done int `json:"done"`
	// Missed ones were with another reader at the time.
	Missed int               `json:"missed"`
	Left   map[Hindrance]int `json:"left,omitempty"`
}

// DeadLetters returns the selected dead-letter queues that are not empty.
func (s *Survey) DeadLetters(f Filter) []*Queue {
	return slices.DeleteFunc(slices.Clone(s.Queues), func(q *Queue) bool { return !q.Dead || q.Total() == 0 || !f.matches(q) })
}

// Mark fixes the moment after which new letters are spared. Without it, that
// is when the client first borrows from each node.
func (c *Client) Mark(ctx context.Context, queues []*Queue) error {
	for _, n := range c.cluster.Nodes() {
		if slices.ContainsFunc(queues, func(q *Queue) bool { return q.nodes[n] > 0 }) {
			if _, err := c.began(ctx, n); err != nil {
				return err
			}
		}
	}
	return nil
}

// List shows the letters of a queue, and consumes none. An error from show
// ends it.
func (c *Client) List(ctx context.Context, q *Queue, show func([]Message) error) (o Outcome, err error) {
	o.Missed, err = c.borrow(ctx, q, func(letters []letter) error {
		var messages []Message
		for _, l := range letters {
			messages = append(messages, unpack(l.Message)...)
		}
		o.Done += len(letters)
		return show(messages)
	})
	return o, err
}

// Purge removes the letters of a queue. progress hears of each batch.
func (c *Client) Purge(ctx context.Context, q *Queue, progress func(done int)) (o Outcome, err error) {
	o.Missed, err = c.borrow(ctx, q, func(letters []letter) error {
		for _, l := range letters {
			l.Finish()
		}
		o.Done += len(letters)
		progress(o.Done)
		return nil
	})
	return o, err
}

// CanReplay returns why the letters of a queue have nowhere to go, or nil.
func (s *Survey) CanReplay(q *Queue) error {
	if q.ContentType == "" {
		return fmt.Errorf("cannot tell whose letters NSQ topic %s holds; name the service and the content type", q.Topic)
	}
	if !slices.ContainsFunc(s.Queues, func(to *Queue) bool {
		return to.Private && to.Channel != "" && to.Service == q.Service && to.ContentType == q.ContentType
	}) {
		return fmt.Errorf("%q has no channel for %q, so its letters stay; a multicast service must be running to get them", q.Service, q.ContentType)
	}
	return nil
}

// Replay sends the letters of a queue to the service that gave them up, as new
// messages. A letter is removed only once nsqd has accepted its copy. With
// redirect, those that were for one instance go to the service as a whole.
func (c *Client) Replay(ctx context.Context, q *Queue, redirect bool, progress func(done int)) (o Outcome, err error) {
	o.Left = map[Hindrance]int{}
	dest := outbox.Dest{ContentType: q.ContentType, Service: q.Service}
	o.Missed, err = c.borrow(ctx, q, func(letters []letter) error {
		// An interruption waits for the batch, or its letters would run twice.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.timeout)
		defer cancel()
		limit := wait.On(ctx)

		var failure error
		sent := make(map[letter]*outbox.Batch, len(letters))
		for _, l := range letters {
			body, hindrance := revive(l.Body, redirect)
			if hindrance != "" {
				o.Left[hindrance]++
			} else if batch, err := c.outbox.AddWhole(limit, dest, body); err != nil {
				failure = err
			} else {
				sent[l] = batch
			}
		}
		for l, batch := range sent {
			if err := batch.Wait(limit); err != nil {
				failure = err
				continue
			}
			l.Finish()
			o.Done++
		}
		progress(o.Done)
		return failure
	})
	return o, err
}

// revive returns a letter as a message that has never been tried.
func revive(body []byte, redirect bool) ([]byte, Hindrance) {
	if !wire.IsBundle(body) {
		return body, "" // a plain NSQ message that was too large to be wrapped
	}
	b, err := wire.Decode(body)
	if err != nil {
		return nil, Unreadable
	}
	for _, record := range b.Records {
		var e wire.Envelope
		err := e.Decode(record)
		// What a service could not decode, it wraps as a payload without a sender or ID.
		garbled := strings.HasPrefix(b.Reason, wire.ErrCorrupt.Error()) && (b.Token == 0 || e.ID == "")
		if err != nil || garbled {
			return nil, Unreadable
		}
		if e.Deadline != 0 && e.Deadline <= time.Now().UnixNano() {
			return nil, Expired
		}
	}
	if b.Scope == wire.ToInstance {
		if !redirect {
			return nil, Direct
		}
		b.Scope = wire.ToService
	}
	b.Header = wire.Header{Scope: b.Scope, Token: b.Token, Name: b.Name, ID: b.ID, ContentType: b.ContentType}
	return b.Encode(), ""
}
