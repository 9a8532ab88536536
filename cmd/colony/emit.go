package main

import (
	"context"
	"errors"
	"time"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/ops"
)

// outgoing holds the arguments that emit and call share.
type outgoing struct {
	Type    nonEmpty  `arg:"" help:"The content type."`
	Payload *verbatim `arg:"" optional:"" help:"The payload. Without it, standard input is read."`
	Header  header    `short:"H" placeholder:"'KEY: VALUE'" help:"A header, as for curl or as KEY=VALUE; repeat for more."`
	To      nonEmpty  `placeholder:"SERVICE" help:"Send to this service alone."`
	ToID    nonEmpty  `name:"to-id" placeholder:"ID" help:"With --to, send to this instance alone."`
}

func (o *outgoing) check() error {
	if o.ToID != "" && o.To == "" {
		return errors.New("--to-id needs --to")
	}
	return nil
}

func (o *outgoing) message(payload []byte) colony.Message {
	return colony.Message{ContentType: string(o.Type), Payload: payload, Header: o.Header, ToName: string(o.To), ToID: string(o.ToID)}
}

// payload returns the argument or, without one, all of standard input.
func (o *outgoing) payload(ctx context.Context, con *console, conn *connection) ([]byte, error) {
	if o.Payload != nil {
		return *o.Payload, nil
	}
	return newInput(ctx, con, conn).all(ctx)
}

type emitCmd struct {
	outgoing
	Lines bool `help:"Send each line of standard input as an event, except blank ones."`
	Bare  bool `help:"Send plain NSQ messages, for consumers that do not use colony."`
}

func (*emitCmd) Help() string {
	return `Success means that nsqd has accepted every event.

Examples:

	colony emit order.placed '{"id": 7}' -H 'tenant: acme'
	colony emit image/png --to thumbnailer < photo.png
	colony emit order.placed --lines < orders.jsonl
	colony emit clicks --bare --lines < clicks.log`
}

func (e *emitCmd) Validate() error {
	switch {
	case e.Lines && e.Payload != nil:
		return errors.New("--lines reads standard input, so it takes no payload")
	case e.Bare && (e.Header != nil || e.To != ""):
		return errors.New("--bare does not work with --header or --to, since a plain NSQ message is only its payload")
	}
	return e.check()
}

func (e *emitCmd) Run(ctx context.Context, con *console, conn *connection) error {
	s, leave, err := conn.service(ctx, ops.Name)
	if err != nil {
		return err
	}
	defer leave()

	sent := 0
	send := func(payloads [][]byte) error {
		if err := e.publish(ctx, s, payloads); err != nil {
			return err
		}
		sent += len(payloads)
		return nil
	}
	if e.Lines {
		start, unsure := time.Now(), false
		lines, err := newInput(ctx, con, conn).lines(ctx, func(payloads [][]byte) error {
			con.progressf("Sent %s", count(sent, "event"))
			err := send(payloads)
			unsure = err != nil
			return err
		})
		if err != nil {
			if sent > 0 {
				con.notef("nsqd accepted the first %s.", count(lines, "line"))
			}
			if unsure {
				con.notef("Some lines from line %d on may have been sent all the same.", lines+1)
			}
			return err
		}
		skipped := ""
		if lines > sent {
			skipped = ", and skipped " + count(lines-sent, "blank line")
		}
		con.notef("Sent %s in %v%s.", count(sent, "event"), rounded(time.Since(start)), skipped)
	} else {
		payload, err := e.payload(ctx, con, conn)
		if err == nil {
			err = send([][]byte{payload})
		}
		if err != nil {
			return err
		}
		con.notef("Sent 1 event of %s.", count(len(payload), "byte"))
	}
	if con.json {
		con.encode(map[string]any{"content_type": e.Type, "sent": sent})
	}
	return nil
}

func (e *emitCmd) publish(ctx context.Context, s *colony.Service, payloads [][]byte) error {
	if e.Bare {
		return s.PublishBare(ctx, string(e.Type), payloads...)
	}
	messages := make([]colony.Message, len(payloads))
	for i, payload := range payloads {
		messages[i] = e.message(payload)
	}
	return s.Publish(ctx, messages...)
}
