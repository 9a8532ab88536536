package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"text/tabwriter"
	"time"

	"golang.org/x/term"
)

const progressEvery = 200 * time.Millisecond

// A console writes data to standard output and all else to standard error.
// One goroutine writes the data; any may write the rest.
type console struct {
	json bool
	out  *bufio.Writer // keeps its first error for flush

	mu        sync.Mutex
	live      bool // standard error is a terminal
	showing   bool // a progress line is on it
	lastShown time.Time
}

func newConsole() *console {
	c := &console{live: isTerminal(os.Stderr), lastShown: time.Now()}
	c.out = bufio.NewWriterSize(stdout{c}, 64<<10)
	return c
}

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

// stdout is standard output, which may share a screen with the progress line.
type stdout struct{ c *console }

func (s stdout) Write(p []byte) (int, error) {
	_, _ = s.c.Write(nil)
	return os.Stdout.Write(p)
}

// printf writes data. Text from outside must have been through [line].
func (c *console) printf(format string, args ...any) { fmt.Fprintf(c.out, format, args...) }

// encode writes a value as one line of JSON.
func (c *console) encode(v any) {
	var text strings.Builder
	enc := json.NewEncoder(&text)
	enc.SetEscapeHTML(false)
	if err := enc.Encode(v); err != nil {
		panic(err) // every value here is made of strings and numbers
	}
	c.printf("%s", inertJSON(text.String()))
}

func (c *console) flush() error { return c.out.Flush() }

// Write writes to standard error, in place of the progress line.
func (c *console) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.showing {
		c.showing = false
		fmt.Fprint(os.Stderr, "\r\x1b[K")
	}
	if len(p) == 0 {
		return 0, nil
	}
	return os.Stderr.Write(p)
}

// notef tells the user something.
func (c *console) notef(format string, args ...any) {
	fmt.Fprintln(c, block(fmt.Sprintf(format, args...)))
}

// progressf shows, on a terminal, how far long work has come.
func (c *console) progressf(format string, args ...any) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.live && time.Since(c.lastShown) >= progressEvery {
		c.showing, c.lastShown = true, time.Now()
		fmt.Fprintf(os.Stderr, "\r%s\x1b[K", fmt.Sprintf(format, args...))
	}
}

// confirm returns nil if the user says yes.
func (c *console) confirm(ctx context.Context, question string) error {
	fmt.Fprintf(c, "%s [y/N] ", line(question))
	answer, err := await(ctx, func() (string, error) { return bufio.NewReader(os.Stdin).ReadString('\n') })
	if err != nil || !isTerminal(os.Stdin) {
		fmt.Fprintln(c)
	}
	switch answer = strings.ToLower(strings.TrimSpace(answer)); {
	case answer == "y", answer == "yes":
		return nil
	case answer == "" && err != nil:
		return errors.New("no answer, so nothing was removed; --yes skips the question")
	}
	return errors.New("nothing was removed")
}

// await runs a read of standard input, which cannot be cancelled, and abandons
// it if ctx ends first. The process is then about to exit.
func await[T any](ctx context.Context, read func() (T, error)) (T, error) {
	var value, zero T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = read()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-ctx.Done():
		return zero, ctx.Err()
	}
}

// table writes rows in aligned columns, with every cell made inert.
func table(w io.Writer, rows [][]any) {
	tw := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = line(fmt.Sprint(cell))
		}
		fmt.Fprintln(tw, strings.Join(cells, "\t"))
	}
	tw.Flush()
}
