package ops

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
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

// An Outcome counts what List, Purge or Replay did.
type Outcome struct {
	// Done counts the letters that were listed, purged or replayed.
	Done int `json:"done"`
	// Found lists the selection's IDs that were found.
	Found []string `json:"-"`
	// Missed counts the NSQ messages that another consumer had at the time.
	Missed int `json:"missed"`
	// Skipped counts the letters that Replay left in the queue.
	Skipped map[SkipReason]int `json:"left,omitempty"`
	// OriginalOutOfReach counts the letters that were found as copies, and whose own nsqd
	// is not connected. It may return with the originals.
	OriginalOutOfReach int `json:"original_out_of_reach,omitempty"`
	// CopyNotFound counts the removed events of which no copy was found, although the
	// queue has a twin. An nsqd that is not connected may have it.
	CopyNotFound int `json:"copy_not_found,omitempty"`
}

// noteFound records which of a selection's IDs the picked letters have.
func (o *Outcome) noteFound(sel Selection, picked []Message) {
	for _, m := range picked {
		if sel.IDs[m.ID] {
			o.Found = append(o.Found, m.ID)
		}
	}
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

// CheckNames returns an error if the colony knows nothing of the service in a filter, or of
// that service together with the content type. It returns nil if the survey is incomplete.
func (s *Survey) CheckNames(f Filter) error {
	switch {
	case s.Err != nil, f.Service == "", slices.ContainsFunc(s.Queues, f.matches):
		return nil
	case !slices.ContainsFunc(s.Members, func(m *roster.Member) bool { return m.Name == f.Service }) &&
		!slices.ContainsFunc(s.Queues, func(q *Queue) bool { return q.Service == f.Service }):
		return fmt.Errorf("no service %q is running or has a queue", f.Service)
	case f.ContentType != "":
		return fmt.Errorf("%q has no queue for %q", f.Service, f.ContentType)
	}
	return nil
}

// List calls show with each selected dead letter of a queue once, and consumes none. If
// show returns an error, List stops and returns it. Like Purge and Replay, it takes a
// standby copy for an original that may be lost, and removes the copies of letters
// that are known to have been read or removed.
func (c *Client) List(ctx context.Context, q *Queue, sel Selection, show func([]Message) error) (o Outcome, err error) {
	u := newUnion(sel, func(letters []deadLetter) error {
		var messages []Message
		for _, l := range letters {
			messages = append(messages, slices.DeleteFunc(unpack(l.Message), func(m Message) bool { return !sel.picks(m) })...)
		}
		o.noteFound(sel, messages)
		o.Done += len(messages)
		return show(messages)
	})
	err = c.walk(ctx, q, u, &o)
	return o, err
}

// Purge deletes the selected dead letters of a queue, and their copies. After each batch,
// it calls progress with the number deleted so far.
func (c *Client) Purge(ctx context.Context, q *Queue, sel Selection, progress func(done int)) (o Outcome, err error) {
	counter := numbers.NewCounter()
	u := newUnion(sel, func(letters []deadLetter) error {
		var removals []removal
		for _, l := range letters {
			d := sel.divide(l, counter)
			o.noteFound(sel, d.picked)
			removals = append(removals, removal{division: d})
		}
		defer func() { progress(o.Done) }()
		return c.remove(ctx, q, removals, &o)
	})
	u.purge = sel.all()
	err = c.walk(ctx, q, u, &o)
	return o, err
}

func errOwnerUnknown(q *Queue) error {
	return fmt.Errorf("cannot tell whose letters NSQ topic %s holds; name the service and the content type", q.Topic)
}

// CanReplay returns an error if the queue's owner is unknown, or has no channel on
// which it would receive the replayed messages.
func (s *Survey) CanReplay(q *Queue) error {
	if q.ContentType == "" {
		return errOwnerUnknown(q)
	}
	if !slices.ContainsFunc(s.Queues, func(to *Queue) bool {
		return to.Private && to.Channel != "" && !to.onlyTwin && to.Service == q.Service && to.ContentType == q.ContentType
	}) {
		return fmt.Errorf("%q has no channel for %q, so its letters stay; a multicast service must be running to get them", q.Service, q.ContentType)
	}
	return nil
}

// Replay publishes the selected dead letters of a queue as new messages for the service
// that failed to handle them. It removes a dead letter and its standby copy only after
// nsqd has accepted the new message. If redirect is set, messages that were for one
// instance go to the service as a whole; otherwise Replay skips them.
func (c *Client) Replay(ctx context.Context, q *Queue, sel Selection, redirect bool, progress func(done int)) (o Outcome, err error) {
	o.Skipped = map[SkipReason]int{}
	counter := numbers.NewCounter()
	u := newUnion(sel, func(letters []deadLetter) error {
		var removals []removal
		for _, l := range letters {
			d := sel.divide(l, counter)
			o.noteFound(sel, d.picked)
			if body, reason := resetForReplay(d.body, redirect, counter); reason != "" {
				o.Skipped[reason] += len(d.picked)
			} else {
				removals = append(removals, removal{d, body})
			}
		}
		defer func() { progress(o.Done) }()
		return c.remove(ctx, q, removals, &o)
	})
	err = c.walk(ctx, q, u, &o)
	return o, err
}

// A removal takes the picked letters of one NSQ message out of their queue.
type removal struct {
	division
	replay []byte // what their service gets, or nil
}

// remove finishes each NSQ message once nsqd has accepted what takes its place: the
// replay, and the letters that were not picked.
func (c *Client) remove(ctx context.Context, q *Queue, removals []removal, o *Outcome) error {
	// It completes the batch even if ctx ends. Otherwise a message could be published and
	// also stay in the queue, and so be handled twice.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.timeout)
	defer cancel()
	limit := wait.On(ctx)

	batches, errs := make([][]*outbox.Batch, len(removals)), make([]error, len(removals))
	publish := func(i int, dest outbox.Dest, body []byte) {
		if body != nil && errs[i] == nil {
			var batch *outbox.Batch
			batch, errs[i] = c.outbox.AddWhole(limit, dest, body)
			batches[i] = append(batches[i], batch)
		}
	}
	for i, r := range removals {
		if r.rest != nil && q.ContentType == "" {
			errs[i] = errOwnerUnknown(q)
		}
		publish(i, outbox.Dest{ContentType: q.ContentType, Service: q.Service}, r.replay)
		publish(i, outbox.Dest{ContentType: names.DeadLetters(q.Service, q.ContentType)}, r.rest)
	}
	for i, r := range removals {
		for _, batch := range batches[i] {
			if errs[i] == nil {
				errs[i] = batch.Wait(limit)
			}
		}
		if errs[i] == nil {
			r.Finish()
			o.Done += len(r.picked)
		}
	}
	return cmp.Or(errs...)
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
