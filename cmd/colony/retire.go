package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/colonymq/colony/internal/ops"
)

type retireCmd struct {
	target
	Yes bool `short:"y" help:"Do not ask."`
}

func (*retireCmd) Help() string {
	return `NSQ keeps every message for a service that has ever subscribed. This deletes the service's channels, retries and dead letters from each nsqd and nsqlookupd. It says what would be lost and asks first, and refuses while the service runs.

Examples:

	colony retire old-billing
	colony retire billing order.cancelled`
}

func (r *retireCmd) Validate() error { return r.check() }

func (r *retireCmd) Run(ctx context.Context, con *console, conn *connection) error {
	f := r.filter()
	return survey(ctx, conn, f, func(client *ops.Client, s *ops.Survey) error {
		queues, err := s.Remains(f)
		if err != nil {
			return err
		}
		if f.ContentType == "" {
			for _, q := range s.Doubtful(f.Service) {
				con.notef("Leaving out NSQ topic %s, which is not recognised. To remove the channel there, name the content type or that topic.", q.Topic)
			}
		}
		if len(queues) == 0 {
			return fmt.Errorf("found no channel of %q to remove; colony ls shows what there is", f.Service)
		}

		lost := showLoss(con, queues)
		if !r.Yes {
			if err := con.confirm(ctx, fmt.Sprintf("Retire %q and lose %s?", f.Service, count(lost, "NSQ message"))); err != nil {
				return err
			}
			// The service may have come back while the question waited.
			if _, err := client.Survey(ctx, f).Remains(f); err != nil {
				return err
			}
		}
		return remove(ctx, con, client, queues)
	})
}

// showLoss lists the queues, and returns how much is in them.
func showLoss(con *console, queues []*ops.Queue) (total int) {
	slices.SortStableFunc(queues, func(a, b *ops.Queue) int {
		return cmp.Or(cmp.Compare(subject(a), subject(b)), cmp.Compare(role(a), role(b)))
	})
	rows := [][]any{{"CONTENT TYPE", "QUEUE", "NSQ MESSAGES"}}
	for _, q := range queues {
		rows = append(rows, []any{subject(q), role(q), q.Total()})
		total += q.Total()
	}
	table(con, rows)
	con.notef("%s", unitNote)
	return total
}

func remove(ctx context.Context, con *console, client *ops.Client, queues []*ops.Queue) error {
	for i, q := range queues {
		if err := client.Remove(ctx, q); err != nil {
			return errors.Join(err, errors.New("run the command again to remove the rest"))
		}
		if con.json {
			con.encode(map[string]any{
				"service": q.Service, "content_type": q.ContentType, "queue": role(q),
				"nsq_topic": q.Topic, "nsq_channel": q.Channel, "lost_nsq_messages": q.Total(),
			})
		}
		con.progressf("Removed %d of %d", i+1, len(queues))
	}
	con.notef("Removed %s.", count(len(queues), "queue"))
	return nil
}

func role(q *ops.Queue) string {
	switch {
	case q.Dead:
		return "dead letters"
	case q.Private:
		return "retries"
	}
	return "backlog"
}
