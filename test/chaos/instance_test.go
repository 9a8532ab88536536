//go:build unix

package chaos

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

// services are the consumers. The ledger knows each by its index.
var services = [...]string{"billing", "shipping"}

// A part is the place of one instance in the colony, across its restarts.
type part struct {
	id      string
	service int // an index of services, or source
	// survives spares it kills and restarts, so that a leak has the whole run to grow.
	survives bool
}

// source publishes the events and reads the dead letters.
const source = -1

var cast = [...]part{
	{"source", source, true},
	{"billing-1", 0, true}, {"billing-2", 0, false}, {"billing-3", 0, false},
	{"shipping-1", 1, false}, {"shipping-2", 1, false}, {"shipping-3", 1, false},
}

// The lines that an instance prints.
const (
	started = "started" // it now acts on SIGTERM
	live    = "live"    // it has subscribed
)

// An instance is a child process that plays a part.
type instance struct {
	part
	*colony.Service
	ledger *ledger
	record *instanceRecord
	log    *slog.Logger
}

// runInstance takes the ledger's path, an index of cast, and the addresses of
// each server, joined by commas: first nsqlookupd, then the nsqd.
func runInstance(args []string) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	fmt.Println(started)

	l, _, err := openLedger(args[0])
	must(err)
	index, err := strconv.Atoi(args[1])
	must(err)
	var servers [][]string
	for _, addrs := range args[2:] {
		servers = append(servers, strings.Split(addrs, ","))
	}
	in := &instance{part: cast[index], ledger: l, record: &l.instances[index], log: slog.New(slog.NewTextHandler(surprises{}, nil))}
	link := testbed.NewLink(untilExit{})
	go in.obey(link, servers)

	name, _, _ := strings.Cut(in.id, "-")
	// A restarted nsqlookupd can take half a minute to list a node.
	opening, cancel := context.WithTimeout(ctx, settling)
	defer cancel()
	in.Service, err = colony.Open(opening, colony.Config{Name: name, ID: in.id, Lookupd: servers[0][:1], Dial: link.Dial, Logger: in.log})
	if ctx.Err() != nil && err != nil {
		return
	}
	must(err)

	var working sync.WaitGroup
	working.Go(func() {
		if err := in.subscribe(); ctx.Err() == nil {
			must(err)
			fmt.Println(live)
			in.work(ctx, &working)
		}
	})
	every(ctx, 10*time.Millisecond, in.answerProbe)

	leaving, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	if err := in.Shutdown(leaving); err != nil {
		in.log.Warn("shutdown ran out of time", "error", err) // as it may behind a broken link
	}
	working.Wait()
}

// obey breaks and heals the instance's link as the ledger says.
func (in *instance) obey(link *testbed.Link, servers [][]string) {
	var applied linkFault
	every(context.Background(), 10*time.Millisecond, func() {
		if f := linkFault(in.record.link.Load()); f != applied {
			applied = f
			f.apply(link, servers)
		}
	})
}

func (in *instance) answerProbe() {
	if !in.record.probe.Load() {
		return
	}
	runtime.GC()
	runtime.GC() // a sync.Pool takes two to empty
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	descriptors, err := os.ReadDir("/dev/fd")
	must(err)

	in.record.healthy.Store(in.Health() == nil && len(in.Members()) == len(cast))
	in.record.goroutines.Store(int64(runtime.NumGoroutine()))
	in.record.descriptors.Store(int64(len(descriptors)))
	in.record.heap.Store(int64(memory.HeapAlloc))
	in.record.probe.Store(false)
}

// every runs f at an interval until ctx ends.
func every(ctx context.Context, interval time.Duration, f func()) {
	for tick := time.Tick(interval); ctx.Err() == nil; <-tick {
		f()
	}
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// untilExit stands in for the test in a child, whose exit cleans up.
type untilExit struct{ testing.TB }

func (untilExit) Cleanup(func()) {}

// surprises passes on every log line but those about the planned failures.
type surprises struct{}

func (surprises) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte(errPlanned.Error())) {
		return len(line), nil
	}
	return os.Stderr.Write(line)
}
