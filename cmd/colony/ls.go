package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/colonymq/colony/internal/ops"
)

type lsCmd struct{}

func (*lsCmd) Help() string {
	return `Counts are of events, without their standby copies; ~ marks an estimate, and >= a lower bound. Looking takes no event and uses no attempt. A service that is down is listed as long as a channel waits for it. Warnings follow where an nsqd is unhealthy, or only one copy is written.

Examples:

	colony ls
	colony ls --json | jq '.services[] | select(.instances == []) | .name'`
}

func (*lsCmd) Run(ctx context.Context, con *console, conn *connection) error {
	return survey(ctx, conn, ops.Filter{}, func(client *ops.Client, s *ops.Survey) error {
		client.CountEvents(ctx, s)
		report := s.Report()
		if con.json {
			con.encode(report)
			return nil
		}
		gap, cells := "", &backlogCells{now: time.Now()}
		for _, rows := range [][][]any{serviceRows(report), subscriptionRows(report, cells), otherRows(report, cells)} {
			if len(rows) > 1 {
				con.printf("%s", gap)
				table(con.out, rows)
				gap = "\n"
			}
		}
		before := gap
		for _, warning := range warnings(report) {
			con.printf("%sWarning: %s\n", before, line(warning))
			before = ""
		}
		err := con.flush()
		if legend := cells.legend(); legend != "" {
			con.notef("\n%s", legend)
		} else if gap == "" {
			con.notef("No service is running, and nothing waits in NSQ.")
		}
		return err
	})
}

// survey joins the colony and gives use what it finds. If some server did not
// answer, the command does what it can and then fails.
func survey(ctx context.Context, conn *connection, hint ops.Filter, use func(*ops.Client, *ops.Survey) error) error {
	client, err := connect(ctx, conn, ops.Join)
	if err != nil {
		return err
	}
	defer client.Close()
	s := client.Survey(ctx, hint)
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := use(client, s); err != nil || s.Err == nil {
		return err
	}
	return exitError{fmt.Errorf("this leaves out servers that did not answer: %w", s.Err), exitUnreachable}
}

func serviceRows(r ops.Report) [][]any {
	rows := [][]any{{"SERVICE", "REPLICAS", "INSTANCES", "ANNOUNCES"}}
	for _, s := range r.Services {
		rows = append(rows, []any{s.Name, len(s.Instances), list(s.Instances), list(s.Announces)})
	}
	return rows
}

func subscriptionRows(r ops.Report, cells *backlogCells) [][]any {
	rows := [][]any{{"SERVICE", "CONSUMES", "DELIVERY", "WAITING", "OLDEST", "IN FLIGHT", "DEFERRED", "DEAD"}}
	for _, s := range r.Services {
		for _, sub := range s.Consumes {
			b := sub.Events
			rows = append(rows, []any{
				s.Name, sub.ContentType, delivery(sub) + pausedMark(sub.Paused),
				cells.count(b.Waiting), cells.age(b), cells.count(b.InFlight), cells.count(b.Deferred), cells.dead(sub),
			})
		}
	}
	return rows
}

func pausedMark(paused bool) string {
	if paused {
		return ", paused"
	}
	return ""
}

// warnings says what would not survive the loss of an nsqd, or may have been lost.
func warnings(r ops.Report) (lines []string) {
	add := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	for _, nsqd := range r.Unreachable {
		add("nsqd %s does not answer, so what it holds is not counted.", nsqd)
	}
	for _, disk := range r.FailedDisks {
		add("%s", cmp.Or(disk.Error, "nsqd "+disk.NSQD+" has failed a write to its disk since it started, and may have lost messages."))
	}
	if r.OneUsableNode {
		add("only one nsqd is usable, so only one copy of each event is written.")
	}
	deadCopies := func(owner string, letters, copies int) {
		add("%s has %s and standby copies of %d, which do not pair up. Some letters may exist only as copies; colony dead ls shows them all.",
			owner, count(letters, "dead letter"), copies)
	}
	for _, s := range r.Services {
		if s.OneCopy {
			add("%s has Config.Copies = 1, so only one copy of what it publishes is written.", s.Name)
		}
		for _, sub := range s.Consumes {
			owner := s.Name + " / " + sub.ContentType
			if sub.SingleCopy && !r.OneUsableNode {
				add("%s has no channel for standby copies, so only one copy of each event is written.", owner)
			}
			if sub.Unpaired > 0 {
				add("%s has standby copies without an original (%s). If an nsqd has been lost, they hold events that are not counted, and that run when the service does.",
					owner, count(sub.Unpaired, "NSQ message"))
			}
			if sub.DeadUnpaired > 0 || sub.DeadCopies > 0 && sub.DeadCopies != sub.DeadLetters {
				deadCopies(owner, sub.DeadLetters, sub.DeadCopies)
			}
		}
	}
	for _, o := range r.Other {
		if o.DeadCopies > 0 && o.DeadCopies != o.Backlog.Total() {
			deadCopies("NSQ topic "+o.Topic, o.Backlog.Total(), o.DeadCopies)
		}
	}
	return lines
}

func otherRows(r ops.Report, cells *backlogCells) [][]any {
	rows := [][]any{{"NSQ TOPIC", "NSQ CHANNEL", "CONTENT TYPE", "WAITING", "OLDEST", "IN FLIGHT", "DEFERRED"}}
	for _, o := range r.Other {
		b := o.Events
		rows = append(rows, []any{
			o.Topic, cmp.Or(o.Channel, "(none yet)") + pausedMark(o.Paused), cmp.Or(o.ContentType, "(unknown)"),
			cells.count(b.Waiting), cells.age(b), cells.count(b.InFlight), cells.count(b.Deferred),
		})
	}
	return rows
}

func delivery(sub *ops.Subscription) string {
	switch {
	case sub.OtherClients:
		return "plain NSQ"
	case sub.Leftover:
		return "leftover"
	case sub.Replicas == 0:
		return "down"
	case sub.Multicast:
		return "multicast"
	}
	return "unicast"
}

func list(items []string) string { return cmp.Or(strings.Join(items, ", "), "-") }
