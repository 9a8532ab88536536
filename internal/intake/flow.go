package intake

import (
	"math"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
)

const (
	// Prefetch stops growing at either bound.
	maxWaiting      = 16 << 10
	maxWaitingBytes = 8 << 20
	// roomyReady is the RDY beyond which only running handlers justify more.
	roomyReady = 256

	// Tick is how often waiting work is looked at.
	Tick = 50 * time.Millisecond
	// patience is how long an envelope waits before it is offered to other
	// replicas. It doubles with each hand-back, so that when all are busy the
	// work comes to rest.
	patience, maxPatience = 100 * time.Millisecond, 3 * time.Second
	// lonePatience applies where there is no other replica. It keeps a bundle
	// with slow handlers from running into nsqd's cap on a message's time.
	lonePatience = time.Minute
	// maxPieces bounds the bundles into which one is cut.
	maxPieces = 128
	uncut     = math.MaxInt // as the size of a piece
	// A suspect has its link to itself for a Tick, so that a crash blames it
	// alone, and for solitude if it has been blamed before.
	solitude = 5 * time.Second
)

// A lane holds the parcels of one link that still have envelopes to give.
type lane struct {
	link    *broker.Link // nil for parcels that nsqd no longer holds
	parcels []*Parcel
	tight   bool      // more than half of RDY was in use since it last grew
	suspect *Parcel   // the last suspect to arrive
	alone   time.Time // until when it is to have the link to itself
}

// flow is the part of a Queue that decides how much to prefetch. RDY starts at
// one, doubles when workers go hungry, and falls back when envelopes wait.
type flow struct {
	ticker  *time.Timer // nil unless it is running
	started int         // envelopes taken since the last tick
	pace    int         // per tick, lately
	shut    bool        // RDY is 0 until a worker comes back
}

func (l *lane) pop() {
	l.parcels[0] = nil
	if len(l.parcels) == 1 {
		l.parcels = l.parcels[:0]
	} else {
		l.parcels = l.parcels[1:]
	}
}

func (q *Queue) lane(link *broker.Link) *lane {
	for _, l := range q.lanes {
		if l.link == link {
			return l
		}
	}
	now := time.Now()
	q.lanes = slices.DeleteFunc(q.lanes, func(l *lane) bool { return len(l.parcels) == 0 && l.link != nil && !l.link.Alive(now) })
	q.lanes = append(q.lanes, &lane{link: link})
	return q.lanes[len(q.lanes)-1]
}

func (q *Queue) full() bool {
	return q.waiting > maxWaiting || q.bytes > maxWaitingBytes || q.overloaded()
}

// overloaded reports whether too much is held by jobs that neither wait nor run:
// those set aside, and those whose retry or response nsqd has yet to accept.
func (q *Queue) overloaded() bool { return q.held > maxWaitingBytes+(q.busy+1)*q.largest }

func (q *Queue) arrived(l *lane, p *Parcel) {
	if l.link == nil {
		return
	}
	inFlight, ready := l.link.Load()
	switch {
	case p.Suspect:
		l.suspect, l.alone = p, p.Arrived.Add(Tick)
		if p.Message.Attempts > 1 {
			l.alone = p.Arrived.Add(solitude)
		}
		l.link.SetReady(min(ready, 1))
	case q.full():
		l.link.SetReady(min(ready, max(1, inFlight/2)))
	}
	l.tight = l.tight || 2*inFlight > ready
	if q.ticker == nil {
		q.ticker = time.AfterFunc(Tick, q.tick)
	}
}

// starved asks for more, since a worker is free and nothing waits.
func (q *Queue) starved() {
	if q.overloaded() {
		return
	}
	for _, l := range q.lanes {
		if l.link == nil || l.suspect != nil {
			continue
		}
		if inFlight, ready := l.link.Load(); l.tight || inFlight >= ready {
			l.link.SetReady(max(inFlight+1, min(2*ready, max(roomyReady, 2*inFlight))))
			l.tight = false
		}
	}
}

func (q *Queue) reopen() {
	if !q.shut {
		return
	}
	q.shut = false
	for _, l := range q.lanes {
		if l.link != nil {
			l.link.SetReady(1)
		}
	}
}

// tick runs while envelopes wait or a suspect is about.
func (q *Queue) tick() {
	now, alone := time.Now(), q.config.Alone()
	q.mu.Lock()
	stuck := q.started == 0
	q.pace, q.started = max(q.started, q.pace/2), 0
	for _, l := range q.lanes {
		q.adjust(l, now)
	}
	// What the workers will reach within two ticks is not worth moving.
	keep, size := 2*q.pace, max(1, 2*q.pace)
	overdue := q.remove(func(p *Parcel) bool {
		if keep > 0 && !stuck {
			keep -= len(p.Records) - p.next
			if keep >= 0 {
				return false
			}
		}
		return q.overdue(p, alone, now)
	})
	if len(overdue) > 0 && stuck && !alone && q.busy == q.config.Workers {
		q.shut = true
		for _, l := range q.lanes {
			if l.link != nil {
				l.link.SetReady(0)
			}
		}
	}
	q.mu.Unlock()

	q.handBack(overdue, size)

	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.stopped.Load() && (q.waiting > 0 || slices.ContainsFunc(q.lanes, func(l *lane) bool { return l.suspect != nil })) {
		q.ticker.Reset(Tick)
	} else {
		q.ticker = nil
	}
}

func (q *Queue) adjust(l *lane, now time.Time) {
	if l.link == nil {
		return
	}
	inFlight, ready := l.link.Load()
	if len(l.parcels) > 0 && now.Sub(l.parcels[0].Arrived) > Tick {
		l.link.SetReady(min(ready, max(1, inFlight-len(l.parcels))))
	}
	if l.suspect != nil && (now.After(l.alone) || l.suspect.open.Load() == 0) {
		l.suspect, l.tight = nil, false
		if q.waiting == 0 && q.busy < q.config.Workers && inFlight >= ready {
			l.link.SetReady(inFlight + 1)
		}
	}
}

// transferable reports whether another replica could handle a parcel.
func (q *Queue) transferable(p *Parcel) bool { return q.config.Shared && p.Link != nil }

// Overdue reports whether a job that a worker has taken, but cannot start,
// should be handed back.
func (q *Queue) Overdue(j Job) bool {
	q.mu.Lock()
	draining := q.draining
	q.mu.Unlock()
	return draining && q.transferable(j.Parcel) || q.overdue(j.Parcel, q.config.Alone(), time.Now())
}

func (q *Queue) overdue(p *Parcel, alone bool, now time.Time) bool {
	if !q.transferable(p) || p.Bare {
		return false
	}
	limit := min(patience<<min(p.Hops, 8), maxPatience)
	if alone {
		limit = min(lonePatience, p.Link.MaxHold()/4)
	}
	return now.Sub(p.Arrived) > limit
}

// A rest is what is left of a parcel, from one envelope on.
type rest struct {
	parcel *Parcel
	first  int
}

// remove takes out of the lanes the parcels that match.
func (q *Queue) remove(match func(*Parcel) bool) (removed []rest) {
	for _, l := range q.lanes {
		l.parcels = slices.DeleteFunc(l.parcels, func(p *Parcel) bool {
			if !match(p) {
				return false
			}
			removed = append(removed, rest{p, p.next})
			q.waiting -= len(p.Records) - p.next
			q.bytes -= p.Size
			return true
		})
	}
	return removed
}

// handBack returns envelopes in pieces of about the given size.
func (q *Queue) handBack(list []rest, size int) {
	for _, r := range list {
		if records := r.parcel.claimFrom(r.first); len(records) > 0 {
			q.config.HandBack(r.parcel, records, max(size, (len(records)+maxPieces-1)/maxPieces))
		}
	}
}
