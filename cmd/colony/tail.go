package main

import (
	"context"
	"errors"

	"github.com/colonymq/colony/internal/ops"
)

type tailCmd struct {
	Type  nonEmpty `arg:"" help:"The content type."`
	To    nonEmpty `placeholder:"SERVICE" help:"Watch instead what goes to this service alone: its retries, replays and messages sent with --to."`
	Count uint     `short:"n" placeholder:"N" help:"Stop after this many messages."`
}

func (*tailCmd) Help() string {
	return `It gets copies of events and requests, and is never counted as a responder. Responses and messages for one instance do not pass this way. While the content type has no subscriber it waits, since it would otherwise drain the backlog.

Examples:

	colony tail order.placed
	colony tail order.placed --to billing
	colony tail order.placed --json -n 100 | jq -r .payload`
}

func (t *tailCmd) Run(ctx context.Context, con *console, conn *connection) error {
	w, err := connect(ctx, conn, ops.Watch)
	if err != nil {
		return err
	}
	defer w.Close()

	var shown uint
	err = w.Tail(ctx, ops.Tail{
		ContentType: string(t.Type), Service: string(t.To),
		Watching: func(on, of int) { t.status(con, on, of) },
		Dropped: func(n int) {
			con.notef("Fell behind and missed %s; the services did not.", count(n, "NSQ message"))
		},
		Show: func(messages []ops.Message) error {
			for _, m := range messages {
				if con.json {
					r := newRecord(string(t.Type), m)
					r.Attempt = m.Attempt
					con.encode(r)
				} else {
					con.printf("%s %s attempt %d, %s\n", m.Time.Format("15:04:05.000"), line(m.ID), m.Attempt, summary(m))
				}
				if shown++; shown == t.Count {
					return errEnough
				}
			}
			return con.flush()
		},
	})
	if errors.Is(err, errEnough) || ctx.Err() != nil {
		return nil // Ctrl-C is how a tail ends
	}
	return err
}

func (t *tailCmd) status(con *console, on, of int) {
	switch on {
	case of:
		con.notef("Watching %q.", t.Type)
	case 0:
		con.notef("%q has no channel within reach, and subscribing would drain its backlog. Waiting for a subscriber.", t.Type)
	default:
		con.notef("Watching %q on %d of %d nsqd; the rest have no channel for it, or are down.", t.Type, on, of)
	}
}
