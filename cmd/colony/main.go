// Command colony shows and operates a colony of services on NSQ. Run it with
// --help, or see docs/cli.md.
package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"
	"time"

	"github.com/alecthomas/kong"

	"github.com/colonymq/colony"
)

type commandLine struct {
	Up      upCmd      `cmd:"" help:"Run a local NSQ cluster, with nsqadmin."`
	Emit    emitCmd    `cmd:"" help:"Publish an event, or one for each line of input."`
	Call    callCmd    `cmd:"" help:"Send a request and print the response."`
	Gateway gatewayCmd `cmd:"" help:"Let HTTP clients call services and emit events."`
	Tail    tailCmd    `cmd:"" help:"Watch live traffic without taking any of it."`
	Ls      lsCmd      `cmd:"" help:"List services, backlogs and dead letters."`
	Graph   graphCmd   `cmd:"" help:"Print the flow between services as Mermaid."`
	Dead    deadCmd    `cmd:"" help:"List, replay or purge dead letters."`
	Pause   pauseCmd   `cmd:"" help:"Stop a service's handlers from starting; its events wait."`
	Resume  resumeCmd  `cmd:"" help:"End a pause."`
	Retire  retireCmd  `cmd:"" help:"Remove the channels of a service that is gone for good."`
	Drop    dropCmd    `cmd:"" help:"Delete the backlog of a content type that has no subscriber."`

	JSON       bool             `help:"Print data as JSON, one value a line."`
	Version    kong.VersionFlag `help:"Print the version."`
	Connection connection       `embed:"" group:"Connection flags:"`
}

const description = `See and operate a colony of services on NSQ.

Examples:

	colony up
	colony call greet Ada
	colony ls --lookupd nsq.internal:4161`

// The exit codes.
const (
	exitFailed       = 1
	exitUsage        = 2
	exitUnreachable  = 3
	exitNoResponders = 4
	exitResponder    = 5
	exitTimeout      = 6
	exitInterrupted  = 130
)

// An exitError chooses its exit code.
type exitError struct {
	error
	code int
}

func (e exitError) Unwrap() error { return e.error }

// errEnough ends a listing that has reached the number asked for.
var errEnough = errors.New("enough")

// inOurTerms words the library's errors for somebody who has flags, not a Config.
var inOurTerms = strings.NewReplacer(
	"colony: ", "", "Config.TLS", "--tls", "Config.AuthSecret", "COLONY_AUTH_SECRET", "AuthSecret", "COLONY_AUTH_SECRET",
	context.DeadlineExceeded.Error(), "timed out",
)

func main() { os.Exit(run(os.Args[1:])) }

func run(args []string) int {
	// When a pipe closes, the command must still requeue the dead letters that it holds.
	signal.Ignore(syscall.SIGPIPE)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	// A later signal kills. One that follows at once does not: timeout(1) sends two.
	context.AfterFunc(ctx, func() { time.AfterFunc(time.Second, stop) })

	trimVariables()
	var cli commandLine
	con := newConsole()
	parser := kong.Must(&cli,
		kong.Name("colony"), kong.Description(description), kong.Vars{"version": "colony " + version()}, gatewayDefaults,
		kong.Help(help), kong.ConfigureHelp(kong.HelpOptions{Compact: true, FlagsLast: true, WrapUpperBound: 100}),
		kong.BindTo(ctx, (*context.Context)(nil)), kong.Bind(con, &cli.Connection),
	)
	if len(args) == 0 {
		args = []string{"--help"}
	}
	command, err := parser.Parse(args)
	if err != nil {
		con.notef("colony: %v", err)
		if strings.HasPrefix(err.Error(), "unknown flag") {
			con.notef("Put -- before a payload or name that starts with a dash.")
		}
		con.notef("See colony --help.")
		return exitUsage
	}
	con.json, cli.Connection.log = cli.JSON, con

	err = command.Run()
	switch err = cmp.Or(err, con.flush()); {
	case err == nil, errors.Is(err, syscall.EPIPE):
		return 0
	case ctx.Err() != nil && !errors.As(err, new(drainError)):
		con.notef("colony: interrupted")
		return exitInterrupted
	}
	con.notef("colony: %s", inOurTerms.Replace(err.Error()))
	return exitCode(err)
}

// help leaves the connection flags out for up, which connects to nothing.
func help(options kong.HelpOptions, ctx *kong.Context) error {
	for _, flag := range ctx.Model.Flags {
		flag.Hidden = flag.Group != nil && ctx.Command() == "up"
	}
	return kong.DefaultHelpPrinter(options, ctx)
}

func exitCode(err error) int {
	if e, ok := errors.AsType[exitError](err); ok {
		return e.code
	}
	switch {
	case errors.Is(err, colony.ErrNoResponders), errors.Is(err, colony.ErrPaused):
		return exitNoResponders
	case errors.Is(err, context.DeadlineExceeded):
		return exitTimeout
	case errors.As(err, new(*colony.Error)), errors.Is(err, colony.ErrResponderLost):
		return exitResponder
	}
	return exitFailed
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
