package delivery

import "time"

const (
	// The queue asks for no more when this many envelopes or bytes wait.
	maxWaiting      = 16 << 10
	maxWaitingBytes = 8 << 20
	// RDY doubles freely up to freeReady. Beyond that it is at most twice the
	// number of messages in flight.
	freeReady = 256
	// passingReady is the RDY count for bundles that are finished as they arrive.
	passingReady = 64

	// tick is how often the queue looks at work that waits.
	tick = 50 * time.Millisecond
	// An envelope that has waited for handBackAfter is offered to other replicas.
	// The wait doubles with each hand-back, up to maxHandBackAfter, so that work
	// stops moving when all replicas are busy.
	handBackAfter, maxHandBackAfter = 100 * time.Millisecond, 3 * time.Second
	// loneHandBackAfter applies where there is no other replica. It keeps a bundle
	// with slow handlers within the time for which nsqd lets it stay in flight.
	loneHandBackAfter = time.Minute
	// maxPieces bounds the number of bundles into which a hand-back cuts one.
	maxPieces = 128
	// An isolated message has its link to itself for one tick, so that a crash is
	// counted against it alone, and for longIsolation if it has crashed before.
	longIsolation = 5 * time.Second
)

// prefetch decides the RDY count of one link. The count starts at one, doubles
// when a worker has nothing to do, and falls when envelopes wait.
type prefetch struct {
	ready    int
	inFlight int  // bundles that have arrived and are not complete
	tight    bool // more than half of ready has been in use since it last grew
	isolated bool // a message is to have the link to itself
}

// arrived counts a bundle. load is the number of messages that nsqd counts as in
// flight, which includes those whose FIN is not written yet.
func (p *prefetch) arrived(load int, queueFull bool) {
	p.inFlight++
	p.tight = p.tight || 2*load > p.ready
	if queueFull {
		p.ready = min(p.ready, max(1, load/2))
	}
}

// grow asks for more, because a worker is free and nothing waits.
func (p *prefetch) grow() {
	if !p.isolated && (p.tight || p.inFlight >= p.ready) {
		p.ready = max(p.inFlight+1, min(2*p.ready, max(freeReady, 2*p.inFlight)))
		p.tight = false
	}
}

// shrink stops asking for the given number of bundles, which have had to wait.
func (p *prefetch) shrink(waiting int) { p.ready = min(p.ready, max(1, p.inFlight-waiting)) }

func (p *prefetch) isolate() { p.ready, p.isolated = min(p.ready, 1), true }

// endIsolation lets one more message come if a worker is free for it.
func (p *prefetch) endIsolation(workerFree bool) {
	p.isolated, p.tight = false, false
	if workerFree {
		p.ready = max(p.ready, p.inFlight+1)
	}
}

// maxWait returns how long an envelope may wait for a worker before it is handed
// back. maxHold is how long nsqd lets a message stay in flight.
func maxWait(hops int, alone bool, maxHold time.Duration) time.Duration {
	if alone {
		return min(loneHandBackAfter, maxHold/4)
	}
	return min(handBackAfter<<min(hops, 8), maxHandBackAfter)
}

// pieceSize returns the size of the bundles in which n envelopes are handed
// back, if a replica can soon start the given number.
func pieceSize(n, soon int) int { return max(1, soon, (n+maxPieces-1)/maxPieces) }
