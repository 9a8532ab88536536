package window

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
)

const (
	// Senders wait while a receiver is maxUnacknowledged bytes behind.
	maxUnacknowledged = 8 << 20
	// For a receiver that nobody waits for, at most maxKept bytes are kept, and for
	// at most maxAbsence.
	maxKept, maxAbsence = 32 << 20, roster.DormantTTL
	// maxSilence is how long senders wait for a receiver that owes an answer. With
	// one tick added, it is still less than a lease.
	maxSilence = roster.Lease - 2*tick
	// A receiver that has no room says so at each tick. If it stops, it has room.
	fullFor = time.Second

	// A bundle is sent again after resendAfter, and then at growing intervals.
	resendAfter, maxResendPause = 3 * tick, 2 * time.Second
	// maxResend bounds one resend, so that it fits in the receiver's inbox.
	maxResend = 4096

	// overhead is about the memory that a kept bundle takes beside its body.
	overhead = 96
)

// A presence is what the roster says of an instance.
type presence int

const (
	live   presence = iota
	absent          // it is not in the roster, or is between two calls of Consume
	left            // it has said goodbye, or wants the content type no more
)

// A sender keeps the bundles of one sequence until each of their receivers has
// acknowledged them. It has no lock, clock or I/O of its own.
type sender struct {
	bundles   []bundle // by number
	end       int      // the offset of the next bundle
	receivers map[uint64]*receiver
	released  [][]byte // bodies that the owner may use again
}

type bundle struct {
	numbers.Range
	body   []byte
	offset int // the size of all bundles before it, ever
	sent   time.Time
	resent bool // a connection may still be writing the body
}

// A receiver is an instance that has yet to acknowledge something, or has no room.
type receiver struct {
	owed numbers.Set // it may reach back to bundles that are no longer kept

	heard       time.Time // when it last answered, or began to owe an answer
	silent      bool      // it has not answered for maxSilence
	absentSince time.Time // zero while it is in the roster
	expired     bool      // it has been absent for maxAbsence
	fullUntil   time.Time // zero while it has room

	resendAt time.Time
	resends  int // since it last acknowledged anything
	turns    int // resends in all
}

func (r *receiver) waitedFor() bool { return !r.silent && r.absentSince.IsZero() }

// A target is an instance for which a bundle is meant.
type target struct {
	token    uint64
	presence presence
}

// keep adds a bundle, whose numbers must be higher than any before.
func (s *sender) keep(r numbers.Range, body []byte, to []target, now time.Time) {
	s.bundles = append(s.bundles, bundle{Range: r, body: body, offset: s.end, sent: now})
	s.end += len(body) + overhead
	for _, t := range to {
		rc := s.receiver(t.token)
		if len(rc.owed) == 0 {
			rc.heard = now
		}
		rc.follow(t.presence, now)
		rc.owed.Add(r)
	}
	s.trim()
}

func (s *sender) receiver(token uint64) *receiver {
	if s.receivers == nil {
		s.receivers = map[uint64]*receiver{}
	}
	if s.receivers[token] == nil {
		s.receivers[token] = new(receiver)
	}
	return s.receivers[token]
}

// withdraw takes back a bundle whose publishing has failed.
func (s *sender) withdraw(r numbers.Range) {
	for _, rc := range s.receivers {
		rc.owed.Remove(r)
	}
	s.trim()
}

// acknowledge records what a receiver holds, and whether it has room for more.
func (s *sender) acknowledge(token uint64, held numbers.Set, full bool, now time.Time) {
	rc := s.receiver(token)
	if rc.owed.Overlaps(held) {
		rc.owed.Remove(held...)
		rc.resends = 0
	}
	rc.heard, rc.silent, rc.fullUntil = now, false, time.Time{}
	if full {
		rc.fullUntil = now.Add(fullFor)
	}
	s.trim()
}

// index returns the position of the first bundle that ends after a number.
func (s *sender) index(n uint64) int {
	i, _ := slices.BinarySearchFunc(s.bundles, n+1, func(b bundle, end uint64) int { return cmp.Compare(b.End, end) })
	return i
}

// bytesFrom returns the size of the bundles from a position on.
func (s *sender) bytesFrom(i int) int {
	if i == len(s.bundles) {
		return 0
	}
	return s.end - s.bundles[i].offset
}

// trim drops the bundles that nobody needs, and those that do not fit and are
// needed only by receivers that nobody waits for.
func (s *sender) trim() {
	needed, required := uint64(math.MaxInt64), uint64(math.MaxInt64)
	for token, rc := range s.receivers {
		switch {
		case len(rc.owed) == 0 && rc.fullUntil.IsZero():
			delete(s.receivers, token)
		case len(rc.owed) == 0 || rc.expired:
		case rc.waitedFor():
			required = min(required, rc.owed[0].First)
		default:
			needed = min(needed, rc.owed[0].First)
		}
	}
	n, most := s.index(min(needed, required)), s.index(required)
	for n < most && s.bytesFrom(n) > maxKept {
		n++
	}
	for _, b := range s.bundles[:n] {
		if !b.resent {
			s.released = append(s.released, b.body)
		}
	}
	clear(s.bundles[:n])
	s.bundles = s.bundles[n:]
}

// blocker returns a receiver for which senders must wait, or 0.
func (s *sender) blocker() uint64 {
	for token, rc := range s.receivers {
		behind := len(rc.owed) > 0 && s.bytesFrom(s.index(rc.owed[0].First)) >= maxUnacknowledged
		if rc.waitedFor() && (behind || !rc.fullUntil.IsZero()) {
			return token
		}
	}
	return 0
}

// owes returns how many envelopes a receiver has yet to acknowledge.
func (s *sender) owes(token uint64) int {
	if rc := s.receivers[token]; rc != nil {
		return rc.owed.Len()
	}
	return 0
}

// A resend is what to send to one receiver's inbox.
type resend struct {
	to     uint64
	turn   int // rises with each resend to that receiver
	bodies [][]byte
	missed numbers.Set // what it lacks and is no longer kept
}

// A loss is a count of envelopes that are no longer kept for a receiver.
type loss struct {
	to    uint64
	count int
}

// tick applies the passing of time. Unless listening is set, this instance cannot
// hear anybody, and so counts nobody as silent.
func (s *sender) tick(now time.Time, presenceOf func(uint64) presence, listening bool) (resends []resend, losses []loss) {
	for token, rc := range s.receivers {
		p, wasExpired := presenceOf(token), rc.expired
		rc.update(p, listening, now)
		if rc.expired && !wasExpired && len(rc.owed) > 0 {
			losses = append(losses, loss{token, rc.owed.Len()})
		}
		switch {
		case p == left, p == absent && now.Sub(rc.absentSince) > roster.LostTTL:
			delete(s.receivers, token)
		case p == live && len(rc.owed) > 0 && !now.Before(rc.resendAt):
			if again := s.overdue(token, rc, now); len(again.bodies)+len(again.missed) > 0 {
				resends = append(resends, again)
				rc.resendAt = now.Add(wait.Backoff(tick, maxResendPause, rc.resends+1))
				rc.resends++
				rc.turns++
			}
		}
	}
	s.trim()
	return resends, losses
}

// follow notes that a receiver has dropped out of the roster, or has returned.
func (r *receiver) follow(p presence, now time.Time) {
	switch {
	case p == live && !r.absentSince.IsZero():
		r.absentSince, r.expired = time.Time{}, false
		r.heard, r.silent, r.resendAt, r.resends = now, false, now, 0
	case p != live && r.absentSince.IsZero():
		r.absentSince = now
	}
}

func (r *receiver) update(p presence, listening bool, now time.Time) {
	r.follow(p, now)
	if !listening {
		r.heard = now
	}
	r.silent = r.silent || now.Sub(r.heard) >= maxSilence
	r.expired = p == left || p == absent && now.Sub(r.absentSince) >= maxAbsence
	if now.After(r.fullUntil) {
		r.fullUntil = time.Time{}
	}
}

// overdue returns what a receiver should have acknowledged by now.
func (s *sender) overdue(token uint64, rc *receiver, now time.Time) resend {
	kept := uint64(math.MaxInt64)
	if len(s.bundles) > 0 {
		kept = s.bundles[0].First
	}
	again := resend{to: token, turn: rc.turns, missed: rc.owed.Intersect(numbers.Set{{End: kept}})}
	size := 0
	for _, r := range rc.owed {
		for i := s.index(r.First); i < len(s.bundles) && s.bundles[i].First < r.End; i++ {
			b := &s.bundles[i]
			if now.Sub(b.sent) < resendAfter || size >= maxUnacknowledged || len(again.bodies) == maxResend {
				return again
			}
			again.bodies, size, b.resent = append(again.bodies, b.body), size+len(b.body), true
		}
	}
	return again
}
