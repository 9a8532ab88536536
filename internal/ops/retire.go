package ops

import (
	"context"
	"fmt"
	"slices"

	"github.com/colonymq/colony/internal/names"
)

// Remains returns the queues that retiring a service would remove. It fails
// unless the service is surely gone from them.
func (s *Survey) Remains(f Filter) ([]*Queue, error) {
	if err := s.complete(); err != nil {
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
		if q.Clients > 0 {
			return nil, fmt.Errorf("a client is still reading channel %s of NSQ topic %s; stop it first", q.Channel, q.Topic)
		}
	}
	return queues, nil
}

// Unclaimed returns the backlog of a content type that has no subscriber.
func (s *Survey) Unclaimed(contentType string) ([]*Queue, error) {
	if err := s.complete(); err != nil {
		return nil, err
	}
	for _, q := range s.Queues {
		if q.ContentType != contentType || q.Private || q.Dead {
			continue
		}
		if s.claimed[q.Topic] {
			return nil, fmt.Errorf("%q has a subscriber; colony retire removes the backlog of a service", contentType)
		}
		return []*Queue{q}, nil
	}
	return nil, fmt.Errorf("found no backlog of %q; colony ls shows what there is", contentType)
}

func (s *Survey) complete() error {
	if s.Err != nil {
		return fmt.Errorf("a server that does not answer would bring the channels back: %w", s.Err)
	}
	return nil
}

// Doubtful returns the service's channels on topics that were not recognised.
// They may belong to another namespace, so only a Filter that names one has it.
func (s *Survey) Doubtful(service string) []*Queue {
	return slices.DeleteFunc(slices.Clone(s.Queues), func(q *Queue) bool { return q.Service != service || q.ContentType != "" })
}

// Remove deletes a queue with its messages, from every nsqd and nsqlookupd. A
// topic that was the service's alone goes with it, unless multicast still uses it.
func (c *Client) Remove(ctx context.Context, q *Queue) error {
	if q.Private && !q.Leftover || q.Dead {
		return c.cluster.Delete(ctx, q.Topic, "")
	}
	return c.cluster.Delete(ctx, q.Topic, q.Channel)
}
