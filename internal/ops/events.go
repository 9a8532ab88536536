package ops

import (
	"context"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/backlog"
	"github.com/colonymq/colony/internal/wait"
)

// reportDelay is the time that a publisher's first reports take.
const reportDelay = 200 * time.Millisecond

// CountEvents sets the Events of the survey's queues, and its Err if a node does not answer.
func (c *Client) CountEvents(ctx context.Context, s *Survey) {
	var counted []*Queue
	var queues []backlog.Queue
	for _, q := range s.Queues {
		if q.Total() > 0 {
			counted, queues = append(counted, q), append(queues, backlog.Queue{Topic: q.Topic, Channel: q.Channel})
		}
	}
	if len(queues) == 0 {
		return
	}
	backlogs, err := backlog.Measure(ctx, c.cluster, queues...)
	unreported := func(b backlog.Backlog) bool { return b.Total().Precision == backlog.AtLeast }
	if err == nil && slices.ContainsFunc(backlogs, unreported) && wait.Sleep(ctx, reportDelay, nil) {
		backlogs, err = backlog.Measure(ctx, c.cluster, queues...)
	}
	for i, q := range counted {
		q.Events = backlogs[i]
	}
	if s.Err == nil {
		s.Err = err
	}
}
