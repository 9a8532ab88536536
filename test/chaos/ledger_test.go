//go:build unix

package chaos

import (
	"os"
	"sync/atomic"
	"syscall"
	"unsafe"
)

const (
	cacheKeys = 16
	// The ledger is a sparse file, so room that is not used costs nothing.
	maxEvents = 1 << 24
	maxWrites = 1 << 22
)

// A ledger is memory that the test and all its children share. What a process
// wrote there outlives its SIGKILL, and no fault of the network can reach it.
type ledger struct {
	// Orders from the test.
	mode    mode         // set before any child starts
	copies  int          // for Config.Copies; likewise
	stretch int64        // of the intervals between live events; likewise
	busy    atomic.Bool  // send live events, make calls and use the cache
	release atomic.Int64 // publish the events below this number

	instances [len(cast)]instanceRecord
	services  [len(services)]serviceRecord

	accepted, publishErrors          atomic.Int64
	answered, unanswered, misrouted  atomic.Int64
	hits, misses, stale, readErrors  atomic.Int64
	written, writeErrors, lastTicket atomic.Int64
	streams, streamErrors            atomic.Int64
	findings                         [findingKinds]findings

	lastRun atomic.Int64
	runs    [maxRuns]runRecord

	liveIssued, liveAccepted, publicationCount atomic.Int64
	publications                               [maxPublications]publication
	liveEvents                                 [maxLiveEvents]liveEvent

	// requests holds, for each recent request, its number times maxRuns plus the run
	// that started it last.
	lastRequest atomic.Int64
	requests    [recentRequests][len(cast)]atomic.Int64

	// finished holds, for the ticket of each cache write that succeeded, the last
	// ticket that had been drawn by then.
	finished [maxWrites]atomic.Int64
}

type instanceRecord struct {
	// The test sets these.
	run   atomic.Uint32 // the latest runID
	link  atomic.Uint32 // a linkFault
	reset atomic.Uint32 // a reset, which the instance clears

	// The test sets probe, and the instance clears it once it has filled in the rest.
	probe                         atomic.Bool
	healthy                       atomic.Bool
	goroutines, descriptors, heap atomic.Int64
}

type serviceRecord struct {
	// While the test has behind set, the handlers of unicast events wait.
	behind atomic.Bool
	// newest holds, for each key, the highest ticket of a write that succeeded.
	newest [cacheKeys]atomic.Int64
	events [maxEvents]eventRecord
}

type eventRecord struct {
	handled, dead atomic.Uint32
	by            atomic.Uint32 // the run that handled it last
}

// openLedger maps a ledger file, which it creates if need be.
func openLedger(path string) (l *ledger, unmap func() error, err error) {
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, nil, err
	}
	defer f.Close()
	const size = unsafe.Sizeof(*l)
	if err := f.Truncate(int64(size)); err != nil {
		return nil, nil, err
	}
	memory, err := syscall.Mmap(int(f.Fd()), 0, int(size), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	if err != nil {
		return nil, nil, err
	}
	return (*ledger)(unsafe.Pointer(&memory[0])), func() error { return syscall.Munmap(memory) }, nil
}

// A fate says what one service did with the accepted events.
type fate struct {
	handled, dead int64
	duplicates    int64 // handled or dead-lettered once more
	wronged       int64 // dead letters that the handler would have taken
	lost          []span
}

// A span is a range of event numbers, both ends included.
type span struct{ first, last int64 }

func (l *ledger) fate(service int) (f fate) {
	for n := range l.accepted.Load() {
		event := &l.services[service].events[n]
		handled, dead := event.handled.Load(), event.dead.Load()
		switch last := len(f.lost) - 1; {
		case handled > 0:
			f.handled++
		case dead > 0:
			if f.dead++; !isPoison(n) {
				f.wronged++
			}
		case last >= 0 && f.lost[last].last == n-1:
			f.lost[last].last = n
		default:
			f.lost = append(f.lost, span{n, n})
		}
		f.duplicates += max(int64(handled+dead)-1, 0)
	}
	return f
}

// wrote records that the cache write with a ticket has succeeded.
func (l *ledger) wrote(service, key int, ticket int64) {
	l.written.Add(1)
	l.finished[ticket].Store(l.lastTicket.Load())
	newest := &l.services[service].newest[key]
	for old := newest.Load(); old < ticket && !newest.CompareAndSwap(old, ticket); {
		old = newest.Load()
	}
}

// precedes reports whether one write had succeeded before another began. Writes
// that overlap may take effect in either order, and one that failed at any time.
func (l *ledger) precedes(ticket, other int64) bool {
	finished := l.finished[ticket].Load()
	return finished != 0 && finished < other
}
