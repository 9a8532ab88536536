// Package wait holds what colony's parts need to wait: for a change of state,
// for goroutines or before a retry, and always within a limit.
package wait

import "sync"

// A Signal wakes everyone who waits for some state to change. The zero value
// is ready to use.
type Signal struct {
	mu   sync.Mutex
	next chan struct{}
}

// Next returns a channel that the next Broadcast closes. Call it before
// looking at the state, or a change in between is missed.
func (s *Signal) Next() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next == nil {
		s.next = make(chan struct{})
	}
	return s.next
}

// Broadcast wakes the waiters.
func (s *Signal) Broadcast() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.next != nil {
		close(s.next)
		s.next = nil
	}
}

// Until checks ok now and after each Broadcast, and returns when it holds or
// the limit is reached.
func (s *Signal) Until(l Limit, ok func() bool) error {
	for {
		next := s.Next()
		if ok() {
			return nil
		}
		if err := l.For(next); err != nil {
			return err
		}
	}
}

// A Wakeup tells one goroutine that there is something to do. It stays pending
// until that goroutine receives it, and several pending ones count as one.
type Wakeup chan struct{}

// NewWakeup returns a Wakeup that is not pending.
func NewWakeup() Wakeup { return make(Wakeup, 1) }

// Send never blocks.
func (w Wakeup) Send() {
	select {
	case w <- struct{}{}:
	default:
	}
}
