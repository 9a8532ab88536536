// Bench measures colony beside NATS and go-nsq, and prints the result as Markdown.
//
//	go run .                  the headline table and the costs
//	go run . -rows wide/      the less common paths
//	go run . -rows call/256$ -cpuprofile cpu.out
//
// Every trial starts its own brokers, in their own processes, on loopback. A message that is lost, repeated or
// damaged fails its row and makes the exit status 1. A missed target does not.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"regexp"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"slices"
	"time"
)

var (
	pattern    = flag.String("rows", "", "run the rows whose name matches this `regexp` (default: all but wide/)")
	list       = flag.Bool("list", false, "print the names of the rows and exit")
	rounds     = flag.Int("rounds", 5, "trials of each side of a row")
	duration   = flag.Duration("time", 750*time.Millisecond, "measured time per trial, after a quarter as much warm-up")
	only       = flag.String("only", "", "run one `side`: colony or peer")
	cpuProfile = flag.String("cpuprofile", "", "write a CPU profile to `file`; implies -only colony")
	memProfile = flag.String("memprofile", "", "write an allocation profile to `file`; implies -only colony")
	chartFile  = flag.String("chart", "", "write an SVG chart of the ratios to `file`")
)

func main() {
	log.SetFlags(0)
	run := bench
	if os.Getenv(childEnv) != "" {
		run = child
	}
	if err := run(); err != nil {
		log.Fatal("bench: ", err)
	}
}

func bench() error {
	if err := parseFlags(); err != nil {
		return err
	}
	rows, err := selectRows()
	if err != nil {
		return err
	}
	if *list {
		for _, r := range rows {
			fmt.Printf("%-24s %s\n", r.name, r.title)
		}
		return nil
	}
	finishProfiles, err := startProfiles()
	if err != nil {
		return err
	}

	var outcomes []outcome
	var errs []error
	for _, r := range rows {
		o := compare(r)
		log.Printf("%-24s %s", r.name, o.progress())
		outcomes, errs = append(outcomes, o), append(errs, o.err)
	}
	errs = append(errs, finishProfiles())
	report(os.Stdout, outcomes)
	if *chartFile != "" {
		errs = append(errs, writeChart(*chartFile, outcomes))
	}
	return errors.Join(errs...)
}

func parseFlags() error {
	flag.Parse()
	if *only == "" && *cpuProfile+*memProfile != "" {
		*only = "colony" // a profile covers the whole process
	}
	switch {
	case flag.NArg() > 0:
		return fmt.Errorf("unexpected argument %q: select rows with -rows", flag.Arg(0))
	case *rounds < 1 || *duration <= 0:
		return errors.New("-rounds and -time must be positive")
	case *only != "" && *only != "colony" && *only != "peer":
		return fmt.Errorf("-only is %q, want colony or peer", *only)
	case *only != "" && *chartFile != "":
		return errors.New("-chart needs both sides")
	}
	return nil
}

func selectRows() ([]row, error) {
	if *pattern == "" && !*list {
		return slices.Concat(headline, costs), nil
	}
	re, err := regexp.Compile(*pattern)
	if err != nil {
		return nil, fmt.Errorf("-rows: %w", err)
	}
	rows := slices.DeleteFunc(slices.Concat(headline, costs, wide), func(r row) bool { return !re.MatchString(r.name) })
	if len(rows) == 0 {
		return nil, fmt.Errorf("no row matches %q: see -list", *pattern)
	}
	return rows, nil
}

// compare runs the rounds of one row. The sides take turns at going first, so that a machine that is getting
// busier or quieter favours neither.
func compare(r row) outcome {
	o := outcome{row: r}
	type turn struct {
		name    string
		run     side
		results *series
	}
	var turns []turn
	if *only != "peer" {
		turns = append(turns, turn{"colony", r.colony, &o.ours})
	}
	if *only != "colony" && r.peer != nil {
		turns = append(turns, turn{r.against, r.peer, &o.theirs})
	}
	n := *rounds
	if r.slow {
		n = min(n, 3)
	}
	for range n {
		for _, turn := range turns {
			watchdog := time.AfterFunc(5*time.Minute+2**duration, func() {
				debug.SetTraceback("all")
				panic("bench: " + r.name + " hangs")
			})
			res, err := runTrial(turn.run, r.work)
			watchdog.Stop()
			if err != nil {
				return outcome{row: r, err: fmt.Errorf("%s, %s: %w", r.name, turn.name, err)}
			}
			*turn.results = append(*turn.results, res)
		}
		slices.Reverse(turns)
	}
	return o
}

func startProfiles() (finish func() error, err error) {
	var cpu, mem *os.File
	if *memProfile != "" {
		if mem, err = os.Create(*memProfile); err != nil {
			return nil, err
		}
	}
	if *cpuProfile != "" {
		if cpu, err = os.Create(*cpuProfile); err != nil {
			return nil, err
		}
		if err = pprof.StartCPUProfile(cpu); err != nil {
			return nil, err
		}
	}
	return func() (err error) {
		if cpu != nil {
			pprof.StopCPUProfile()
			err = cpu.Close()
		}
		if mem != nil {
			runtime.GC() // the profile is only as recent as the last collection
			err = errors.Join(err, pprof.Lookup("allocs").WriteTo(mem, 0), mem.Close())
		}
		return err
	}, nil
}
