package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/colonymq/colony"
)

// maxInput bounds what is read as one payload. It is far above what nsqd takes
// by default, and the library checks the true limit.
const maxInput = 256 << 20

var errInputTooLarge = fmt.Errorf("%w: over %d MiB", colony.ErrTooLarge, maxInput>>20)

// outgoing holds the arguments that emit and call share.
type outgoing struct {
	Type    nonEmpty          `arg:"" help:"The content type."`
	Payload *verbatim         `arg:"" optional:"" help:"The payload. Without it, standard input is read."`
	Header  map[string]string `short:"H" mapsep:"none" placeholder:"KEY=VALUE" help:"A header; repeat for more."`
	To      nonEmpty          `placeholder:"SERVICE" help:"Send to this service alone."`
	ToID    nonEmpty          `name:"to-id" placeholder:"ID" help:"With --to, send to this instance alone."`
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
func (o *outgoing) payload(ctx context.Context, con *console) ([]byte, error) {
	if o.Payload != nil {
		return *o.Payload, nil
	}
	hintAtInput(con)
	payload, err := await(ctx, func() ([]byte, error) { return io.ReadAll(io.LimitReader(os.Stdin, maxInput+1)) })
	if len(payload) > maxInput {
		return nil, errInputTooLarge
	}
	return payload, err
}

func hintAtInput(con *console) {
	if isTerminal(os.Stdin) {
		con.notef("Reading standard input; end it with Ctrl-D.")
	}
}

type emitCmd struct {
	outgoing
	Lines bool `help:"Send each line of standard input as an event."`
}

func (*emitCmd) Help() string {
	return `Success means that nsqd has accepted every event.

Examples:

	colony emit order.placed '{"id": 7}'
	colony emit image/png --to thumbnailer < photo.png
	colony emit order.placed --lines < orders.jsonl`
}

func (e *emitCmd) Validate() error {
	if e.Lines && e.Payload != nil {
		return errors.New("--lines reads standard input, so it takes no payload")
	}
	return e.check()
}

func (e *emitCmd) Run(ctx context.Context, con *console, conn *connection) error {
	s, leave, err := conn.service(ctx)
	if err != nil {
		return err
	}
	defer leave()

	sent := 1
	if e.Lines {
		hintAtInput(con)
		start := time.Now()
		if sent, err = e.emitLines(ctx, con, s); err != nil {
			con.notef("nsqd accepted the first %s; some later ones may have been sent too.", count(sent, "line"))
			return err
		}
		con.notef("Sent %s in %v.", count(sent, "event"), rounded(time.Since(start)))
	} else {
		payload, err := e.payload(ctx, con)
		if err == nil {
			err = s.Publish(ctx, e.message(payload))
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

// emitLines publishes together whatever lines have arrived, so that a file goes
// in large bundles and a slow pipe's lines go at once.
func (e *emitCmd) emitLines(ctx context.Context, con *console, s *colony.Service) (sent int, err error) {
	input := bufio.NewScanner(os.Stdin)
	input.Buffer(make([]byte, 128<<10), maxInput)
	input.Split(wholeLines)
	var batch []colony.Message
	for {
		more, err := await(ctx, func() (bool, error) { return input.Scan(), input.Err() })
		if errors.Is(err, bufio.ErrTooLong) {
			return sent, errInputTooLarge
		}
		if !more {
			return sent, err
		}
		batch = batch[:0]
		for text := range bytes.Lines(input.Bytes()) {
			batch = append(batch, e.message(bytes.TrimSuffix(bytes.TrimSuffix(text, []byte("\n")), []byte("\r"))))
		}
		if err := s.Publish(ctx, batch...); err != nil {
			return sent, err
		}
		sent += len(batch)
		con.progressf("Sent %s", count(sent, "event"))
	}
}

// wholeLines is a bufio.SplitFunc that takes all the complete lines at once.
func wholeLines(data []byte, atEOF bool) (advance int, token []byte, err error) {
	if advance = bytes.LastIndexByte(data, '\n') + 1; atEOF {
		advance = len(data)
	}
	if advance == 0 {
		return 0, nil, nil
	}
	return advance, data[:advance], nil
}
