package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
)

// A payload is its caller's number, its sequence number, and a stretch of noise that those two choose. One
// comparison then checks every byte, and catches a payload that was pieced together from two.
const idSize, offsets = 8, 1 << 10

var noise = func() []byte {
	b := make([]byte, 512*KiB+offsets)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return b
}()

var errDamaged = errors.New("a payload arrived damaged")

func body(caller, seq, size int) []byte { return noise[(caller*31+seq)%offsets:][:size-idSize] }

func fill(p []byte, caller, seq int) []byte {
	binary.LittleEndian.PutUint32(p, uint32(caller))
	binary.LittleEndian.PutUint32(p[4:], uint32(seq))
	copy(p[idSize:], body(caller, seq, len(p)))
	return p
}

func verify(p []byte, size int) (caller, seq int, err error) {
	if len(p) != size {
		return 0, 0, errDamaged
	}
	caller, seq = int(binary.LittleEndian.Uint32(p)), int(binary.LittleEndian.Uint32(p[4:]))
	return caller, seq, same(p[idSize:], body(caller, seq, size))
}

func same(got, want []byte) error {
	if !bytes.Equal(got, want) {
		return errDamaged
	}
	return nil
}

func buffers(n, size int) [][]byte {
	b := make([][]byte, n)
	for i := range b {
		b[i] = make([]byte, size)
	}
	return b
}

// A ledger proves that each event is handled exactly once, and bounds how far publishers run ahead. Each publisher
// has a ring of slots, and may reuse one only when its last event has arrived. There is no total for handlers to
// contend on.
type ledger struct {
	t     *trial
	ring  int // slots per publisher; a power of two
	slots []slot
}

type slot struct {
	awaited atomic.Uint32 // the sequence number in flight, plus one; 0 when the slot is free
	sent    int64         // when, if this event is timed; awaited guards it
}

func newLedger(t *trial) *ledger {
	return &ledger{t: t, ring: t.ahead / t.callers, slots: make([]slot, t.ahead)}
}

func (l *ledger) slot(caller, seq int) *slot { return &l.slots[caller*l.ring+seq&(l.ring-1)] }

func (s *slot) free() bool { return s.awaited.Load() == 0 }

// issue makes p the publisher's next event, as soon as there is room for it.
func (l *ledger) issue(p []byte, caller, seq int) error {
	fill(p, caller, seq)
	return l.expect(caller, seq)
}

// expect waits until an event's slot is free, and takes it.
func (l *ledger) expect(caller, seq int) error {
	s := l.slot(caller, seq)
	if err := l.t.await("an event", s.free); err != nil {
		return err
	}
	s.sent = 0
	if l.t.latency.wants(caller, seq) {
		s.sent = now()
	}
	s.awaited.Store(uint32(seq + 1))
	return nil
}

// receive is the event handler of every side.
func (l *ledger) receive(p []byte) {
	caller, seq, err := verify(p, l.t.size)
	if err != nil || caller >= l.t.callers {
		l.t.fail(errDamaged)
		return
	}
	s := l.slot(caller, seq)
	if s.awaited.Load() == uint32(seq+1) {
		sent := s.sent
		if s.awaited.CompareAndSwap(uint32(seq+1), 0) {
			if sent != 0 {
				l.t.latency.record(sent)
			}
			return
		}
	}
	l.t.fail(fmt.Errorf("event %d of publisher %d arrived twice", seq, caller))
}

// settle waits until every event that was issued has arrived.
func (l *ledger) settle() {
	for i := range l.slots {
		l.t.check(l.t.await("an event", l.slots[i].free))
	}
}
