package ops

import (
	"cmp"
	"maps"
	"slices"

	"github.com/colonymq/colony/internal/backlog"
	"github.com/colonymq/colony/internal/names"
)

// A Report is a Survey arranged by service. No list in it is nil, except those of nodes.
type Report struct {
	Services []*Service `json:"services"`
	// Other holds the queues whose service or content type is unknown: backlogs
	// that have no subscriber yet, and topics whose names were not recognised.
	Other []Other `json:"other"`
	// OneUsableNode is set if some queue has a twin, but only one nsqd answers and can
	// write. No standby copy is then written at all.
	OneUsableNode bool         `json:"one_usable_nsqd,omitempty"`
	FailedDisks   []FailedDisk `json:"failed_disks,omitempty"`
	// Unreachable has the HTTP addresses of the known nsqd that did not answer.
	Unreachable []string `json:"unreachable_nsqd,omitempty"`
}

// A Service has live instances, or queues that wait for it, or both.
type Service struct {
	Name      string          `json:"name"`
	Instances []string        `json:"instances"`
	Announces []string        `json:"announces"`
	Consumes  []*Subscription `json:"consumes"`
	// OneCopy is set if some instance has turned standby copies off.
	OneCopy bool `json:"writes_one_copy,omitempty"`
}

// A Subscription sums up one service's replicas and queues for one content type.
type Subscription struct {
	ContentType string `json:"content_type"`
	Multicast   bool   `json:"multicast"`
	Replicas    int    `json:"replicas"`
	// Leftover marks a separate entry for the unicast channels of a service that
	// now gets the content type only by multicast.
	Leftover bool `json:"leftover,omitempty"`
	// OtherClients is set if no replica is live, but NSQ clients read the channel.
	OtherClients bool `json:"other_nsq_clients"`
	// Paused is set if the replicas say so, or a channel or its topic is paused on some node.
	Paused      bool            `json:"paused,omitempty"`
	Events      backlog.Backlog `json:"backlog"`
	DeadEvents  backlog.Count   `json:"dead_letters"`
	Backlog     Count           `json:"backlog_nsq_messages"`
	DeadLetters int             `json:"dead_letter_nsq_messages"`
	// Unpaired is how many standby copies of the backlog have no original, at the least. It
	// is 0 while replicas are working, since those remove copies later than originals.
	Unpaired int `json:"copies_without_original,omitempty"`
	// DeadCopies counts the standby copies of dead letters. At least DeadUnpaired of
	// them have no original, because it is lost, or has been read or removed.
	DeadCopies   int `json:"dead_letter_copies,omitempty"`
	DeadUnpaired int `json:"dead_letter_copies_without_original,omitempty"`
	// SingleCopy is set if no standby copy is written of what the service gets by
	// unicast, although the cluster has, or has had, several nodes.
	SingleCopy bool `json:"single_copy,omitempty"`
}

// An Other is a queue that the report can show only by its NSQ names.
type Other struct {
	Topic       string          `json:"nsq_topic"`
	Channel     string          `json:"nsq_channel,omitempty"`
	ContentType string          `json:"content_type,omitempty"`
	Paused      bool            `json:"paused,omitempty"`
	Events      backlog.Backlog `json:"backlog"`
	Backlog     Count           `json:"backlog_nsq_messages"`
	// DeadCopies is as in Subscription.
	DeadCopies int `json:"dead_letter_copies,omitempty"`
}

// Report arranges the survey by service and content type, each in order.
func (s *Survey) Report() Report {
	services := map[string]*Service{}
	service := func(name string) *Service {
		if services[name] == nil {
			services[name] = &Service{Name: name, Instances: []string{}, Announces: []string{}, Consumes: []*Subscription{}}
		}
		return services[name]
	}
	for _, m := range s.Members {
		svc := service(m.Name)
		svc.Instances, svc.OneCopy = append(svc.Instances, m.ID), svc.OneCopy || m.OneCopy
		for _, contentType := range m.Announces {
			svc.Announces = addSorted(svc.Announces, contentType)
		}
		for _, live := range m.Subs {
			sub := svc.subscription(live.ContentType, false)
			sub.Replicas++
			sub.Paused = s.Paused(m.Name, live.ContentType)
			sub.Multicast = sub.Multicast || !live.Shared
		}
	}

	r := Report{Services: []*Service{}, Other: []Other{}, FailedDisks: s.failedDisks, Unreachable: s.unreachable}
	r.OneUsableNode = s.usable == 1 && slices.ContainsFunc(s.Queues, func(q *Queue) bool { return q.copies != nil && q.Channel != "" })
	for _, q := range s.Queues {
		switch {
		case q.Total() == 0 && (q.Channel == "" || q.Dead && q.Copies() == 0):
		case q.Service == "" || q.ContentType == "":
			other := Other{Topic: q.Topic, Channel: q.Channel, ContentType: q.ContentType, Paused: q.Paused, Events: q.Events, Backlog: q.Count}
			if q.Dead {
				other.DeadCopies = q.Copies()
			}
			r.Other = append(r.Other, other)
		case q.Dead:
			sub := service(q.Service).subscription(q.ContentType, false)
			sub.DeadLetters += q.Total()
			sub.DeadEvents = sub.DeadEvents.Plus(q.Events.Total())
			sub.DeadCopies += q.Copies()
			sub.DeadUnpaired += q.unpaired()
		default:
			sub := service(q.Service).subscription(q.ContentType, q.Leftover)
			sub.Backlog.add(q.Count)
			sub.Events.Add(q.Events)
			sub.Paused = sub.Paused || q.Paused
			if sub.Replicas == 0 || sub.Paused {
				sub.Unpaired += q.unpaired()
			}
			sub.OtherClients = sub.OtherClients || sub.Replicas == 0 && q.Clients > 0 && names.IsDurable(q.Channel)
			if q.Channel != "" && names.IsDurable(q.Channel) && names.IsDurable(q.Topic) && !q.Leftover && !sub.OtherClients {
				sub.SingleCopy = sub.SingleCopy || r.OneUsableNode || s.nodes > 1 && q.copies == nil
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(services)) {
		slices.SortStableFunc(services[name].Consumes, func(a, b *Subscription) int { return cmp.Compare(a.ContentType, b.ContentType) })
		r.Services = append(r.Services, services[name])
	}
	return r
}

// subscription returns the entry for a content type, which it adds if need be.
func (s *Service) subscription(contentType string, leftover bool) *Subscription {
	for _, sub := range s.Consumes {
		if sub.ContentType == contentType && sub.Leftover == leftover {
			return sub
		}
	}
	sub := &Subscription{ContentType: contentType, Leftover: leftover}
	s.Consumes = append(s.Consumes, sub)
	return sub
}
