// Package monitor measures the backlogs of an instance's handlers, for its Observer.
package monitor

import (
	"context"
	"time"

	"github.com/colonymq/colony/internal/backlog"
	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// The time between two measurements doubles from firstInterval up to interval. That is
	// longer in a large colony, so that the colony as a whole asks nsqd at a steady rate.
	firstInterval, interval = 250 * time.Millisecond, 10 * time.Second
	intervalPerMember       = 150 * time.Millisecond
)

// A Reading is the state of one handler. Its fields are those of colony.Backlog.
type Reading struct {
	ContentType                              string
	Paused, Multicast                        bool
	Waiting, InFlight, Deferred, DeadLetters int
	Age                                      time.Duration
}

// Run reports on the handlers that this instance leads for its service until ctx ends, and
// then reports nil.
func Run(ctx context.Context, self names.Instance, cluster *broker.Cluster, members *roster.Roster, report func([]Reading)) {
	defer report(nil)
	for n := 0; ; n++ {
		longest := max(interval, time.Duration(len(members.View().Members))*intervalPerMember)
		if !wait.Sleep(ctx, wait.Backoff(firstInterval, longest, n), nil) {
			return
		}
		var readings []Reading
		if members.Err() == nil { // zeros would say that all is well
			readings = measure(ctx, self, cluster, members.View())
		}
		report(readings)
	}
}

func measure(ctx context.Context, self names.Instance, cluster *broker.Cluster, view *roster.View) (readings []Reading) {
	var queues []backlog.Queue
	for _, sub := range view.Recall(self.Token).Subs {
		if t := sub.ContentType; view.Leads(self, t) {
			readings = append(readings, Reading{ContentType: t, Paused: view.Paused(self.Name, t), Multicast: !sub.Shared})
			queues = append(queues, queuesOf(self, sub)...)
		}
	}
	if len(queues) == 0 {
		return nil
	}
	backlogs, _ := backlog.Measure(ctx, cluster, queues...) // it counts the nodes that answer
	for i := range readings {
		r, b, private, dead := &readings[i], backlogs[3*i], backlogs[3*i+1], backlogs[3*i+2]
		b.Add(private)
		r.Waiting, r.InFlight, r.Deferred, r.DeadLetters = b.Waiting.Events, b.InFlight.Events, b.Deferred.Events, dead.Total().Events
		if !b.Since.IsZero() {
			r.Age = max(time.Since(b.Since), 0)
		}
	}
	return readings
}

// queuesOf returns a handler's queue, its private one and that of its dead letters. One
// that it does not have is zero.
func queuesOf(self names.Instance, sub wire.Sub) []backlog.Queue {
	queues, t := make([]backlog.Queue, 3), sub.ContentType
	if sub.Shared {
		queues[0] = backlog.Queue{Topic: self.Space.Topic(t), Channel: names.Shared(self.Name, t)}
	}
	if !names.IsDeadLetters(t) {
		queues[2] = backlog.Queue{Topic: self.Space.Topic(names.DeadLetters(self.Name, t)), Channel: names.DeadChannel}
		if sub.Shared {
			queues[1] = backlog.Queue{Topic: self.Space.Private(self.Name, t), Channel: queues[0].Channel}
		}
	}
	return queues
}
