package rpc

import (
	"sync"

	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// The transfers to one caller take turns at laneSlots slots, each for slotSize bytes that
// the caller has yet to confirm. So no other message waits behind more than that.
const laneSlots, slotSize = 4, 256 << 10

// A lane is what the transfers to one caller share.
type lane struct {
	slots chan struct{} // has an element for each slot that is in use
	users int           // guarded by transfers.mu
}

// A transfer is the responder's end of one large payload.
type transfer struct {
	id, caller uint64
	lane       *lane
	held       int // of the lane's slots; only the sending goroutine uses it
	answered   wait.Wakeup

	// transfers.mu guards these.
	received int
	declined bool
}

// release gives back all but so many slots.
func (t *transfer) release(keep int) {
	for ; t.held > max(keep, 0); t.held-- {
		<-t.lane.slots
	}
}

// transfers holds those that an instance is sending.
type transfers struct {
	mu    sync.Mutex
	last  uint64 // the last ID
	byID  map[uint64]*transfer
	lanes map[uint64]*lane // by caller
}

func (ts *transfers) open(caller uint64) *transfer {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if ts.byID == nil {
		ts.byID, ts.lanes = map[uint64]*transfer{}, map[uint64]*lane{}
	}
	if ts.lanes[caller] == nil {
		ts.lanes[caller] = &lane{slots: make(chan struct{}, laneSlots)}
	}
	ts.last++
	t := &transfer{id: ts.last, caller: caller, lane: ts.lanes[caller], answered: wait.NewWakeup()}
	t.lane.users++
	ts.byID[t.id] = t
	return t
}

func (ts *transfers) close(t *transfer) {
	t.release(0)
	ts.mu.Lock()
	defer ts.mu.Unlock()
	delete(ts.byID, t.id)
	if t.lane.users--; t.lane.users == 0 {
		delete(ts.lanes, t.caller)
	}
}

// answer takes a caller's Confirm or Decline. They may come in any order.
func (ts *transfers) answer(e *wire.Envelope) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if t := ts.byID[e.Answer]; t != nil {
		t.received, t.declined = max(t.received, int(min(e.Seq, maxPayload))), t.declined || e.Step == wire.Decline
		t.answered.Send()
	}
}

// progress returns how many bytes the caller has, and whether it wants no more.
func (ts *transfers) progress(t *transfer) (received int, declined bool) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return t.received, t.declined
}
