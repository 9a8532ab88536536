//go:build unix

package chaos

import (
	"bytes"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

// A finding is a kind of broken promise that an instance can see for itself.
type finding int

const (
	repeatedLive finding = iota
	strayLive
	healthyDead
	brokenStream
	// From here on, only a gentle run fails: a crash or a partition may cause these.
	duplicateEvent
	repeatedRequest
	failedCall
	failedPublish
	lateShutdown
	findingKinds
)

var findingNames = [findingKinds]string{
	repeatedLive:    "multicast or direct events that one run repeated",
	strayLive:       "multicast or direct events that ran early or at the wrong instance",
	healthyDead:     "healthy unicast events that became dead letters",
	brokenStream:    "streams with mixed, missing or repeated rows",
	duplicateEvent:  "duplicate unicast events",
	repeatedRequest: "requests that started twice",
	failedCall:      "failed calls and streams",
	failedPublish:   "failed publishes of unicast events",
	lateShutdown:    "Shutdowns that ran out of time",
}

// Of each failed check, up to maxExamples cases are described. They are spaced in
// time, so that the first fault's burst does not hide all the others.
const (
	maxExamples = 20
	spacing     = 250 * time.Millisecond
)

// findings counts the cases of one kind, and keeps the text of some.
type findings struct {
	count, described atomic.Int64
	last             moment // of the latest example
	examples         [maxExamples][512]byte
}

func (in *instance) report(kind finding, format string, args ...any) {
	f, now := &in.ledger.findings[kind], time.Now()
	f.count.Add(1)
	if last := f.last.Load(); now.UnixNano()-last < int64(spacing) || !f.last.CompareAndSwap(last, now.UnixNano()) {
		return
	}
	if i := f.described.Add(1) - 1; i < maxExamples {
		copy(f.examples[i][:], clock(now)+" "+in.ledger.name(in.run)+": "+fmt.Sprintf(format, args...))
	}
}

// checkFindings fails the test for each finding that its faults do not explain.
func (w *world) checkFindings() {
	w.t.Helper()
	for kind := range findingKinds {
		f := &w.ledger.findings[kind]
		found := cases{count: f.count.Load()}
		if kind >= duplicateEvent && w.ledger.mode != gentle {
			w.t.Logf("%s, which these faults allow: %d", findingNames[kind], found.count)
			continue
		}
		for i := range min(f.described.Load(), maxExamples) {
			found.examples = append(found.examples, string(bytes.TrimRight(f.examples[i][:], "\x00")))
		}
		found.check(w.t, findingNames[kind])
	}
}

// cases are the violations of one check.
type cases struct {
	count    int64
	examples []string
}

func (c *cases) check(t *testing.T, what string) {
	t.Helper()
	if c.count > 0 {
		t.Errorf("%s: %d, among them:\n%s", what, c.count, strings.Join(c.examples, "\n"))
	}
}
