package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/colonymq/colony/internal/ops"
)

const unitNote = "Counts are of NSQ messages. One holds 1 to 1,024 events; colony ls counts those."

type retireCmd struct {
	target
	consent
}

func (*retireCmd) Help() string {
	return `NSQ keeps every message for a service that has ever subscribed. This deletes the service's channels, retries, dead letters and standby copies from each nsqd and nsqlookupd. It says what would be lost and asks first, and refuses while the service runs, except to remove the leftover channels of a content type that it now gets by multicast.

Examples:

	colony retire old-billing
	colony retire billing order.cancelled`
}

func (r *retireCmd) Run(ctx context.Context, con *console, conn *connection) error {
	f := r.filter()
	return survey(ctx, conn, f, func(client *ops.Client, s *ops.Survey) error {
		queues, err := s.QueuesToRetire(f)
		if err != nil {
			return err
		}
		if f.ContentType == "" {
			for _, q := range s.UnrecognisedQueues(f.Service) {
				con.notef("Leaving out NSQ topic %s, which is not recognised. To remove the channel there, name the content type or that topic.", q.Topic)
			}
		}
		if len(queues) == 0 {
			return fmt.Errorf("found no channel of %q to remove; colony ls shows what there is", f.Service)
		}
		action := fmt.Sprintf("Retire %q", f.Service)
		if queues[0].Leftover {
			action = fmt.Sprintf("Remove the leftover unicast channels of %q", f.Service)
		}
		again := func() ([]*ops.Queue, error) { return client.Survey(ctx, f).QueuesToRetire(f) }
		if err := r.approve(ctx, con, action, queues, again); err != nil {
			return err
		}
		if err := client.ForgetPauses(ctx, f); err != nil {
			return err
		}
		return remove(ctx, con, client, queues)
	})
}

type dropCmd struct {
	Type nonEmpty `arg:"" help:"The content type."`
	consent
}

func (*dropCmd) Help() string {
	return `NSQ keeps the messages of a content type for its first subscriber, which a mistyped one never gets. This says how many would be lost and asks first, and refuses if there is a subscriber, even one that is down.

Examples:

	colony drop order.plcaed`
}

func (d *dropCmd) Run(ctx context.Context, con *console, conn *connection) error {
	f := ops.Filter{ContentType: string(d.Type)}
	return survey(ctx, conn, f, func(client *ops.Client, s *ops.Survey) error {
		queues, err := s.BacklogToDrop(f.ContentType)
		if err != nil {
			return err
		}
		again := func() ([]*ops.Queue, error) { return client.Survey(ctx, f).BacklogToDrop(f.ContentType) }
		if err := d.approve(ctx, con, fmt.Sprintf("Drop %q", d.Type), queues, again); err != nil {
			return err
		}
		return remove(ctx, con, client, queues)
	})
}

// consent is the flag of a command that deletes messages.
type consent struct {
	Yes bool `short:"y" help:"Do not ask."`
}

// approve shows what would be lost, and asks. Since a service may start while
// the question waits, it then finds the queues again.
func (c consent) approve(ctx context.Context, con *console, action string, queues []*ops.Queue, again func() ([]*ops.Queue, error)) error {
	lost := showLoss(con, slices.Clone(queues))
	if c.Yes {
		return nil
	}
	if err := con.confirm(ctx, fmt.Sprintf("%s and lose %s?", action, count(lost, "NSQ message"))); err != nil {
		return err
	}
	now, err := again()
	if err == nil && !slices.EqualFunc(queues, now, func(a, b *ops.Queue) bool {
		return a.Topic == b.Topic && a.Channel == b.Channel && a.Leftover == b.Leftover
	}) {
		return errors.New("the queues changed while the question waited, so nothing was removed")
	}
	return err
}

// showLoss lists the queues, and returns how much is in them.
func showLoss(con *console, queues []*ops.Queue) (total int) {
	slices.SortStableFunc(queues, func(a, b *ops.Queue) int {
		return cmp.Or(cmp.Compare(subject(a), subject(b)), cmp.Compare(role(a), role(b)))
	})
	rows := [][]any{{"CONTENT TYPE", "QUEUE", "NSQ MESSAGES"}}
	copies := 0
	for _, q := range queues {
		copies += q.Copies()
		rows = append(rows, []any{subject(q), role(q), q.Total()})
		total += q.Total()
	}
	table(con, rows)
	con.notef("%s", unitNote)
	if copies > 0 {
		con.notef("Their standby copies go too (%s), including any whose original was lost with an nsqd.", count(copies, "NSQ message"))
	}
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
				"nsq_topic": q.Topic, "nsq_channel": q.Channel, "lost_nsq_messages": q.Total(), "standby_copies": q.Copies(),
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
		return "retries and addressed"
	}
	return "backlog"
}
