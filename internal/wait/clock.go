package wait

import (
	"sync/atomic"
	"time"
)

// A Clock is time.Now at half the cost, for use once per message. It reads the
// monotonic clock each time, and the wall clock only every few milliseconds.
// The zero value is ready to use.
type Clock struct{ base atomic.Pointer[time.Time] }

// Now returns the time.
func (c *Clock) Now() time.Time {
	if base := c.base.Load(); base != nil {
		if since := time.Since(*base); since < 10*time.Millisecond {
			return base.Add(since)
		}
	}
	now := time.Now()
	c.base.Store(&now)
	return now
}
