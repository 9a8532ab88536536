package delivery

import (
	"errors"
	"time"

	"github.com/colonymq/colony/internal/wait"
)

const (
	// After isolateAfter crashes with a bundle in flight, its messages are
	// published one by one, so that a further crash is due to one of them.
	isolateAfter = 2
	// A message that crashes the process this many times while running alone
	// becomes a dead letter, even if it has attempts left.
	poisonAfter = 3

	maxBackoff = 5 * time.Minute
)

var errPoison = errors.New("the process died each time it handled this message")

// Permanent marks a handler's error as one that a retry cannot cure.
type Permanent struct{ Err error }

func (p Permanent) Error() string { return p.Err.Error() }
func (p Permanent) Unwrap() error { return p.Err }

// RetryAfter marks a handler's error with the delay before the next attempt.
type RetryAfter struct {
	Err   error
	Delay time.Duration
}

func (r RetryAfter) Error() string { return r.Err.Error() }
func (r RetryAfter) Unwrap() error { return r.Err }

// chosenDelay returns the delay that a handler's error asks for, if it does.
func chosenDelay(err error) (time.Duration, bool) {
	r, ok := errors.AsType[RetryAfter](err)
	if !ok || errors.As(err, new(Permanent)) {
		return 0, false
	}
	return r.Delay, true
}

// history is what a receiver knows of the earlier deliveries of a bundle.
type history struct {
	attempts int  // used up before the bundle was published
	crashes  int  // deliveries since then that no live replica has accounted for
	isolated bool // the message travels alone, because of earlier crashes
	oversize bool // see bundle.oversize
}

// attempt returns the number of the present attempt, from 1.
func (h history) attempt() int { return h.attempts + h.crashes + 1 }

// mustIsolate reports whether the messages should now be tried one at a time.
func (h history) mustIsolate() bool { return h.crashes >= isolateAfter && !h.isolated && !h.oversize }

// isPoison reports whether a message that travels alone should be given up. One
// crash is never enough, since another message may have caused it.
func (h history) isPoison(maxAttempts int) bool {
	usedUp := h.crashes >= isolateAfter && h.attempt() > maxAttempts
	return h.isolated && (usedUp || h.crashes >= poisonAfter) || h.oversize && usedUp
}

// retryDelay returns the delay after a failed attempt, or false if the message
// is to become a dead letter.
func (o Options) retryDelay(attempt int, err error) (time.Duration, bool) {
	if attempt >= o.Attempts || errors.As(err, new(Permanent)) {
		return 0, false
	}
	if delay, ok := chosenDelay(err); ok {
		return delay, true
	}
	return wait.Backoff(o.Backoff, max(o.Backoff, maxBackoff), attempt-1), true
}
