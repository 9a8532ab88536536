package replica

import "time"

// A clock keeps the time by which replicas order their writes. It runs at the
// rate of the monotonic clock, and jumps ahead to any later time that it hears
// of. So the replicas agree to within a message's delay, however wrong their
// wall clocks are, and a write that follows another always has a later stamp.
type clock struct {
	start  time.Time
	offset int64 // shared time minus local time
	last   int64 // the latest time given out or heard of
}

func newClock(start time.Time) clock { return clock{start: start, offset: start.UnixNano()} }

// local returns the time since the clock was made, which the package calls local
// time. It is the only method that may be called without the Store's lock.
func (c *clock) local() int64 { return int64(time.Since(c.start)) }

// tick returns a shared time later than any before. The result is even, because
// the odd time after a claim's stamp is reserved for the value that it loads.
func (c *clock) tick(local int64) int64 {
	c.last = (max(c.last, local+c.offset) + 2) &^ 1
	return c.last
}

// observe moves the clock forward to a peer's time, if that is later.
func (c *clock) observe(shared, local int64) {
	c.last, c.offset = max(c.last, shared), max(c.offset, shared-local)
}

// toLocal and toShared convert an expiry, where 0 means never.
func (c *clock) toLocal(shared int64) int64 {
	if shared == 0 {
		return 0
	}
	return max(shared-c.offset, 1)
}

func (c *clock) toShared(local int64) int64 {
	if local == 0 {
		return 0
	}
	return local + c.offset
}
