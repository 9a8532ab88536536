package ops

import (
	"context"
	"errors"
	"slices"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wire"
)

// resolveNames finds the service and content type of each queue, and removes the
// queues of other namespaces and the ephemeral channels of unknown clients. When
// the names do not reveal the content type of a dead-letter queue, it calls peek.
func (s *Survey) resolveNames(space names.Space, hint Filter, peek func(*Queue) string) {
	s.hasChannel = map[string]bool{}
	r := &nameResolver{space: space}
	r.addCandidates(hint.Service, hint.ContentType)
	for _, m := range s.Members {
		r.addCandidates(m.Name, m.Announces...)
		for _, sub := range m.Subs {
			r.addCandidates(m.Name, sub.ContentType)
		}
	}
	// A name that one queue reveals can resolve another queue, and so can the header
	// of a dead letter. So the resolver collects names first, and decides afterwards.
	for _, q := range s.Queues {
		r.resolve(q, s.Members)
		s.hasChannel[q.Topic] = s.hasChannel[q.Topic] || q.Channel != ""
	}
	for _, q := range s.Queues {
		if q.Dead && !r.resolve(q, s.Members) && r.mayBeInNamespace(q) {
			r.addCandidates("", peek(q))
		}
	}
	s.Queues = slices.DeleteFunc(s.Queues, func(q *Queue) bool {
		known := r.resolve(q, s.Members)
		unknownEphemeral := q.Channel != "" && !names.IsDurable(q.Channel) && q.Service == "" // such as a tail
		return unknownEphemeral || !known && !r.mayBeInNamespace(q)
	})
	for _, q := range s.Queues {
		q.Leftover = !q.Dead && q.Channel == names.Shared(q.Service, "") && s.onlyMulticast(q.Service, q.ContentType)
	}
}

// onlyMulticast reports whether a service has live replicas that consume a content
// type, and all of them do so by multicast.
func (s *Survey) onlyMulticast(service, contentType string) (only bool) {
	for _, m := range s.Members {
		if sub, ok := m.Sub(contentType); ok && m.Name == service {
			if sub.Shared {
				return false
			}
			only = true
		}
	}
	return only
}

// peekContentType returns the content type in the header of one dead letter of a
// queue. If it cannot read one, it returns "", and the queue keeps its NSQ name.
func (c *Client) peekContentType(ctx context.Context, q *Queue) (contentType string) {
	for _, from := range []*Queue{q, q.copies} {
		for _, n := range c.cluster.Nodes() {
			if from == nil || contentType != "" {
				break
			}
			_, _ = c.scanNode(ctx, from, n, func(letters []deadLetter) error {
				b, err := wire.Decode(letters[0].Body)
				if err != nil {
					b, _, _ = wire.DecodeCopy(letters[0].Body)
				}
				contentType = b.ContentType
				return errors.New("one is enough")
			})
		}
	}
	return contentType
}

// A nameResolver maps NSQ topics and channels back to services and content types.
// A derived name holds a hash, so the resolver collects candidates and tries them.
type nameResolver struct {
	space           names.Space
	types, services []string
}

// addCandidates remembers a service and content types, ignoring empty names.
func (r *nameResolver) addCandidates(service string, contentTypes ...string) {
	r.services = addSorted(r.services, service)
	for _, contentType := range contentTypes {
		r.types = addSorted(r.types, contentType)
		if service, original, ok := names.ParseDeadLetters(contentType); ok {
			r.addCandidates(service, original)
		}
	}
}

// resolve sets the queue's service and content type where it can find them, and
// reports whether the content type is known.
func (r *nameResolver) resolve(q *Queue, members []*roster.Member) bool {
	if token, ok := names.Owner(q.Channel); ok {
		if i := slices.IndexFunc(members, func(m *roster.Member) bool { return m.Token == token }); i >= 0 {
			q.Service = members[i].Name
		}
	} else if q.Service == "" && q.Channel != "" && !q.Dead {
		q.Service, _ = names.ServiceOf(q.Channel, r.services)
	}
	if q.ContentType == "" {
		meaning, ok := r.space.Explain(q.Topic, r.types, r.services)
		if ok {
			q.ContentType, q.Private = meaning.ContentType, meaning.Service != "" && !meaning.Dead
		}
		if meaning.Twin {
			q.holdOnlyCopies()
		}
		if ok && (q.Dead || q.Private && (q.Channel == "" || q.Channel == names.Shared(meaning.Service, ""))) {
			q.Service = meaning.Service
		}
	}
	r.addCandidates(q.Service, q.ContentType)
	return q.ContentType != ""
}

// mayBeInNamespace reports whether an unresolved topic may belong to this namespace.
func (r *nameResolver) mayBeInNamespace(q *Queue) bool {
	return r.space.MayOwn(q.Topic, r.types, r.services)
}

// addSorted adds a name to a sorted set, unless the name is empty.
func addSorted(set []string, name string) []string {
	if i, found := slices.BinarySearch(set, name); !found && name != "" {
		return slices.Insert(set, i, name)
	}
	return set
}
