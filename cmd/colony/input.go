package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/ops"
)

const (
	// usualLimit is nsqd's default --max-msg-size. Only longer input is worth asking nsqd about.
	usualLimit = 1 << 20
	readSize   = 128 << 10
	longestBOM = 3
)

// An input is standard input. It stops reading a payload that nsqd would not take.
type input struct {
	r        io.Reader
	askLimit func() (int, error)
	limit    int // 0 until it has asked
}

func newInput(ctx context.Context, con *console, conn *connection) *input {
	if isTerminal(os.Stdin) {
		con.notef("Reading standard input; end it with Ctrl-D.")
	}
	return &input{r: os.Stdin, askLimit: func() (int, error) {
		w, err := connect(ctx, conn, ops.Watch)
		if err != nil {
			return 0, err
		}
		defer w.Close()
		return w.MaxMessage(), nil
	}}
}

// check returns an error if so many bytes cannot be one payload. The library checks the
// exact limit, which depends on the rest of the message.
func (in *input) check(what string, size int) (err error) {
	if size <= usualLimit {
		return nil
	}
	if in.limit == 0 {
		if in.limit, err = in.askLimit(); err != nil {
			return err
		}
	}
	if size > in.limit {
		return fmt.Errorf("%w: %s is longer than nsqd's --max-msg-size of %d bytes", colony.ErrTooLarge, what, in.limit)
	}
	return nil
}

// read waits for more input, and returns what has arrived.
func (in *input) read(ctx context.Context, buf []byte) (data []byte, atEOF bool, err error) {
	n, err := await(ctx, func() (int, error) { return in.r.Read(buf) })
	if errors.Is(err, io.EOF) {
		return buf[:n], true, nil
	}
	return buf[:n], false, err
}

// all returns the exact bytes of the input.
func (in *input) all(ctx context.Context) (payload []byte, err error) {
	for buf := make([]byte, readSize); ; {
		data, atEOF, err := in.read(ctx, buf)
		if err != nil {
			return nil, err
		}
		payload = append(payload, data...)
		if err := in.check("the input", len(payload)); err != nil || atEOF {
			return payload, err
		}
	}
}

// lines calls send with the lines that are not blank, without their line ends. It passes
// together whatever has arrived, so that a file goes in large bundles and a slow pipe's
// lines go at once. It returns how many lines it is done with, blank ones included.
func (in *input) lines(ctx context.Context, send func([][]byte) error) (done int, err error) {
	var text bytes.Buffer // decoded and not yet sent; between reads, a part of one line
	// A transform.Reader would yield only 4 KiB at a time.
	decoder := transform.NewWriter(&text, unicode.BOMOverride(transform.Nop))
	for buf, total := make([]byte, readSize), 0; ; {
		data, atEOF, err := in.read(ctx, buf)
		if err != nil {
			return done, err
		}
		searched := text.Len()
		total += len(data)
		// The decoder holds back the first bytes until they are enough for a byte order
		// mark. A first line that is shorter must not wait for the second.
		if _, err = decoder.Write(data); err == nil && (atEOF || total < longestBOM && bytes.HasSuffix(data, []byte("\n"))) {
			err = decoder.Close()
			decoder = transform.NewWriter(&text, transform.Nop)
		}
		if err != nil {
			return done, err
		}

		var whole []byte
		if atEOF {
			whole = text.Next(text.Len())
		} else if i := bytes.LastIndexByte(text.Bytes()[searched:], '\n'); i >= 0 {
			whole = text.Next(searched + i + 1)
		}
		payloads, n := splitLines(whole)
		if len(payloads) > 0 {
			if err := send(payloads); err != nil {
				return done, err
			}
		}
		done += n
		if err := in.check(fmt.Sprint("line ", done+1), text.Len()); err != nil || atEOF {
			return done, err
		}
	}
}

// splitLines returns the lines that are not blank, and the number of all lines.
func splitLines(text []byte) (payloads [][]byte, n int) {
	for line := range bytes.Lines(text) {
		if n++; len(bytes.TrimSpace(line)) > 0 {
			payloads = append(payloads, bytes.TrimSuffix(bytes.TrimSuffix(line, []byte("\n")), []byte("\r")))
		}
	}
	return payloads, n
}
