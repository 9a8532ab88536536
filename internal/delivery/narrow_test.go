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

// The runs of many workers end in any order, so the last ones may all be failures.
func TestScatteredBadEventsAndTheirRetriesAreNotMistakenForAnOutage(t *testing.T) {
	isBad := func(j *Job) bool { return j.index%10 == 0 }
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		rule, now := newNarrowing(Options{Backoff: time.Second}), time.Unix(1, 0)
		workers := 1 + random.IntN(64)
		for attempts := range 3 {
			from, fresh := new(bundle), new(batch)
			from.Attempts = attempts
			for i := range int32(300) {
				if job := (&Job{bundle: from, index: i}); attempts == 0 || isBad(job) {
					fresh.jobs = append(fresh.jobs, job)
				}
			}
			for running := []*batch(nil); fresh != nil || rule.events > 0 || len(running) > 0; now = now.Add(time.Millisecond) {
				for len(running) < workers {
					b := rule.next(fresh, now)
					if b == nil {
						break
					}
					b.startedAt, running, fresh = now, append(running, b), nil
				}
				if len(running) == 0 {
					continue
				}
				i := random.IntN(len(running))
				if b := running[i]; slices.ContainsFunc(b.jobs, isBad) {
					rule.failed(b, errRefused, now)
				} else {
					rule.succeeded(now)
				}
				running = slices.Delete(running, i, i+1)
			}
			require.False(t, rule.paced(), "seed %d, attempt %d", seed, attempts+1)
		}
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
