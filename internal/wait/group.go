package wait

import "sync/atomic"

// A Group is a sync.WaitGroup for goroutines that run users' code, and so may
// never end: its Wait has a limit.
type Group struct {
	running atomic.Int64
	idle    Signal
}

// Go runs f on a new goroutine.
func (g *Group) Go(f func()) {
	g.running.Add(1)
	go func() {
		defer func() {
			if g.running.Add(-1) == 0 {
				g.idle.Broadcast()
			}
		}()
		f()
	}()
}

// Wait returns nil once no goroutine runs.
func (g *Group) Wait(l Limit) error {
	return g.idle.Until(l, func() bool { return g.running.Load() == 0 })
}
