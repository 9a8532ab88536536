package rpc

import (
	"sync/atomic"
	"time"
)

const (
	// A handler that takes longer than slowHandler gains more from spreading its calls
	// over the replicas than from their sharing a bundle.
	slowHandler = time.Millisecond
	// returnTrip is the time allowed for a response to reach its caller.
	returnTrip = 5 * time.Millisecond
)

// A runTime estimates how long a handler takes, as TCP does a round trip. Concurrent
// updates may overwrite each other, which only skips a sample.
type runTime struct{ mean, deviation, probed atomic.Int64 }

// observe takes the duration of one run. If that was cut short, the whole run would
// have taken longer.
func (r *runTime) observe(d time.Duration, cutShort bool) {
	mean, deviation := r.mean.Load(), r.deviation.Load()
	if cutShort {
		d *= 2
	}
	switch miss := int64(d) - mean; {
	case cutShort && miss < 0:
	case d < slowHandler/4 && mean < int64(slowHandler/4): // not worth a write that all workers would contend for
	case mean == 0:
		r.mean.Store(int64(d))
	default:
		r.mean.Store(mean + miss/8)
		r.deviation.Store(deviation + (max(miss, -miss)-deviation)/8)
	}
}

func (r *runTime) isSlow() bool { return r.mean.Load() > int64(slowHandler) }

// fits reports whether a run that starts now is likely to be answered in time. left is
// what remains of the request's time, and waited is what it has spent.
//
// A request that has used less than a quarter of its time always fits. It has not been
// held up, and its caller knows best what it needs.
func (r *runTime) fits(left, waited time.Duration) bool {
	mean := r.mean.Load()
	return left > 3*waited || left > time.Duration(mean+mean/4+2*r.deviation.Load())+returnTrip
}

// probe reports whether a request that does not fit is to run all the same. Now and then
// one does, to correct an estimate that has become too high.
func (r *runTime) probe(now int64) bool {
	last := r.probed.Load()
	return now-last > int64(time.Second)+4*r.mean.Load() && r.probed.CompareAndSwap(last, now)
}
