package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/colonymq/colony/internal/ops"
)

const unitNote = "Counts are of NSQ messages. One holds 1 to 1,024 events; a dead letter almost always holds 1."

type lsCmd struct{}

func (*lsCmd) Help() string {
	return unitNote + ` Standby copies are not counted. A service that is down is listed as long as a channel waits for it. Warnings follow where only one copy is written, or the disk of an nsqd fails.

Examples:

	colony ls
	colony ls --json | jq '.services[] | select(.instances == []) | .name'`
}

func (*lsCmd) Run(ctx context.Context, con *console, conn *connection) error {
	return survey(ctx, conn, ops.Filter{}, func(_ *ops.Client, s *ops.Survey) error {
		report := s.Report()
		if con.json {
			con.encode(report)
			return nil
		}
		gap, counted := "", false
		for i, rows := range [][][]any{serviceRows(report), subscriptionRows(report), otherRows(report)} {
			if len(rows) > 1 {
				con.printf("%s", gap)
				table(con.out, rows)
				gap, counted = "\n", i > 0
			}
		}
		before := gap
		for _, warning := range warnings(report) {
			con.printf("%sWarning: %s\n", before, line(warning))
			before = ""
		}
		err := con.flush()
		if counted {
			con.notef("\n%s", unitNote)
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

func subscriptionRows(r ops.Report) [][]any {
	rows := [][]any{{"SERVICE", "CONSUMES", "DELIVERY", "WAITING", "IN FLIGHT", "DEFERRED", "DEAD"}}
	for _, s := range r.Services {
		for _, sub := range s.Consumes {
			rows = append(rows, []any{
				s.Name, sub.ContentType, delivery(sub), sub.Backlog.Waiting, sub.Backlog.InFlight, sub.Backlog.Deferred, deadCell(sub),
			})
		}
	}
	return rows
}

// deadCell shows the dead letters, plus the copies that are known to have no original.
func deadCell(sub *ops.Subscription) string {
	if sub.DeadUnpaired > 0 {
		return fmt.Sprintf("%d+%d", sub.DeadLetters, sub.DeadUnpaired)
	}
	return fmt.Sprint(sub.DeadLetters)
}

// warnings says what would not survive the loss of an nsqd, or may have been lost.
func warnings(r ops.Report) (lines []string) {
	add := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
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

func otherRows(r ops.Report) [][]any {
	rows := [][]any{{"NSQ TOPIC", "NSQ CHANNEL", "CONTENT TYPE", "WAITING", "IN FLIGHT", "DEFERRED"}}
	for _, o := range r.Other {
		rows = append(rows, []any{
			o.Topic, cmp.Or(o.Channel, "(none yet)"), cmp.Or(o.ContentType, "(unknown)"), o.Backlog.Waiting, o.Backlog.InFlight, o.Backlog.Deferred,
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
