package rpc

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A call for a single service goes straight to the inbox of one replica. Calls of all
// content types then share bundles, and the caller can spread them evenly. They take
// the content type's topic only if somebody else reads that, or has paused it.

const (
	// What nsqd has said of a topic holds for surveyTTL, and is renewed after surveyAge.
	surveyAge, surveyTTL = time.Second, 1500 * time.Millisecond
	// surveyWait is how long a call waits for a survey that another has started.
	surveyWait = 20 * time.Millisecond
	// maxShortcuts bounds what is remembered, since a program may make up content types.
	maxShortcuts = 4096
)

// Broker is what an Endpoint needs of NSQ.
type Broker interface {
	IsSoleReader(ctx context.Context, topic, channel string) bool
	MayPublish(ctx context.Context, topic string, probe []byte) bool
}

// A shortcut says whether the calls for one address may skip its topic.
type shortcut struct {
	to             outbox.Address
	service        *replicas
	topic, channel string
	slow           atomic.Bool // the last response has said that its handler is slow
	survey         atomic.Pointer[survey]
	surveying      atomic.Pointer[chan struct{}] // closed when the survey under way has ended
}

type survey struct {
	at   time.Time
	open bool // the service is the topic's only reader, and this instance may publish there
}

// replicas is the instances of one service, as their caller sees them.
type replicas struct {
	name string

	mu sync.Mutex
	balancer
}

// shortcuts holds those of one instance.
type shortcuts struct {
	mu        sync.RWMutex
	byAddress map[outbox.Address]*shortcut
	services  map[string]*replicas
}

func (ss *shortcuts) get(space names.Space, to outbox.Address, name string) *shortcut {
	ss.mu.RLock()
	s := ss.byAddress[to]
	ss.mu.RUnlock()
	if s != nil && s.service.name == name {
		return s
	}

	s = &shortcut{to: to, topic: space.Topic(to.ContentType), channel: names.Shared(name, to.ContentType)}
	if to.Service != "" {
		s.topic = space.Private(name, to.ContentType)
	}
	s.survey.Store(new(survey))
	s.slow.Store(true)
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if other := ss.byAddress[to]; other != nil && other.service.name == name {
		return other
	}
	if ss.byAddress == nil || len(ss.byAddress) >= maxShortcuts {
		ss.byAddress, ss.services = map[outbox.Address]*shortcut{}, map[string]*replicas{}
	}
	if ss.services[name] == nil {
		ss.services[name] = &replicas{name: name}
	}
	s.service, ss.byAddress[to] = ss.services[name], s
	return s
}

// A pick is the replica to which a call has gone straight.
type pick struct {
	shortcut *shortcut
	token    uint64 // 0 if the call has taken the topic
	counted  bool
}

// choose picks the replica for a call with one consumer, if the call may go straight to it.
func (st *Stream) choose(l wait.Limit, to outbox.Address, c *roster.Consumer, now time.Time) pick {
	// A stream often serves one address again and again, which spares a lock that all share.
	ep, s := st.endpoint, st.recent
	if name := c.Members[0].Name; s == nil || s.to != to || s.service.name != name {
		s = ep.shortcuts.get(ep.Space, to, name)
		st.recent = s
	}
	switch {
	case !ep.isOpen(l, s, now):
		return pick{shortcut: s}
	case len(c.Members) == 1:
		return pick{shortcut: s, token: c.Members[0].Token}
	}
	s.service.mu.Lock()
	defer s.service.mu.Unlock()
	return pick{s, s.service.pick(c, !s.slow.Load(), now), true}
}

// done says that the call is no longer open.
func (p pick) done() {
	if p.counted {
		p.shortcut.service.mu.Lock()
		defer p.shortcut.service.mu.Unlock()
		p.shortcut.service.done(p.token)
	}
}

// isOpen reports whether a shortcut may be taken. A call that finds no fresh survey
// starts one and takes the topic, and those right behind it wait for the result.
func (ep *Endpoint) isOpen(l wait.Limit, s *shortcut, now time.Time) bool {
	last := s.survey.Load()
	age := now.Sub(last.at)
	if age < surveyAge {
		return last.open
	}
	underWay := s.surveying.Load()
	if underWay == nil {
		if ended := make(chan struct{}); s.surveying.CompareAndSwap(nil, &ended) {
			ep.surveys.Go(func() {
				defer close(ended)
				defer s.surveying.Store(nil)
				open := ep.Broker.IsSoleReader(ep.running, s.topic, s.channel) && ep.Broker.MayPublish(ep.running, s.topic, wire.Bundle{}.Encode())
				s.survey.Store(&survey{now, open})
			})
			return age < surveyTTL && last.open
		}
		underWay = s.surveying.Load()
	}
	if age >= surveyTTL && underWay != nil {
		ctx, cancel := l.Within(surveyWait)
		defer cancel()
		_ = wait.On(ctx).For(*underWay) // without a result, the call takes the topic
	}
	last = s.survey.Load()
	return now.Sub(last.at) < surveyTTL && last.open
}
