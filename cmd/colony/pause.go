package main

import (
	"context"
	"fmt"

	"github.com/colonymq/colony/internal/ops"
)

type pauseCmd struct{ target }

func (*pauseCmd) Help() string {
	return `Handlers that are running finish, and no other starts. Events and retries wait, and calls fail at once. The pause lasts through restarts, and reaches nsqd that join later. Without a content type, it also covers those that the service begins to handle later.

Multicast and direct events wait in the replicas' memory. Their senders wait once that holds 64 MiB, and they become dead letters if the replica shuts down.

Examples:

	colony pause billing
	colony pause billing order.placed`
}

func (p *pauseCmd) Run(ctx context.Context, con *console, conn *connection) error {
	return setPaused(ctx, con, conn, p.filter(), true)
}

type resumeCmd struct{ target }

func (*resumeCmd) Help() string {
	return `It ends a pause, whether that was made with colony pause or by pausing the service's channel in nsqadmin.

Examples:

	colony resume billing
	colony resume billing order.placed`
}

func (r *resumeCmd) Run(ctx context.Context, con *console, conn *connection) error {
	return setPaused(ctx, con, conn, r.filter(), false)
}

func setPaused(ctx context.Context, con *console, conn *connection, f ops.Filter, paused bool) error {
	client, err := connect(ctx, conn, ops.Join)
	if err != nil {
		return err
	}
	defer client.Close()
	s := client.Survey(ctx, f)
	if s.Err != nil {
		con.notef("Some servers did not answer. The service's replicas bring them up to date when they return: %v", s.Err)
	}
	contentTypes, err := client.SetPaused(ctx, s, f, paused)
	if err != nil {
		return err
	}
	for _, contentType := range contentTypes {
		if con.json {
			con.encode(map[string]any{"service": f.Service, "content_type": contentType, "paused": paused})
		}
	}
	if topics := s.PausedTopics(f); len(topics) > 0 && !paused {
		return fmt.Errorf("the handlers are not paused now, but nsqd holds back the paused topic %s from all its subscribers; unpause the topic in nsqadmin", quoted(topics))
	}
	verb, what := "Resumed", fmt.Sprintf("%q in %q", f.ContentType, f.Service)
	if paused {
		verb = "Paused"
	}
	if f.ContentType == "" {
		what = fmt.Sprintf("all handlers of %q", f.Service)
	}
	con.notef("%s %s.", verb, what)
	return nil
}
