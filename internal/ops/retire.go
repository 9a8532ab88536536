package ops

import (
	"context"
	"fmt"
	"slices"

	"github.com/colonymq/colony/internal/names"
)

// QueuesToRetire returns the durable queues that retiring a service would delete.
// It fails if a server did not answer, or if the service or another client still
// reads them. Of a running service, it returns only the [Queue.Leftover] channels,
// and only if the filter names their content type.
func (s *Survey) QueuesToRetire(f Filter) ([]*Queue, error) {
	if err := s.checkComplete(); err != nil {
		return nil, err
	}
	queues := slices.DeleteFunc(slices.Clone(s.Queues), func(q *Queue) bool {
		return !f.matches(q) || !names.IsDurable(q.Channel) || q.Service == "" && !q.Dead
	})
	for _, m := range s.Members {
		if _, consumes := m.Sub(f.ContentType); m.Name == f.Service && (consumes || f.ContentType == "") {
			queues = slices.DeleteFunc(queues, func(q *Queue) bool { return !q.Leftover })
			if !consumes || len(queues) == 0 {
				return nil, fmt.Errorf("%q is still running (instance %q); stop it first", m.Name, m.ID)
			}
		}
	}
	for _, q := range queues {
		if q.Clients > 0 || q.copies != nil && q.copies.Clients > 0 {
			return nil, fmt.Errorf("a client is still reading channel %s of NSQ topic %s; stop it first", q.Channel, q.Topic)
		}
	}
	return queues, nil
}

// BacklogToDrop returns the backlog of a content type. It fails if a server did not
// answer, if the topic has any channel, or if there is no such topic.
func (s *Survey) BacklogToDrop(contentType string) ([]*Queue, error) {
	if err := s.checkComplete(); err != nil {
		return nil, err
	}
	for _, q := range s.Queues {
		if q.ContentType != contentType || q.Private || q.Dead {
			continue
		}
		if s.hasChannel[q.Topic] {
			return nil, fmt.Errorf("%q has a subscriber; colony retire removes the backlog of a service", contentType)
		}
		return []*Queue{q}, nil
	}
	return nil, fmt.Errorf("found no backlog of %q; colony ls shows what there is", contentType)
}

// checkComplete returns an error unless every server answered the survey.
func (s *Survey) checkComplete() error {
	if s.Err != nil {
		return fmt.Errorf("a server that does not answer would bring the channels back: %w", s.Err)
	}
	return nil
}

// UnrecognisedQueues returns the service's channels on topics whose content type is
// unknown. They may belong to another namespace, so a Filter selects one only if
// it names the topic.
func (s *Survey) UnrecognisedQueues(service string) []*Queue {
	return slices.DeleteFunc(slices.Clone(s.Queues), func(q *Queue) bool { return q.Service != service || q.ContentType != "" })
}

// Remove deletes a queue with its messages and their standby copies from every nsqd
// and nsqlookupd. If the topic belongs to the service alone, Remove deletes the topic
// too, unless the service still uses it for multicast.
func (c *Client) Remove(ctx context.Context, q *Queue) error {
	channel, twinChannel := q.Channel, q.Channel
	if q.Private || q.Dead {
		twinChannel = "" // multicast has no use for the twin
		if !q.Leftover {
			channel = ""
		}
	}
	// The copies go first. If Remove then fails, nothing is left that could bring
	// deleted messages back.
	if err := c.cluster.Delete(ctx, names.Twin(q.Topic), twinChannel); err != nil {
		return err
	}
	return c.cluster.Delete(ctx, q.Topic, channel)
}
