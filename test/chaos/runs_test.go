//go:build unix

package chaos

import (
	"fmt"
	"strconv"
	"strings"
	"sync/atomic"
	"time"
)

// maxRuns is more than six hours of faults can start.
const maxRuns = 1 << 16

// A runID names one process that played a part. Zero is none. It is also the end
// of the instance's ID, so that Members and the logs tell the runs of a part apart.
type runID uint32

// A runRecord is the life of one run. A zero moment has not come.
type runRecord struct {
	part                int
	started, subscribed moment
	stopping, stopped   moment // when Shutdown began and returned
	killed              moment
	late                atomic.Bool // Shutdown ran out of time

	// absent spans, for each part, the times at which this run had been out of
	// that part's roster for longer than longAbsence.
	absent [len(cast)]struct{ from, until moment }
}

// A moment is a time in the ledger. All processes read the same clock.
type moment struct{ atomic.Int64 }

func (m *moment) mark()           { m.Store(time.Now().UnixNano()) }
func (m *moment) markOnce()       { m.CompareAndSwap(0, time.Now().UnixNano()) }
func (m *moment) came() bool      { return m.Load() != 0 }
func (m *moment) time() time.Time { return time.Unix(0, m.Load()) }
func (m *moment) String() string  { return clock(m.time()) }

// clock is the form of every time in the test's log.
func clock(t time.Time) string { return t.Format("15:04:05.000") }

// newRun is for the test's goroutine.
func (l *ledger) newRun(part int) runID {
	id := runID(l.lastRun.Add(1))
	l.runs[id].part = part
	l.runs[id].started.mark()
	l.instances[part].run.Store(uint32(id))
	return id
}

// name returns the instance ID of a run.
func (l *ledger) name(id runID) string { return fmt.Sprint(cast[l.runs[id].part].id, ".", id) }

// runOf is the reverse of name.
func runOf(name string) runID {
	_, number, _ := strings.Cut(name, ".")
	id, _ := strconv.ParseUint(number, 10, 16) // zero if there is none
	return runID(id)
}

// describe returns the name of a run, and its life so far.
func (l *ledger) describe(id runID) string {
	r := &l.runs[id]
	life := "started " + r.started.String()
	for _, stage := range []struct {
		name string
		at   *moment
	}{{"subscribed", &r.subscribed}, {"Shutdown began", &r.stopping}, {"returned", &r.stopped}, {"killed", &r.killed}} {
		if stage.at.came() {
			life += ", " + stage.name + " " + stage.at.String()
		}
	}
	if r.late.Load() {
		life += ", out of time"
	}
	return l.name(id) + " (" + life + ")"
}
