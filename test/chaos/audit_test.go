//go:build unix

package chaos

import (
	"fmt"
	"strings"
	"time"
)

const (
	// reconnecting is how long an instance may take to use a server again.
	reconnecting = 5 * time.Second
	// relisting is how long it may take to learn every node from a restarted nsqlookupd.
	relisting = time.Minute
)

// An outage is a time during which some servers were out of reach.
type outage struct {
	part     int // whose link was broken, or everyone
	servers  linkFault
	from, to time.Time // to is zero while it lasts
}

const everyone = -1

// apart reports whether two runs may have had no nsqd in common at some time during
// the Shutdown of the first.
func (w *world) apart(leaving, other *runRecord) bool {
	var broken linkFault
	for _, o := range w.outages {
		if o.part != everyone && o.part != leaving.part && o.part != other.part || o.from.After(leaving.stopped.time()) {
			continue
		}
		switch since := leaving.stopping.time().Sub(o.to); {
		case o.to.IsZero() || since < reconnecting:
			broken |= o.servers
		case o.part == everyone && since < relisting:
			broken |= o.servers & lookupd
		}
	}
	// Without nsqlookupd, a run may know only the node that is broken.
	return broken|lookupd == allServers || broken&lookupd != 0 && broken != lookupd
}

// An audit compares what became of the live events with what was owed.
type audit struct {
	*world
	cutShort map[[2]runID]bool // remembers endedBadly

	pending             int64 // publishes that have not returned
	refused             int64 // events whose Publish failed
	owed, excused, dead int64 // deliveries

	missed, healthyDead, duplicateDead violations
}

// violations are cases that are found in the order of their publications.
type violations struct {
	cases
	first time.Time // when the earliest case was published
	last  time.Time // when the latest example was published
}

func (v *violations) anyBefore(t time.Time) bool { return v.count > 0 && v.first.Before(t) }

func (v *violations) add(p *publication, describe func() string) {
	if v.count == 0 {
		v.first = p.began.time()
	}
	if v.count++; p.began.time().Sub(v.last) >= spacing && len(v.examples) < maxExamples {
		v.examples, v.last = append(v.examples, describe()), p.began.time()
	}
}

func (w *world) audit() *audit {
	a, l := &audit{world: w, cutShort: map[[2]runID]bool{}}, w.ledger
	for i := range min(l.publicationCount.Load(), maxPublications) {
		p := &l.publications[i]
		var owed []runID
		switch p.state.Load() {
		case accepted:
			owed = a.owedBy(p)
		case refused:
			a.refused += p.count
		case publishing:
			if sender := &l.runs[p.sender]; !sender.killed.came() && !sender.stopped.came() {
				a.pending++
			}
		default:
			continue
		}
		for n := p.first; n < p.first+p.count; n++ {
			for service := range services {
				a.checkDeliveries(p, n, service, owed)
				a.checkDeadLetters(p, n, service)
			}
		}
	}
	return a
}

// owedBy returns the runs to which the events of an accepted publication are owed.
// Their handlers were live before it began. The sender listed them before and after
// it, or had listed them recently and they were still running.
func (a *audit) owedBy(p *publication) (owed []runID) {
	l := a.ledger
	for _, s := range p.receivers {
		if s.run == 0 || !p.to.includes(l, s.run) {
			continue
		}
		r := &l.runs[s.run]
		running := !r.stopping.came() || r.stopping.Load() > p.ended.Load()
		recent := running && p.ended.time().Sub(time.Unix(0, s.last)) < recently
		if listed := s.before && s.after; !listed && !recent {
			continue
		}
		absent := &r.absent[l.runs[p.sender].part]
		beyondRepair := absent.from.came() && absent.from.time().Sub(p.ended.time()) < repairTime && p.began.Load() < absent.until.Load()
		if a.endedBadly(s.run, p.sender) || a.endedBadly(p.sender, s.run) || beyondRepair && l.mode != gentle {
			a.excused += p.count
			continue
		}
		a.owed += p.count
		owed = append(owed, s.run)
	}
	return owed
}

// endedBadly reports whether a run was killed, or its Shutdown could not settle its
// affairs with another run. Gentle faults excuse nothing.
func (a *audit) endedBadly(id, other runID) bool {
	bad, known := a.cutShort[[2]runID{id, other}]
	if !known && a.ledger.mode != gentle {
		r := &a.ledger.runs[id]
		bad = r.killed.came() || r.late.Load() || r.stopped.came() && a.apart(r, &a.ledger.runs[other])
		a.cutShort[[2]runID{id, other}] = bad
	}
	return bad
}

// checkDeliveries expects each owed run of a service to have finished event n, or
// to have been shut down and left a dead letter. A dead letter does not name its
// instance, so they are counted by service.
func (a *audit) checkDeliveries(p *publication, n int64, service int, owed []runID) {
	l := a.ledger
	var needLetters []runID
	for _, id := range owed {
		r := &l.runs[id]
		if cast[r.part].service != service {
			continue
		}
		switch finished := a.finished(n, id); {
		case !finished && !r.stopping.came():
			a.missed.add(p, func() string { return a.describe(p, n) + "\n\twas not finished by " + a.progress(n, id) })
		case !finished || isLivePoison(n):
			needLetters = append(needLetters, id)
		}
	}
	if dead := int(l.liveEvents[n].services[service].dead.Load()); dead < len(needLetters) {
		a.missed.add(p, func() string {
			text := fmt.Sprintf("%s\n\thas %d dead letters of %s, and needs one from each of", a.describe(p, n), dead, services[service])
			for _, id := range needLetters {
				text += "\n\t" + a.progress(n, id)
			}
			return text
		})
	}
}

// checkDeadLetters expects a cause for a service's dead letters of event n: a planned
// failure, or the Shutdown of a run that it could reach and that did not finish it.
func (a *audit) checkDeadLetters(p *publication, n int64, service int) {
	l := a.ledger
	fate := &l.liveEvents[n].services[service]
	dead := fate.dead.Load()
	if dead == 0 {
		return
	}
	a.dead += int64(dead)
	causes, shutDown := fate.poisoned.Load(), false
	for id := runID(1); id <= runID(l.lastRun.Load()); id++ {
		r := &l.runs[id]
		if cast[r.part].service != service || !p.to.includes(l, id) || !r.stopping.came() {
			continue
		}
		s := p.receivers[r.part]
		reachable := !r.stopped.came() || r.stopped.Load() > p.began.Load() || s.run == id && s.before
		if reachable && (!a.finished(n, id) || a.endedBadly(id, p.sender)) && r.started.Load() < fate.firstDead.Load() {
			causes++
			shutDown = shutDown || r.stopping.Load() < fate.firstDead.Load()
		}
	}
	describe := func() string {
		return fmt.Sprintf("%s\n\thas %d dead letters of %s, the first read at %v", a.describe(p, n), dead, services[service], &fate.firstDead)
	}
	switch {
	case fate.poisoned.Load() == 0 && !shutDown:
		a.healthyDead.add(p, describe)
	case dead > causes && l.mode == gentle:
		a.duplicateDead.add(p, describe)
	}
}

func (a *audit) finished(n int64, id runID) bool {
	return runID(a.ledger.liveEvents[n].parts[a.ledger.runs[id].part].finishedBy.Load()) == id
}

// progress describes a run, and how far it got with event n.
func (a *audit) progress(n int64, id runID) string {
	mark := &a.ledger.liveEvents[n].parts[a.ledger.runs[id].part]
	switch starts := mark.starts.Load(); {
	case a.finished(n, id):
		return a.ledger.describe(id) + ", which ran it"
	case runID(starts>>16) == id:
		return fmt.Sprintf("%s, which last started it at %v", a.ledger.describe(id), &mark.started)
	}
	return a.ledger.describe(id) + ", which never started it"
}

func (a *audit) describe(p *publication, n int64) string {
	l, kind := a.ledger, multicastType
	notes := []string{fmt.Sprintf("one of %d to %d", p.first, p.first+p.count-1)}
	note := func(applies bool, text string) {
		if applies {
			notes = append(notes, text)
		}
	}
	if p.to.run != 0 {
		kind = directType
		notes = append(notes, "for "+l.name(p.to.run))
	} else if p.to.service != 0 {
		notes = append(notes, "for "+services[p.to.service-1])
	}
	note(isLiveDelayed(n), "delayed")
	note(isLiveFlaky(n), "fails once")
	note(isLivePoison(n), "fails for good")
	note(p.state.Load() != accepted, "not accepted")
	for _, s := range p.receivers {
		if s.run != 0 && p.to.includes(l, s.run) && (!s.before || !s.after) {
			notes = append(notes, l.name(s.run)+" last listed "+clock(time.Unix(0, s.last)))
		}
	}
	return fmt.Sprintf("%s %d (%s), published %v to %v by %s", kind, n, strings.Join(notes, "; "), &p.began, &p.ended, l.describe(p.sender))
}

// checkLiveEvents is for a world that has settled.
func (w *world) checkLiveEvents() {
	w.t.Helper()
	a, l := w.audit(), w.ledger
	w.t.Logf("multicast and direct events: %d accepted, %d refused; %d deliveries owed, %d excused; %d dead letters",
		l.liveAccepted.Load(), a.refused, a.owed, a.excused, a.dead)
	if l.liveIssued.Load() > maxLiveEvents || l.publicationCount.Load() > maxPublications {
		w.t.Error("the ledger had no room for all multicast and direct events")
	}
	a.missed.check(w.t, "multicast or direct events that a live instance missed")
	a.healthyDead.check(w.t, "healthy multicast or direct events that became dead letters")
	a.duplicateDead.check(w.t, "multicast or direct events with duplicate dead letters")
}
