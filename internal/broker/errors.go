package broker

import (
	"errors"
	"log/slog"
	"sync/atomic"
)

var (
	// ErrClosed means that the Cluster has been closed.
	ErrClosed = errors.New("service is shut down")
	// ErrTooLarge means that a message exceeds a size limit.
	ErrTooLarge = errors.New("message too large")

	errDown    = errors.New("not connected")
	errRefused = errors.New("refused")
)

// A finalError is a refusal or a mistake in the settings: trying again will
// not help until somebody changes something.
type finalError struct{ error }

func (e finalError) Unwrap() error { return e.error }

// A mistake is a final error about an address that does not lead to exactly one
// nsqd. See [Cluster.Mistake].
type mistake struct{ error }

func (e mistake) Unwrap() error { return finalError(e) }

// An unreachable is the failure to open a TCP connection.
type unreachable struct{ error }

func (e unreachable) Unwrap() error { return e.error }

// A temporaryError has several causes, of which at least one is not final.
type temporaryError struct{ error }

func (e temporaryError) Unwrap() error { return e.error }

// IsFinal reports whether waiting or trying again is pointless.
func IsFinal(err error) bool {
	if err == nil || errors.As(err, new(temporaryError)) {
		return false
	}
	return errors.As(err, new(finalError)) || errors.Is(err, ErrTooLarge) || errors.Is(err, ErrClosed)
}

// An outage remembers why something is down, and logs its start and its end
// once each, however many attempts lie between.
type outage struct {
	log   *slog.Logger
	attrs []any // added to each record
	what  string

	err atomic.Pointer[error] // nil unless it is down
}

// logger adds the attributes only when there is something to log, because With
// runs the application's handler and an outage may be created under a lock.
func (o *outage) logger() *slog.Logger { return o.log.With(o.attrs...) }

// set records the result of an attempt; nil ends the outage. It may log, so the
// caller must hold no lock.
func (o *outage) set(err error) {
	if err == nil {
		if o.err.Swap(nil) != nil {
			o.logger().Info("colony: " + o.what + " has recovered")
		}
	} else if o.err.Swap(&err) == nil {
		o.logger().Warn("colony: "+o.what+" is unavailable", "error", err)
	}
}

func (o *outage) get() error {
	if err := o.err.Load(); err != nil {
		return *err
	}
	return nil
}
