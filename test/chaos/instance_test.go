//go:build unix

package chaos

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/standby"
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
	index   int // in cast
	run     runID
	lookout lookout
	ledger  *ledger
	record  *instanceRecord
	log     *slog.Logger
}

// runInstance takes the ledger's path, the run's ID, and the addresses of
// each server, joined by commas: first nsqlookupd, then the nsqd.
func runInstance(args []string) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	fmt.Println(started)

	l, _, err := openLedger(args[0])
	must(err)
	run := runOf(args[1])
	life := &l.runs[run]
	index := life.part
	var servers [][]string
	for _, addrs := range args[2:] {
		servers = append(servers, strings.Split(addrs, ","))
	}
	in := &instance{
		part: cast[index], index: index, run: run, ledger: l, record: &l.instances[index],
		log: slog.New(slog.NewTextHandler(surprises{}, nil)),
	}
	network := newNetwork(servers)
	go in.obey(network)

	name, _, _ := strings.Cut(in.id, "-")
	// A restarted nsqlookupd can take half a minute to list a node.
	opening, cancel := context.WithTimeout(standby.WithWaits(ctx, l.mode.waits()), settling)
	defer cancel()
	in.Service, err = colony.Open(opening, colony.Config{
		Name: name, ID: args[1], Lookupd: servers[0][:1], Copies: l.copies, Dial: network.dial, Logger: in.log,
	})
	if ctx.Err() != nil && err != nil {
		return
	}
	must(err)

	var working sync.WaitGroup
	working.Go(func() {
		if err := in.subscribe(); ctx.Err() == nil {
			must(err)
			life.subscribed.mark()
			fmt.Println(live)
			in.work(ctx, &working)
		}
	})
	every(ctx, 10*time.Millisecond, in.answerProbe)

	in.shutDown(life)
	working.Wait()
}

func (in *instance) shutDown(life *runRecord) {
	limit := 2 * time.Second // which a broken link may outlast
	if in.ledger.mode == gentle {
		limit = 2 * gentlePatience
	}
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	life.stopping.mark()
	if err := cmp.Or(in.Shutdown(ctx), ctx.Err()); err != nil {
		life.late.Store(true)
		in.report(lateShutdown, "it began at %v: %v", &life.stopping, err)
	}
	life.stopped.mark()
}

// obey breaks and heals the instance's network as the ledger says.
func (in *instance) obey(n *network) {
	var applied linkFault
	every(context.Background(), 10*time.Millisecond, func() {
		if f := linkFault(in.record.link.Load()); f != applied {
			applied = f
			n.apply(f)
		}
		if r := reset(in.record.reset.Swap(0)); r != 0 {
			n.reset(r)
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

// surprises passes on every log line but those about the planned failures.
type surprises struct{}

func (surprises) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte(errPlanned.Error())) {
		return len(line), nil
	}
	return os.Stderr.Write(line)
}
