package ops

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A SkipReason says why Replay left a dead letter in its queue.
type SkipReason string

// The reasons to skip a dead letter.
const (
	SkipExpired    SkipReason = "expired_request" // The deadline has passed, so the service would discard the request.
	SkipDirect     SkipReason = "direct"          // The message was for one instance, and does not say which.
	SkipUnreadable SkipReason = "unreadable"      // The message is corrupt, or has a later format version.
)

// An Outcome counts what List, Purge or Replay did, in NSQ messages.
type Outcome struct {
	Done int `json:"done"`
	// Missed counts the messages that another consumer had at the time.
	Missed int `json:"missed"`
	// Skipped counts the messages that Replay left in the queue.
	Skipped map[SkipReason]int `json:"left,omitempty"`
	// OriginalOutOfReach counts the letters that were found as copies, and whose own nsqd
	// is not connected. It may return with the originals.
	OriginalOutOfReach int `json:"original_out_of_reach,omitempty"`
	// CopyNotFound counts the removed events of which no copy was found, although the
	// queue has a twin. An nsqd that is not connected may have it.
	CopyNotFound int `json:"copy_not_found,omitempty"`
}

// DeadLetters returns the selected dead-letter queues that hold letters or copies.
func (s *Survey) DeadLetters(f Filter) []*Queue {
	return slices.DeleteFunc(slices.Clone(s.Queues), func(q *Queue) bool { return !q.Dead || q.Total()+q.Copies() == 0 || !f.matches(q) })
}

// SetCutoff reads the clock of each node that holds part of the queues. List, Purge
// and Replay then ignore the dead letters that arrive later. Without SetCutoff,
// a node's cutoff is the moment at which the client first scans it.
func (c *Client) SetCutoff(ctx context.Context, queues []*Queue) error {
	for _, n := range c.cluster.Nodes() {
		if slices.ContainsFunc(queues, func(q *Queue) bool { return q.nodes[n] > 0 || q.copies != nil && q.answered[n] }) {
			if _, err := c.began(ctx, n); err != nil {
				return err
			}
		}
	}
	return nil
}

// List calls show with each dead letter of a queue once, and consumes none. If show
// returns an error, List stops and returns it. Like Purge and Replay, it takes a
// standby copy for an original that may be lost, and removes the copies of letters
// that are known to have been read or removed.
func (c *Client) List(ctx context.Context, q *Queue, show func([]Message) error) (o Outcome, err error) {
	u := newUnion(false, func(letters []deadLetter) error {
		var messages []Message
		for _, l := range letters {
			messages = append(messages, unpack(l.Message)...)
		}
		o.Done += len(letters)
		return show(messages)
	})
	err = c.walk(ctx, q, u, &o)
	return o, err
}

// CountLetters returns how many dead letters a queue has. If there are copies, it
// must read the queue to tell.
func (c *Client) CountLetters(ctx context.Context, q *Queue) (int, error) {
	if q.Copies() == 0 {
		return q.Total(), nil
	}
	o, err := c.List(ctx, q, func([]Message) error { return nil })
	return o.Done + o.Missed, err
}

// Purge deletes the dead letters of a queue, and their copies. After each batch, it
// calls progress with the number deleted so far.
func (c *Client) Purge(ctx context.Context, q *Queue, progress func(done int)) (o Outcome, err error) {
	u := newUnion(true, func(letters []deadLetter) error {
		for _, l := range letters {
			l.Finish()
		}
		o.Done += len(letters)
		progress(o.Done)
		return nil
	})
	err = c.walk(ctx, q, u, &o)
	return o, err
}

// CanReplay returns an error if the queue's owner is unknown, or has no channel on
// which it would receive the replayed messages.
func (s *Survey) CanReplay(q *Queue) error {
	if q.ContentType == "" {
		return fmt.Errorf("cannot tell whose letters NSQ topic %s holds; name the service and the content type", q.Topic)
	}
	if !slices.ContainsFunc(s.Queues, func(to *Queue) bool {
		return to.Private && to.Channel != "" && !to.onlyTwin && to.Service == q.Service && to.ContentType == q.ContentType
	}) {
		return fmt.Errorf("%q has no channel for %q, so its letters stay; a multicast service must be running to get them", q.Service, q.ContentType)
	}
	return nil
}

// Replay publishes the dead letters of a queue as new messages for the service that
// failed to handle them. It removes a dead letter and its standby copy only after
// nsqd has accepted the new message. If redirect is set, messages that were for one
// instance go to the service as a whole; otherwise Replay skips them.
func (c *Client) Replay(ctx context.Context, q *Queue, redirect bool, progress func(done int)) (o Outcome, err error) {
	o.Skipped = map[SkipReason]int{}
	dest := outbox.Dest{ContentType: q.ContentType, Service: q.Service}
	counter := numbers.NewCounter()
	u := newUnion(false, func(letters []deadLetter) error {
		// Replay completes the batch even if ctx ends. Otherwise a message could be
		// published and also stay in the queue, and so be handled twice.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.timeout)
		defer cancel()
		limit := wait.On(ctx)

		var failure error
		sent := make(map[deadLetter]*outbox.Batch, len(letters))
		for _, l := range letters {
			body, reason := resetForReplay(l.Body, redirect, counter)
			if reason != "" {
				o.Skipped[reason]++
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
	err = c.walk(ctx, q, u, &o)
	return o, err
}

// resetForReplay returns the body of a dead letter without its attempts and reason,
// and with new numbers, or else why Replay must skip it.
func resetForReplay(body []byte, redirect bool, counter *numbers.Counter) ([]byte, SkipReason) {
	if !wire.IsBundle(body) {
		return body, "" // This plain NSQ message was too large to be wrapped in a bundle.
	}
	b, err := wire.Decode(body)
	if err != nil {
		return nil, SkipUnreadable
	}
	for _, record := range b.Records {
		var e wire.Envelope
		err := e.Decode(record)
		// When a service cannot decode a message, it stores the bytes as a payload
		// without a sender or ID. A replay of those would fail in the same way.
		undecodable := strings.HasPrefix(b.Reason, wire.ErrCorrupt.Error()) && (b.Token == 0 || e.ID == "")
		if err != nil || undecodable {
			return nil, SkipUnreadable
		}
		if e.Deadline != 0 && e.Deadline <= time.Now().UnixNano() {
			return nil, SkipExpired
		}
	}
	if b.Scope == wire.ToInstance {
		if !redirect {
			return nil, SkipDirect
		}
		b.Scope = wire.ToService
	}
	b.Header = wire.Header{Scope: b.Scope, Token: b.Token, Name: b.Name, ID: b.ID, ContentType: b.ContentType}
	if len(b.Records) > 0 {
		b.Numbers = counter.Next(len(b.Records))
	}
	return b.Encode(), ""
}
