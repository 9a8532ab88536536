package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/gateway"
	"github.com/colonymq/colony/internal/ops"
)

// waitForMore is how long call waits, after the first response, to see whether it is the last.
const waitForMore = 250 * time.Millisecond

type callCmd struct {
	outgoing
	All      bool          `help:"Print every response of every responder, not just the first."`
	CacheKey string        `placeholder:"KEY" help:"Make it a cached query with this key."`
	CacheTTL time.Duration `name:"cache-ttl" placeholder:"DURATION" help:"How long the service is to keep the response."`
	Raw      bool          `help:"Write payloads exactly, to a file or pipe: no escapes and no added newline."`
}

func (*callCmd) Help() string {
	return `Payloads go to standard output; who answered, and how fast, to standard error. At a terminal, a missing payload is an empty one.

Examples:

	colony call greet Ada
	colony call status --all --timeout 2s
	colony call price sku-7 --cache-key sku-7 --cache-ttl 1m
	colony call thumbnail --raw < photo.png > small.png`
}

func (c *callCmd) Validate() error {
	switch {
	case c.CacheKey != "" && c.CacheTTL <= 0:
		return errors.New("--cache-key needs a positive --cache-ttl")
	case c.CacheKey == "" && c.CacheTTL != 0:
		return errors.New("--cache-ttl needs --cache-key")
	case c.CacheKey != "" && c.All:
		return errors.New("--cache-key does not work with --all, since the cache holds one response")
	case c.Raw && isTerminal(os.Stdout):
		return errors.New("--raw does not write to a terminal; redirect standard output")
	}
	return c.check()
}

func (c *callCmd) Run(ctx context.Context, con *console, conn *connection) error {
	if c.Raw && con.json {
		return exitError{errors.New("--raw does not work with --json"), exitUsage}
	}
	if c.Payload == nil && isTerminal(os.Stdin) {
		c.Payload = new(verbatim)
	}
	payload, err := c.payload(ctx, con, conn)
	if err != nil {
		return err
	}
	s, leave, err := conn.service(ctx, ops.Name)
	if err != nil {
		return err
	}
	defer leave()

	request := c.message(payload)
	request.CacheKey, request.CacheTTL = c.CacheKey, c.CacheTTL
	start := time.Now()
	switch {
	case c.All:
		return c.gather(ctx, con, s, request, start)
	case c.CacheKey == "":
		return c.first(ctx, con, s, leave, request, start)
	}
	response, err := s.Call(ctx, request)
	return c.conclude(con, response, err, start)
}

// first prints the response that Call would return, and says if it is not the only one.
// Call cannot tell that, so it gathers.
func (c *callCmd) first(ctx context.Context, con *console, s *colony.Service, leave func(), request colony.Message, start time.Time) error {
	var fallback colony.Message // for want of an answer: a handler's error, else a loss, else an empty response
	failure, answered := colony.ErrResponderLost, false
	for m, err := range s.Gather(ctx, request) {
		switch empty := err == nil && len(m.Payload) == 0 && len(m.Header) == 0; {
		case answered && empty:
		case answered:
			leave() // first, or the end of the loop would cancel the responders, which Call does not
			if m.FromName == "" {
				con.notef("More responses may follow; --all waits for them.")
			} else {
				con.notef("This is the first of several responses; --all prints them all.")
			}
			return nil
		case err == nil && !empty:
			if err := c.show(con, m, time.Since(start)); err != nil {
				leave()
				return err
			}
			answered = true
			defer time.AfterFunc(waitForMore, leave).Stop() // which ends the gather with an error
		case m.FromName == "":
			failure = errors.Unwrap(err) // without the word "gather"
		case fallback.Err == nil, err != nil && errors.Is(fallback.Err, colony.ErrResponderLost):
			fallback, failure = m, m.Err
		}
	}
	if answered {
		return nil
	}
	if failure != nil {
		failure = fmt.Errorf("call %.200q: %w", request.ContentType, failure)
	}
	if failure != nil && fallback.Err == nil {
		return failure
	}
	return c.conclude(con, fallback, failure, start)
}

// conclude prints the one response of a call, if there is one.
func (c *callCmd) conclude(con *console, response colony.Message, err error, start time.Time) error {
	if response.FromName == "" {
		return err
	}
	if showErr := c.show(con, response, time.Since(start)); showErr != nil || err == nil {
		return showErr
	}
	return exitError{errors.New("the call failed"), exitCode(err)}
}

func (c *callCmd) gather(ctx context.Context, con *console, s *colony.Service, request colony.Message, start time.Time) error {
	failed := 0
	for response, err := range s.Gather(ctx, request) {
		if response.FromName == "" {
			return err
		}
		if err != nil {
			failed++
		}
		if err := c.show(con, response, time.Since(start)); err != nil {
			return err
		}
	}
	if failed > 0 {
		return exitError{fmt.Errorf("%s failed", count(failed, "responder")), exitResponder}
	}
	return nil
}

// show prints one response or failure.
func (c *callCmd) show(con *console, m colony.Message, elapsed time.Duration) error {
	who := sender(m.FromName, m.FromID)
	refusal, refused := errors.AsType[*colony.Error](m.Err)
	switch {
	case con.json:
		con.encode(responseRecord(m, elapsed))
	case refused:
		con.notef("%s failed after %v: %s", who, rounded(elapsed), line(refusal.Error()))
	case m.Err != nil: // it names the responder
		con.notef("Failed after %v: %s", rounded(elapsed), line(inOurTerms.Replace(m.Err.Error())))
	default:
		source := ""
		if m.CacheHit {
			source = " from its cache"
		}
		con.notef("%s answered in %v%s%s", who, rounded(elapsed), source, headers(m.Header))
		c.showPayload(con, string(m.Payload))
	}
	return con.flush()
}

func (c *callCmd) showPayload(con *console, payload string) {
	if c.Raw {
		con.printf("%s", payload)
		return
	}
	text := block(payload)
	if text != payload && !isTerminal(os.Stdout) {
		con.notef("The payload is shown with escapes; --raw writes it exactly.")
	}
	con.printf("%s\n", strings.TrimSuffix(text, "\n"))
}

func responseRecord(m colony.Message, elapsed time.Duration) record {
	r := newRecord(m.ContentType, ops.Message{
		ID: m.MessageID, Time: m.Time, FromName: m.FromName, FromID: m.FromID, Header: m.Header, Payload: m.Payload, Err: m.Err,
	})
	r.CacheHit, r.ElapsedMS = m.CacheHit, float64(elapsed.Microseconds())/1000
	if m.Err != nil {
		r.Payload = gateway.Payload{}
	}
	if e, ok := errors.AsType[*colony.Error](m.Err); ok {
		r.Error, r.ErrorCode = e.Text, e.Code
	}
	return r
}

// rounded drops the digits of a duration that are noise.
func rounded(d time.Duration) time.Duration {
	if d < 100*time.Millisecond {
		return d.Round(10 * time.Microsecond)
	}
	return d.Round(time.Millisecond)
}
