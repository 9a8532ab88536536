package delivery

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var errRefused = errors.New("refused")

// narrow runs a batch of n events and its parts, one run at a time, until none is left or the
// limit has passed. It returns the number of runs, and the time that the pauses took.
func narrow(n int, limit time.Duration, run func([]*Job) error) (runs int, took time.Duration) {
	from, fresh := new(bundle), new(batch)
	for i := range n {
		fresh.jobs = append(fresh.jobs, &Job{bundle: from, index: int32(i)})
	}
	rule, start := newNarrowing(Options{Attempts: 10, Backoff: time.Second}), time.Unix(1, 0)
	for (fresh != nil || rule.events > 0) && took < limit {
		now := start.Add(took)
		b := rule.next(fresh, now)
		if b == nil {
			took += time.Millisecond
			continue
		}
		b.startedAt, runs, fresh = now, runs+1, nil
		if err := run(b.jobs); err != nil {
			rule.failed(b, err, now)
		} else {
			rule.succeeded(now)
		}
	}
	return runs, took
}

func TestNarrowingEndsEachEventOnceInFewRuns(t *testing.T) {
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		n := 1 + random.IntN(1024)
		bad := random.Perm(n)[:min(n, random.IntN(6))]
		isBad := func(j *Job) bool { return slices.Contains(bad, int(j.index)) }
		ends := make([]int, n)

		runs, took := narrow(n, time.Hour, func(jobs []*Job) error {
			fails := slices.ContainsFunc(jobs, isBad)
			if !fails || len(jobs) == 1 {
				for _, job := range jobs {
					ends[job.index]++
				}
			}
			if fails {
				return errRefused
			}
			return nil
		})

		require.Equal(t, slices.Repeat([]int{1}, n), ends, "seed %d", seed)
		require.LessOrEqual(t, runs, 1+2*10*len(bad), "seed %d", seed)
		require.Less(t, took, time.Second, "seed %d", seed)
	}
}

// A traffic is a handler under steady load, in steps of a millisecond. Its runs end in any order.
type traffic struct {
	narrowing
	random        *rand.Rand
	workers, size int
	isBad         func(*Job) bool

	now     time.Time
	arrived []*Job
	retries map[time.Time][]*Job // by when they arrive
	running []*batch
	good    int // events that have yet to succeed
}

func (tr *traffic) arrive(index int32, attempts int, at time.Time) {
	job := &Job{bundle: new(bundle), index: index}
	job.bundle.Attempts, tr.retries[at] = attempts, append(tr.retries[at], job)
}

// step starts what may start, and ends about half of the runs. A batch gathers for up to 200 ms.
func (tr *traffic) step() {
	tr.arrived = append(tr.arrived, tr.retries[tr.now]...)
	delete(tr.retries, tr.now)
	for len(tr.running) < tr.workers {
		var fresh *batch
		if n := min(len(tr.arrived), tr.size); n == tr.size || n > 0 && (tr.now.UnixMilli()%200 == 0 || tr.paced()) {
			fresh = &batch{jobs: tr.arrived[:n:n]}
		}
		b := tr.next(fresh, tr.now)
		if b == nil {
			break
		}
		if b == fresh {
			tr.arrived = tr.arrived[len(b.jobs):]
		}
		b.startedAt, tr.running = tr.now, append(tr.running, b)
	}
	tr.now = tr.now.Add(time.Millisecond)
	tr.random.Shuffle(len(tr.running), func(i, j int) { tr.running[i], tr.running[j] = tr.running[j], tr.running[i] })
	half := len(tr.running) / 2
	for _, b := range tr.running[half:] {
		tr.end(b)
	}
	tr.running = tr.running[:half]
}

func (tr *traffic) end(b *batch) {
	if !slices.ContainsFunc(b.jobs, tr.isBad) {
		tr.good -= len(b.jobs)
		tr.succeeded(tr.now)
		return
	}
	tr.failed(b, errRefused, tr.now)
	if job := b.jobs[0]; len(b.jobs) == 1 && job.bundle.Attempts < 2 {
		tr.arrive(job.index, job.bundle.Attempts+1, tr.now.Add(time.Second))
	}
}

func TestScatteredBadEventsAndTheirRetriesAreNotMistakenForAnOutage(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		share, bad := []float64{0.01, 0.1, 0.3, 0.5}[seed%4], make([]bool, 1500)
		tr := &traffic{
			narrowing: newNarrowing(Options{Backoff: time.Second}), random: random, now: time.Unix(0, 0), retries: map[time.Time][]*Job{},
			workers: 8 << random.IntN(4), size: 10 << random.IntN(8), isBad: func(j *Job) bool { return bad[j.index] },
		}
		for i := range bad { // for three seconds
			if bad[i] = random.Float64() < share; !bad[i] {
				tr.good++
			}
			tr.arrive(int32(i), 0, tr.now.Add(time.Duration(2*i)*time.Millisecond))
		}
		for tr.now.Unix() < 10 && len(tr.retries)+len(tr.arrived)+len(tr.running)+tr.events > 0 {
			tr.step()
		}
		assert.Zero(t, tr.good, "seed %d: good events are left", seed)
		assert.Zero(t, tr.events, "seed %d: retries are left", seed)
	}
}

func TestRunsThatAllFailSlowDownToOneASecond(t *testing.T) {
	runs, _ := narrow(10_000, time.Minute, func([]*Job) error { return errRefused })
	assert.InDelta(t, 90, runs, 10)
}

func TestPermanentErrorsDoNotSlowTheRuns(t *testing.T) {
	runs, took := narrow(1000, time.Minute, func([]*Job) error { return Permanent{errRefused} })
	assert.Equal(t, 1999, runs)
	assert.Zero(t, took)
}

func TestRetryAfterDelaysTheParts(t *testing.T) {
	runs, took := narrow(4, time.Minute, func(jobs []*Job) error {
		if len(jobs) == 4 {
			return RetryAfter{errRefused, 5 * time.Second}
		}
		return nil
	})
	assert.Equal(t, 3, runs)
	assert.Equal(t, 5*time.Second, took)
}
