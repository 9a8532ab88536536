package ops

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/pause"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// Paused reports whether the live replicas of a service have a content type paused. Unlike
// nsqd's flags, it covers multicast handlers, and says nothing of a service that is down.
func (s *Survey) Paused(service, contentType string) bool {
	var latest wire.Epoch
	for _, m := range s.Members {
		if sub, _ := m.Sub(contentType); m.Name == service {
			latest = max(latest, sub.Pause)
		}
	}
	return latest.Paused()
}

// PausedTopics returns the NSQ topics that are paused on some node, of those from which the
// selected handlers read. A resume leaves them so, since other services may read them too.
func (s *Survey) PausedTopics(f Filter) (topics []string) {
	for _, q := range s.Queues {
		if q.topicPaused && !q.Dead && f.matches(q) {
			topics = addSorted(topics, q.Topic)
		}
	}
	return topics
}

// handlers returns what a filter selects of a service's subscriptions, live or not, sorted.
func (s *Survey) handlers(f Filter) []wire.Sub {
	var subs []wire.Sub
	add := func(sub wire.Sub) {
		i, found := slices.BinarySearchFunc(subs, sub, func(a, b wire.Sub) int { return cmp.Compare(a.ContentType, b.ContentType) })
		if found {
			subs[i].Shared, subs[i].Pause = subs[i].Shared || sub.Shared, max(subs[i].Pause, sub.Pause)
		} else if f.ContentType == "" || f.ContentType == sub.ContentType {
			subs = slices.Insert(subs, i, sub)
		}
	}
	for _, m := range s.Members {
		for _, sub := range m.Subs {
			if m.Name == f.Service {
				add(sub)
			}
		}
	}
	for _, q := range s.Queues {
		if q.Service == f.Service && q.ContentType != "" && q.Channel == names.Shared(f.Service, "") && !q.Leftover {
			add(wire.Sub{ContentType: q.ContentType, Shared: true})
		}
	}
	return subs
}

// SetPaused pauses or resumes a service, or one of its content types, and returns the content
// types that it has found. It waits until the service's live replicas say that they know. It
// succeeds if any nsqd has recorded the change, since the replicas bring the others up to date.
func (c *Client) SetPaused(ctx context.Context, s *Survey, f Filter, paused bool) (contentTypes []string, err error) {
	store := pause.NewStore(c.cluster, c.space, f.Service)
	command := pause.Command{Pause: paused, Whole: f.ContentType == "", Subs: s.handlers(f)}
	known := slices.ContainsFunc(s.Members, func(m *roster.Member) bool { return m.Name == f.Service }) || len(s.UnrecognisedQueues(f.Service)) > 0
	switch {
	case len(command.Subs) > 0, command.Whole && known:
	case store.Has(ctx, f.ContentType): // only its markers tell of a multicast handler that is down
		if !command.Whole {
			command.Subs = []wire.Sub{{ContentType: f.ContentType}}
		}
	case command.Whole:
		return nil, fmt.Errorf("found no service %q; colony ls shows what there is", f.Service)
	default:
		return nil, fmt.Errorf("found no handler of %q in service %q; colony ls shows what there is", f.ContentType, f.Service)
	}
	if err := store.Apply(ctx, command); err != nil {
		return nil, err
	}

	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	for _, sub := range command.Subs {
		contentTypes = append(contentTypes, sub.ContentType)
		for v := c.roster.View(); v.Subscribed(f.Service, 0, sub.ContentType) && v.Paused(f.Service, sub.ContentType) != paused; v = c.roster.View() {
			if !wait.Sleep(ctx, 20*time.Millisecond, nil) {
				return nil, fmt.Errorf("NSQ has recorded the change, but no replica of %q has confirmed it for %q: %w", f.Service, sub.ContentType, ctx.Err())
			}
		}
	}
	return contentTypes, nil
}

// ForgetPauses removes the record of what a retired service has had paused.
func (c *Client) ForgetPauses(ctx context.Context, f Filter) error {
	return pause.NewStore(c.cluster, c.space, f.Service).Forget(ctx, f.ContentType)
}
