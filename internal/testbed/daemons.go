package testbed

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"reflect"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/nsqio/nsq/nsqd"
	"github.com/nsqio/nsq/nsqlookupd"
)

const (
	roleNSQD    = "nsqd"
	roleLookupd = "nsqlookupd"

	loopback = "127.0.0.1"
	anyPort  = loopback + ":0"

	// listening is the line that a daemon prints once it holds its ports.
	listening = "listening"
)

// runNSQD stands in for NSQ's own program, which does not build as a dependency.
func runNSQD(args []string) error {
	opts := nsqd.NewOptions()
	opts.TCPAddress, opts.HTTPAddress, opts.HTTPSAddress = anyPort, anyPort, anyPort
	opts.BroadcastAddress = loopback
	opts.LogLevel = nsqd.LOG_WARN
	if err := parseFlags(opts, args); err != nil {
		return err
	}
	logger := &nsqdLogger{quiet: opts.LogLevel > nsqd.LOG_INFO, saved: make(chan struct{})}
	opts.Logger, opts.LogLevel = logger, min(opts.LogLevel, nsqd.LOG_INFO)
	d, err := nsqd.New(opts)
	if err != nil {
		return err
	}
	if err := d.LoadMetadata(); err != nil {
		return err
	}
	if err := d.PersistMetadata(); err != nil {
		return err
	}
	return serve(d.Main, func() {
		go d.Exit()
		<-logger.saved
	})
}

// nsqdLogger watches for the line that says that Exit has written everything to
// disk. After it, Exit waits for clients that have not sent the protocol magic,
// which one behind a frozen link never does.
type nsqdLogger struct {
	quiet bool // drop INFO lines
	saved chan struct{}
}

func (l *nsqdLogger) Output(_ int, line string) error {
	if line == "INFO: NSQ: stopping subsystems" {
		close(l.saved)
	}
	if !l.quiet || !strings.HasPrefix(line, "INFO: ") {
		fmt.Fprintln(os.Stderr, time.Now().Format("15:04:05.000000"), line)
	}
	return nil
}

func runLookupd(args []string) error {
	opts := nsqlookupd.NewOptions()
	opts.TCPAddress, opts.HTTPAddress = anyPort, anyPort
	opts.BroadcastAddress = loopback
	opts.LogLevel = nsqlookupd.LOG_WARN
	if err := parseFlags(opts, args); err != nil {
		return err
	}
	d, err := nsqlookupd.New(opts)
	if err != nil {
		return err
	}
	// nsqlookupd has nothing to save, and its Exit waits for silent clients.
	return serve(d.Main, func() {})
}

// serve runs a daemon until it fails or SIGTERM arrives.
func serve(main func() error, exit func()) error {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	failed := make(chan error, 1)
	go func() { failed <- main() }()
	fmt.Println(listening)
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		exit()
		return nil
	}
}

// parseFlags sets the fields of an NSQ options struct by their `flag` tags.
func parseFlags(opts any, args []string) error {
	flags := flag.NewFlagSet(os.Getenv(roleEnv), flag.ContinueOnError)
	flags.Usage = func() {}
	for field, value := range reflect.ValueOf(opts).Elem().Fields() {
		if name := field.Tag.Get("flag"); name != "" {
			defineFlag(flags, name, value.Addr().Interface())
		}
	}
	if err := flags.Parse(args); err != nil {
		return err
	}
	if flags.NArg() > 0 {
		return fmt.Errorf("%q is not a flag", flags.Arg(0))
	}
	return nil
}

func defineFlag(flags *flag.FlagSet, name string, field any) {
	switch p := field.(type) {
	case flag.Value:
		flags.Var(p, name, "")
	case *string:
		flags.StringVar(p, name, *p, "")
	case *bool:
		flags.BoolVar(p, name, *p, "")
	case *int64:
		flags.Int64Var(p, name, *p, "")
	case *time.Duration:
		flags.DurationVar(p, name, *p, "")
	case *[]string:
		flags.Func(name, "", func(s string) error { *p = append(*p, s); return nil })
	case *int:
		if name == "tls-required" {
			flags.BoolFunc(name, "", func(s string) (err error) { *p, err = parseTLSRequired(s); return err })
		} else {
			flags.IntVar(p, name, *p, "")
		}
	default:
		flags.Func(name, "", func(string) error { return errors.New("testbed does not support this flag") })
	}
}

func parseTLSRequired(s string) (int, error) {
	if s == "tcp-https" {
		return nsqd.TLSRequiredExceptHTTP, nil
	}
	if required, err := strconv.ParseBool(s); !required {
		return nsqd.TLSNotRequired, err
	}
	return nsqd.TLSRequired, nil
}
