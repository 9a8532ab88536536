package broker

import (
	"errors"
	"log/slog"
	"sync"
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

// A passingError has several causes, of which at least one is not final.
type passingError struct{ error }

func (e passingError) Unwrap() error { return e.error }

// IsFinal reports whether waiting or trying again is pointless.
func IsFinal(err error) bool {
	if errors.As(err, new(passingError)) {
		return false
	}
	return errors.As(err, new(finalError)) || errors.Is(err, ErrTooLarge) || errors.Is(err, ErrClosed)
}

// An outage remembers why something is down, and logs its start and its end
// once each, however many attempts lie between.
type outage struct {
	log  *slog.Logger
	what string

	mu  sync.Mutex
	err error
}

// set records the result of an attempt; nil ends the outage.
func (o *outage) set(err error) {
	o.mu.Lock()
	was := o.err
	o.err = err
	o.mu.Unlock()
	switch {
	case was == nil && err != nil:
		o.log.Warn("colony: "+o.what+" is unavailable", "error", err)
	case was != nil && err == nil:
		o.log.Info("colony: " + o.what + " has recovered")
	}
}

func (o *outage) get() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.err
}
