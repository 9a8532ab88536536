package delivery

import (
	"cmp"
	"errors"
	"slices"
	"time"
)

const (
	// freeFailures is how many runs may fail in a row before the next ones are spaced out.
	freeFailures = 8
	// outageFailures is more than a few bad events cause in a row, even in the largest batch.
	outageFailures = 24
	// turns is the number of ways in which such runs are chosen; see [narrowing.next].
	turns = 3
	// The pause between such runs grows to the first delay of a retry, within these bounds.
	minPause, maxPause = 25 * time.Millisecond, time.Second
)

// narrowing decides which batch runs next, and when. It has no lock, clock or I/O.
//
// A batch that fails is split, and its parts run again, until an event fails alone. Only
// that uses an attempt. While a database is down, this would take two runs for each
// event. That case differs from many bad events only in that no run succeeds. So
// failures in a row slow the runs down, and the first success ends that.
//
// Some failures say nothing about the database, and do not count: see [narrowing.counts].
type narrowing struct {
	longestPause time.Duration

	parts       []*batch
	events      int       // in parts
	succeededAt time.Time // of the last success
	failures    int       // that count, since then
	probes      int       // runs since then that have waited for a pause; the pause doubles after each round of turns
	last        time.Time // of the last failure that counts, or of a start since then
}

func newNarrowing(o Options) narrowing {
	return narrowing{longestPause: min(max(o.Backoff, minPause), maxPause)}
}

func (n *narrowing) succeeded(now time.Time) { n.succeededAt, n.failures, n.probes = now, 0, 0 }

// counts reports whether the failure of a run suggests that every run would fail. It does
// not if the error blames an event, if another run succeeded while this one was under way,
// or if the batch has an event that has failed alone before.
func (n *narrowing) counts(b *batch, err error) bool {
	return !errors.As(err, new(Permanent)) && !b.startedAt.Before(n.succeededAt) && !slices.ContainsFunc(b.jobs, (*Job).failedBefore)
}

// failed takes a batch whose run has failed. It keeps the parts, unless there is one event.
func (n *narrowing) failed(b *batch, err error, now time.Time) {
	if n.counts(b, err) {
		n.failures, n.last = n.failures+1, now
	}
	if len(b.jobs) == 1 {
		return
	}
	delay, _ := chosenDelay(err)
	for _, jobs := range halves(b.jobs) {
		n.keep(jobs, now.Add(delay))
	}
}

// halves splits jobs in two. Those that have failed before are the likely cause, and so
// are set apart first. The jobs of one bundle keep their order.
func halves(jobs []*Job) [2][]*Job {
	var first, again []*Job
	for _, job := range jobs {
		if job.failedBefore() {
			again = append(again, job)
		} else {
			first = append(first, job)
		}
	}
	if len(first) == 0 || len(again) == 0 {
		return [2][]*Job{jobs[:len(jobs)/2], jobs[len(jobs)/2:]}
	}
	return [2][]*Job{first, again}
}

func (j *Job) failedBefore() bool { return j.bundle.Attempts > 0 }

// paced reports whether runs are being spaced out.
func (n *narrowing) paced() bool { return n.failures > freeFailures }

// outage reports whether so many runs have failed that the next is unlikely to succeed.
func (n *narrowing) outage() bool { return n.failures > outageFailures }

// resumeAt returns the earliest time for the next run.
func (n *narrowing) resumeAt() time.Time {
	if !n.paced() {
		return time.Time{}
	}
	return n.last.Add(min(time.Millisecond<<min(n.probes/turns, 16), n.longestPause))
}

// next returns the batch to run now, or nil. It chooses among the parts and fresh, which is
// a batch that has not run yet, or nil.
func (n *narrowing) next(fresh *batch, now time.Time) (b *batch) {
	if now.Before(n.resumeAt()) {
		return nil
	}
	if !n.paced() {
		return cmp.Or(n.take(now, smaller), fresh)
	}
	// The aim is now any success. One event that has not failed yet is the best chance if bad
	// events are scattered, and the fresh batch or the largest part if they are not.
	switch turn := n.probes % turns; {
	case turn == 0 && fresh != nil:
		b = fresh
	case turn == 1:
		b = cmp.Or(n.take(now, avoidingRetries(larger)), fresh)
	default:
		b = cmp.Or(n.firstOf(n.take(now, avoidingRetries(smaller))), fresh)
	}
	if b != nil {
		n.probes, n.last = n.probes+1, now
	}
	return b
}

func smaller(a, b *batch) bool { return len(a.jobs) < len(b.jobs) }
func larger(a, b *batch) bool  { return smaller(b, a) }

// avoidingRetries returns an order of parts in which those with retries come last.
func avoidingRetries(better func(a, b *batch) bool) func(a, b *batch) bool {
	return func(a, b *batch) bool {
		if retries := b.jobs[0].failedBefore(); retries != a.jobs[0].failedBefore() { // halves has set them apart
			return retries
		}
		return better(a, b)
	}
}

// firstOf returns the first event of a part, which may be nil, and keeps the others.
func (n *narrowing) firstOf(part *batch) *batch {
	if part != nil && len(part.jobs) > 1 {
		n.keep(part.jobs[1:], part.due)
		part.jobs = part.jobs[:1]
	}
	return part
}

func (n *narrowing) keep(jobs []*Job, due time.Time) {
	n.parts, n.events = append(n.parts, &batch{jobs: jobs, part: true, due: due}), n.events+len(jobs)
}

// take removes and returns the best of the parts that are due, or nil.
func (n *narrowing) take(now time.Time, better func(a, b *batch) bool) (best *batch) {
	for _, part := range n.parts {
		if !now.Before(part.due) && (best == nil || better(part, best)) {
			best = part
		}
	}
	n.remove(func(part *batch) bool { return part == best })
	return best
}

// remove takes out the parts that match.
func (n *narrowing) remove(match func(*batch) bool) (removed []*batch) {
	n.parts = slices.DeleteFunc(n.parts, func(part *batch) bool {
		if !match(part) {
			return false
		}
		removed, n.events = append(removed, part), n.events-len(part.jobs)
		return true
	})
	return removed
}
