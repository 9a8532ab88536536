package colony

import (
	"context"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/monitor"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
)

// An Observer watches a service, for traces and metrics. Its methods are called
// from many goroutines, and must not block.
type Observer interface {
	// Begin is called when an operation on a message starts. It returns the
	// context and the header with which to go on, and a function to be called
	// with the outcome. It must not change the header that it was given.
	// Responses are part of their request's operation.
	Begin(ctx context.Context, a Activity) (next context.Context, header map[string]string, end func(error))
	// Count adds n to a counter. The content type is empty for the shared cache.
	Count(service string, c Counter, contentType string, n int)
}

// A BacklogObserver is an Observer that also learns what waits for a service.
type BacklogObserver interface {
	Observer
	// Backlogs is called about every 10 s with all that an instance has measured, which
	// replaces what it gave before. Of the replicas with a handler, the oldest measures its
	// backlog. The list is empty while NSQ is out of reach, and from Shutdown on.
	Backlogs(service, id string, backlogs []Backlog)
}

// A Backlog is the events that NSQ holds for one handler of a service. The counts are
// estimates, as those of "colony ls" are.
type Backlog struct {
	ContentType string
	// The events of a Multicast handler wait in its replicas, so only DeadLetters is counted.
	Paused, Multicast bool
	// Deferred events wait for a retry or for their NotBefore.
	Waiting, InFlight, Deferred, DeadLetters int
	// Age is how long the oldest waiting event has waited, or 0.
	Age time.Duration
}

// An Activity is one operation of a service on one message.
type Activity struct {
	Service   string
	Operation Operation
	Message   Message
}

// An Operation is what a service does with a message.
type Operation string

// The operations.
const (
	Publishing Operation = "publish" // until nsqd has accepted the event
	Calling    Operation = "call"    // until Call returns
	Gathering  Operation = "gather"  // until the loop ends
	Requesting Operation = "request" // until nsqd has accepted the request
	Handling   Operation = "handle"  // while a Func runs, or a batch that has the message
	Consuming  Operation = "consume" // until a Handler has taken the message
)

// A Counter is something that happens to a service now and then.
type Counter string

// The counters.
const (
	Retried      Counter = "retried"       // events scheduled for another attempt
	DeadLettered Counter = "dead_lettered" // messages given up
	Dropped      Counter = "dropped"       // multicast and direct messages that did not reach their instance
	SingleCopy   Counter = "single_copy"   // events written to one nsqd where two were called for
	Shed         Counter = "shed"          // requests that did not start, because they could not have finished in time
	CacheHits    Counter = "cache_hits"    // of Get, Fetch and cached queries
	CacheMisses  Counter = "cache_misses"
)

// beginSending is Begin for an outgoing message, which first gets its ID.
func (s *Service) beginSending(ctx context.Context, op Operation, m *Message) (next context.Context, end func(error)) {
	if m.MessageID == "" {
		m.MessageID = s.ids.Next()
	}
	next, m.Header, end = s.observer.Begin(ctx, Activity{s.Name, op, *m})
	return next, end
}

// beginBatch is Begin for each message of a batch. They share one context, so only their
// headers can carry what the Observer adds.
func (s *Service) beginBatch(ctx context.Context, ms []Message) (end func(error)) {
	ends := make([]func(error), len(ms))
	for i := range ms {
		_, ms[i].Header, ends[i] = s.observer.Begin(ctx, Activity{s.Name, Handling, ms[i]})
	}
	return func(err error) {
		for _, end := range ends {
			end(err)
		}
	}
}

// observeBacklogs reports to the observer until Shutdown begins.
func (s *Service) observeBacklogs(o BacklogObserver, self names.Instance) {
	monitor.Run(s.accepting, self, s.instance.Cluster, s.instance.Roster, func(readings []monitor.Reading) {
		backlogs := make([]Backlog, len(readings))
		for i, r := range readings {
			backlogs[i] = Backlog(r)
		}
		o.Backlogs(s.Name, s.ID, backlogs)
	})
}

func (s *Service) count(c Counter, contentType string, n int) {
	if s.observer != nil {
		s.observer.Count(s.Name, c, contentType, n)
	}
}

// counter returns count for one counter.
func (s *Service) counter(c Counter) func(contentType string, n int) {
	return func(contentType string, n int) { s.count(c, contentType, n) }
}

func (s *Service) countLookup(contentType string, hit bool) {
	if hit {
		s.count(CacheHits, contentType, 1)
	} else {
		s.count(CacheMisses, contentType, 1)
	}
}

func (s *Service) publishObserved(ctx context.Context, ms []Message) error {
	observed := slices.Clone(ms)
	ends := make([]func(error), len(ms))
	for i := range observed {
		if m := &observed[i]; m.answers == nil {
			_, ends[i] = s.beginSending(ctx, Publishing, m)
		}
	}
	queued, err := s.publish(ctx, observed)
	for i, end := range ends {
		if end != nil {
			end(sendOutcome(err, i < queued))
		}
	}
	return err
}

// sendOutcome returns an operation's error as its observer is to see it.
func sendOutcome(err error, queued bool) error {
	if err == nil || queued {
		return err
	}
	return outbox.Unsent{Err: err}
}
