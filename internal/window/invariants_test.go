package window

import (
	"time"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wire"
)

// These are the documented bounds. They are repeated here so that a change to the
// package's constants fails a test.
const (
	promisedWindow, promisedBytes = 8 << 20, 32 << 20
	promisedAbsence               = 30 * time.Second
)

// An expectation is what a history knows of a peer without looking into the sender.
type expectation struct {
	sent, unacknowledged, got, missed numbers.Set

	excused  int       // the bundles before this index need no longer be kept
	heard    time.Time // when it last answered, returned, or began to owe an answer
	busy     time.Time // when its latest answer came, if that said that it had no room
	away     time.Time // zero while it is in the roster
	returned bool
	blocking time.Duration // how long it has made senders wait since its latest answer or return
}

func (h *history) expectSent(p *peer, index int) {
	if len(p.unacknowledged) == 0 {
		p.heard = h.now()
	}
	p.sent.Add(rangeOf(index))
	p.unacknowledged.Add(rangeOf(index))
}

func (h *history) expectPresence(p *peer) {
	switch isLive := h.presence(p.token) == live; {
	case isLive && !p.away.IsZero():
		p.away, p.heard, p.blocking, p.returned = time.Time{}, h.now(), 0, true
	case !isLive && p.away.IsZero():
		p.away = h.now()
	}
}

func (h *history) expectAcknowledged(p *peer, c *wire.Control) {
	held := c.Numbers[0].Set
	h.check(held.Intersect(p.got).Len()+held.Intersect(p.missed).Len() == held.Len(), "only what is held or missed is acknowledged")
	p.unacknowledged.Remove(held...)
	p.heard, p.busy, p.blocking = h.now(), time.Time{}, 0
	if c.Busy {
		p.busy = h.now()
	}
}

func (h *history) expectMissed(p *peer, set numbers.Set, count int) {
	news := set.Subtract(p.got).Subtract(p.missed)
	h.check(count == news.Len(), "each missed envelope is counted once")
	h.check(set[len(set)-1].End <= rangeOf(p.excused).First, "nothing is reported as missed that should have been kept")
	p.missed.Add(news...)
	h.seen["missed"] += count
}

func (h *history) bytesFrom(index int) int { return h.offsets[len(h.offsets)-1] - h.offsets[index] }

func (h *history) isSilent(p *peer) bool { return h.now().Sub(p.heard) >= maxSilence }

// oldest returns the index of the first bundle that a peer has yet to acknowledge.
func (h *history) oldest(p *peer) int {
	if len(p.unacknowledged) == 0 {
		return len(h.offsets) - 1
	}
	return int(p.unacknowledged[0].First-1) / perBundle
}

// checkKept compares the sender's memory with what it may and must hold.
func (h *history) checkKept() {
	count := len(h.offsets) - 1
	firstKept, firstOwed := count-len(h.sender.bundles), count
	// The bundle with which a sender learns of a return can be one too many.
	h.check(h.bytesFrom(firstKept) <= promisedBytes+h.maxBody+overhead, "the kept bytes are bounded")
	for _, p := range h.peers {
		switch {
		case h.presence(p.token) == left:
			p.excused = count
		case !p.away.IsZero() && h.now().Sub(p.away) >= promisedAbsence:
			p.excused = count
			h.seen["expiry"]++
		case !p.away.IsZero() || h.isSilent(p):
			for ; h.bytesFrom(p.excused) > promisedBytes; p.excused++ {
				h.seen["overflow"]++
			}
		}
		firstOwed = min(firstOwed, h.oldest(p))
		if firstKept > p.excused {
			dropped := numbers.Range{First: rangeOf(p.excused).First, End: rangeOf(firstKept).First}
			h.check(len(p.unacknowledged.Touching(dropped)) == 0, "a bundle is kept until it is acknowledged or out of bounds")
		}
	}
	h.check(firstKept >= firstOwed, "what everyone has acknowledged is released")
}

// checkBlocking compares whom senders wait for with whom they may and must wait for.
func (h *history) checkBlocking() {
	blocked := h.sender.blocker() != 0
	for _, p := range h.peers {
		blocks := false
		if rc := h.sender.receivers[p.token]; blocked && rc != nil {
			alone := h.sender
			alone.receivers = map[uint64]*receiver{p.token: rc}
			blocks = alone.blocker() == p.token
		}
		full := !p.busy.IsZero() && h.now().Sub(p.busy) <= fullFor
		behind := h.bytesFrom(h.oldest(p)) >= promisedWindow
		switch {
		case !p.away.IsZero():
			h.check(!blocks, "nobody waits for an absent receiver")
		case full:
			h.check(blocks, "a full receiver blocks senders")
			h.seen["full"]++
		case !behind:
			h.check(!blocks, "a receiver that keeps up and has room blocks nobody")
		case h.isSilent(p):
			h.check(!blocks, "nobody waits for a silent receiver")
			h.seen["silence"]++
		case h.oldest(p) >= p.excused:
			h.check(blocks, "a receiver that is far behind blocks senders")
			h.seen["behind"]++
		}
		// The wait for a receiver that was full when it stopped is bounded above, by fullFor.
		if blocks && !full {
			p.blocking += tick
			h.check(p.blocking <= roster.Lease, "a dead or frozen receiver blocks senders for one lease at most")
		}
	}
}

func (h *history) checkEnd() {
	for _, p := range h.peers {
		if p.wakes == forever {
			continue
		}
		h.check(len(p.sent.Subtract(p.got).Subtract(p.missed)) == 0, "each envelope arrives or is reported as missed")
		h.check(p.got.Len()+p.missed.Len() == p.sent.Len(), "nothing arrives that was not sent")
		h.check(p.troubled || len(p.missed) == 0, "a receiver that stays live misses nothing")
		if p.returned && len(p.missed) == 0 {
			h.seen["repair"]++
		}
	}
	h.sender.tick(h.now().Add(promisedAbsence), h.presence, true)
	h.check(len(h.sender.bundles) == 0, "no bundle is kept for the dead")
	h.sender.tick(h.now().Add(roster.LostTTL+tick), h.presence, true)
	h.check(len(h.sender.receivers) == 0, "the dead are forgotten")
}
