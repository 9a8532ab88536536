package colony

import (
	"sync"
	"time"

	"github.com/colonymq/colony/internal/intake"
	"github.com/colonymq/colony/internal/wire"
)

const (
	maxWaitingBytes = 16 << 20
	// seatOverhead is about what a parcel and its timer take, beside the bundle.
	seatOverhead = 512
)

// A waitingRoom keeps multicast and direct messages until their retry or their
// NotBefore is due. In nsqd they would wait on an ephemeral channel, and vanish
// with a lost connection, or unseen at Shutdown.
type waitingRoom struct {
	mu     sync.Mutex
	seats  map[*intake.Parcel]*time.Timer
	bytes  int
	closed bool
}

// admit has a copy of the records run when they are due, and reports false if
// there is no room.
func (w *waitingRoom) admit(sub *subscription, from *intake.Parcel, b wire.Bundle) bool {
	body := b.Encode()
	b, err := wire.Decode(body) // now it points into a buffer of its own
	p := &intake.Parcel{Bundle: b, From: from.From, Topic: from.Topic, Size: len(body) + seatOverhead}

	w.mu.Lock()
	defer w.mu.Unlock()
	if err != nil || w.closed || w.bytes > maxWaitingBytes {
		return false
	}
	if w.seats == nil {
		w.seats = map[*intake.Parcel]*time.Timer{}
	}
	w.bytes += p.Size
	w.seats[p] = time.AfterFunc(time.Until(wire.Time(b.Due)), func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.seats[p] != nil {
			delete(w.seats, p)
			w.bytes -= p.Size
			sub.put(p, p.From.Via)
		}
	})
	return true
}

// close hands back all who wait, and admits no more.
func (w *waitingRoom) close(sub *subscription) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for p, timer := range w.seats {
		timer.Stop()
		sub.queue.Divert(p, func(records [][]byte) { sub.handBack(p, records, len(records)) })
	}
	w.seats, w.closed = nil, true
}

func (w *waitingRoom) isClosed() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.closed
}
