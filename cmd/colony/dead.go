package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/ops"
)

type deadCmd struct {
	Ls     deadLsCmd     `cmd:"" help:"Show dead letters without consuming them."`
	Replay deadReplayCmd `cmd:"" help:"Send dead letters back to the service that gave them up."`
	Purge  deadPurgeCmd  `cmd:"" help:"Delete dead letters."`
}

// withLetters gives use the selected queues, unless all are empty.
func (c *choice) withLetters(ctx context.Context, con *console, conn *connection, f ops.Filter, use func(*ops.Client, *ops.Survey, []*ops.Queue) error) error {
	return survey(ctx, conn, f, func(client *ops.Client, s *ops.Survey) error {
		queues := s.DeadLetters(f)
		for _, q := range s.DeadLetters(ops.Filter{}) {
			if q.ContentType == "" && f.Service != "" && f.ContentType == "" {
				con.notef("Leaving out NSQ topic %s, whose owner is unknown. If it is %q, name the content type.", q.Topic, f.Service)
			}
		}
		if err := s.CheckNames(f); err != nil {
			return fmt.Errorf("%w; colony ls shows what there is", err)
		}
		if len(queues) == 0 {
			con.notef("No dead letters.")
			return c.notFound()
		}
		if err := client.SetCutoff(ctx, queues); err != nil {
			return err
		}
		return use(client, s, queues)
	})
}

// describe names the owner of a dead-letter queue.
func describe(q *ops.Queue) string {
	if q.ContentType == "" {
		return subject(q)
	}
	return line(q.Service + " / " + q.ContentType)
}

type deadLsCmd struct {
	Service nonEmpty `arg:"" optional:"" help:"One service; without it, all."`
	Type    nonEmpty `arg:"" optional:"" help:"One content type; without it, all."`
	Count   uint     `short:"n" placeholder:"N" help:"Stop after this many."`
	choice

	shown uint
}

func (*deadLsCmd) Help() string {
	return `It receives the letters and requeues them, which does not count as an attempt. If an nsqd may have lost a letter, its standby copy is shown in its place.

Examples:

	colony dead ls
	colony dead ls billing --reason timeout
	colony dead ls billing order.placed --json | jq -r .reason | sort | uniq -c`
}

func (d *deadLsCmd) Run(ctx context.Context, con *console, conn *connection) error {
	f := target{d.Service, d.Type}.filter()
	return d.withLetters(ctx, con, conn, f, func(client *ops.Client, _ *ops.Survey, queues []*ops.Queue) error {
		var problems []error
		for _, q := range queues {
			o, err := client.List(ctx, q, d.selection(), func(messages []ops.Message) error { return d.show(con, q, messages) })
			if errors.Is(err, errEnough) {
				break
			} else if err != nil {
				return err
			}
			problems = append(problems, d.note(q, o))
		}
		if d.Count == 0 || d.shown < d.Count {
			problems = append(problems, d.notFound())
		}
		err := con.flush()
		con.notef("Listed %s.", count(int(d.shown), "dead letter"))
		return cmp.Or(err, errors.Join(problems...))
	})
}

func (d *deadLsCmd) show(con *console, q *ops.Queue, messages []ops.Message) error {
	for _, m := range messages {
		if con.json {
			r := newRecord(q.ContentType, m)
			r.Service, r.Topic, r.Died = q.Service, q.Topic, m.Died
			con.encode(r)
		} else {
			con.printf("%s  %s  %s\n", m.Time.Format(time.DateTime), describe(q), line(m.ID))
			if died := m.Died.Format(time.DateTime); m.Reason != "" {
				con.printf("    died %s after %s: %s\n", died, count(m.Attempts, "attempt"), line(m.Reason))
			} else {
				con.printf("    died %s, too large to be kept with its reason\n", died)
			}
			con.printf("    %s\n", summary(m))
		}
		if d.shown++; d.shown == d.Count {
			return errEnough
		}
	}
	err := con.flush()
	con.progressf("Listed %s", count(int(d.shown), "dead letter"))
	return err
}

type deadReplayCmd struct {
	target
	choice
	AnyInstance bool `help:"Also replay letters that were for one instance, to the service as a whole."`
}

var skipReasons = map[ops.SkipReason]string{
	ops.SkipExpired:    "the caller's deadline has passed, so the request would not run",
	ops.SkipDirect:     "addressed to one instance; --any-instance sends such letters to the service",
	ops.SkipUnreadable: "corrupt, or written by a later release",
}

func (*deadReplayCmd) Help() string {
	return `Each letter gets a full set of attempts. No other service sees it; with multicast, every replica does. A letter is removed only once nsqd has the new message, so an interruption loses none, and one that fails again waits for the next replay.

Examples:

	colony dead replay billing
	colony dead replay billing order.placed --reason "connection refused"
	colony dead replay billing --id ej9fj0kc7rhfo-1`
}

func (d *deadReplayCmd) Run(ctx context.Context, con *console, conn *connection) error {
	return d.withLetters(ctx, con, conn, d.filter(), func(client *ops.Client, s *ops.Survey, queues []*ops.Queue) error {
		var problems []error
		for _, q := range queues {
			if err := s.CanReplay(q); err != nil {
				problems = append(problems, err)
				continue
			}
			o, err := client.Replay(ctx, q, d.selection(), d.AnyInstance, d.progress(con, "Replayed", q))
			conclude(con, q, "Replayed", o)
			if err != nil {
				return err
			}
			for _, why := range slices.Sorted(maps.Keys(o.Skipped)) {
				problems = append(problems, fmt.Errorf("%s: left %s: %s", describe(q), count(o.Skipped[why], "letter"), skipReasons[why]))
			}
			problems = append(problems, d.note(q, o))
		}
		return errors.Join(append(problems, d.notFound())...)
	})
}

type deadPurgeCmd struct {
	target
	choice
	consent
}

func (*deadPurgeCmd) Help() string {
	return `It says how many there are and asks first. Letters that arrive meanwhile are kept.

Examples:

	colony dead purge billing order.placed
	colony dead purge billing --id ej9fj0kc7rhfo-1
	colony dead ls billing --json > kept.jsonl && colony dead purge billing --yes`
}

func (d *deadPurgeCmd) Run(ctx context.Context, con *console, conn *connection) error {
	return d.withLetters(ctx, con, conn, d.filter(), func(client *ops.Client, _ *ops.Survey, queues []*ops.Queue) error {
		if !d.Yes {
			total, err := d.countLetters(ctx, con, client, queues)
			if err != nil {
				return err
			}
			if total == 0 {
				return d.notFound()
			}
			if err := con.confirm(ctx, "Delete "+count(total, "dead letter")+" for good?"); err != nil {
				return err
			}
		}
		var problems []error
		for _, q := range queues {
			o, err := client.Purge(ctx, q, d.selection(), d.progress(con, "Purged", q))
			conclude(con, q, "Purged", o)
			if err != nil {
				return err
			}
			problems = append(problems, d.note(q, o))
		}
		return errors.Join(append(problems, d.notFound())...)
	})
}

// countLetters says how many letters of each queue are selected.
func (d *deadPurgeCmd) countLetters(ctx context.Context, con *console, client *ops.Client, queues []*ops.Queue) (total int, err error) {
	for _, q := range queues {
		o, err := client.List(ctx, q, d.selection(), func([]ops.Message) error { return nil })
		if err != nil {
			return 0, err
		}
		con.notef("%s: %s", describe(q), count(o.Done+o.Missed, "dead letter"))
		total += o.Done + o.Missed
	}
	return total, nil
}

// conclude reports what became of one queue.
func conclude(con *console, q *ops.Queue, verb string, o ops.Outcome) {
	con.notef("%s %s of %s.", verb, count(o.Done, "dead letter"), describe(q))
	if o.OriginalOutOfReach > 0 {
		con.notef("The nsqd that had %s is out of reach, so the standby copies were used. If it returns with its data, those letters are back.",
			count(o.OriginalOutOfReach, "letter"))
	}
	if o.CopyNotFound > 0 {
		con.notef("Found no standby copy of %s. If an nsqd is out of reach, it may have one: run colony dead ls when it is back, "+
			"and before another nsqd restarts, to remove such copies.", count(o.CopyNotFound, "letter"))
	}
	if con.json {
		con.encode(struct {
			Service     string `json:"service,omitempty"`
			ContentType string `json:"content_type,omitempty"`
			Topic       string `json:"nsq_topic"`
			ops.Outcome
		}{q.Service, q.ContentType, q.Topic, o})
	}
}
