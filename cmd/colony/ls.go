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
	return unitNote + ` A service that is down is listed as long as a channel waits for it.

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
				s.Name, sub.ContentType, delivery(sub), sub.Backlog.Waiting, sub.Backlog.InFlight, sub.Backlog.Deferred, sub.DeadLetters,
			})
		}
	}
	return rows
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
