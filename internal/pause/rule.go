// Package pause keeps a service's handlers paused on every nsqd and in every replica, or on none.
//
// nsqd has a pause flag for each channel, which says nothing of when it was set. So each
// pause or resume of a content type has an epoch, and each node has a marker for the epoch
// to which its flags were last set. The highest epoch counts. A node with a lower one is
// brought up to date, and a flag that differs from the highest on a node that is up to date
// has been changed by an operator, which begins the next epoch.
//
// The command line writes with a [Store], and each instance follows with a [Watcher].
package pause

import (
	"slices"
	"time"

	"github.com/colonymq/colony/internal/wire"
)

// A flag is the state of one channel on one node.
type flag int8

const (
	absent flag = iota
	running
	paused
)

func flagOf(e wire.Epoch) flag {
	if e.Paused() {
		return paused
	}
	return running
}

// A marker is a channel whose name has an epoch. Once the node's flags are set, the writer
// seals the marker by pausing it. A marker that nsqd has copied from nsqlookupd is not sealed.
type marker struct {
	epoch  wire.Epoch
	sealed bool
}

// A state is what one node has for one content type. The markers were read before the flags.
type state struct {
	markers []marker
	flags   []flag // empty if the content type has no channel of the service's own
}

// settled returns the node's epoch, unless a write to it is under way or was cut short.
func (s state) settled() (e wire.Epoch, ok bool) {
	if len(s.markers) == 0 {
		return 0, true
	}
	return s.markers[0].epoch, len(s.markers) == 1 && (s.markers[0].sealed || len(s.flags) == 0)
}

// latest returns the epoch that counts, given one that is known to have begun.
func latest(known wire.Epoch, nodes []state) wire.Epoch {
	for _, s := range nodes {
		for _, m := range s.markers {
			known = max(known, m.epoch)
		}
	}
	for _, s := range nodes {
		if e, ok := s.settled(); ok && e == known && slices.Contains(s.flags, flagOf(known+1)) {
			return known + 1
		}
	}
	return known
}

// commandEpoch returns the epoch of a command. It is above any that a replica may be starting
// meanwhile. The time orders it after commands that reached only nodes which are down now.
func commandEpoch(known wire.Epoch, pause bool, now time.Time) wire.Epoch {
	e := max(known+3, wire.Epoch(2*now.UnixMilli())) &^ 1
	if pause {
		e++
	}
	return e
}

// A step is one request to a node.
type step struct {
	op    op
	epoch wire.Epoch
	flag  int // the index of the flag to set
}

type op int8

const (
	open   op = iota // make the marker exist, unsealed
	remove           // delete the marker
	set              // give the flag the epoch's state
	seal             // make the marker exist, sealed
)

// steps returns what brings a node to an epoch.
//
// Their order lets writers overlap. One that is out of date may set a flag last, but then
// its marker comes later than the other's removal of it, and the node is not settled.
func (s state) steps(e wire.Epoch) []step {
	at, settled := s.settled()
	var sets []step
	for i, f := range s.flags {
		// A flag that is right is left alone, since its operator may be changing it again.
		if right := f == flagOf(e) || f == absent && !e.Paused(); !right || !settled {
			sets = append(sets, step{set, e, i})
		}
	}
	if settled && at == e && len(sets) == 0 {
		return nil
	}
	steps := []step{{op: open, epoch: e}}
	for _, m := range s.markers {
		if m.epoch != e {
			steps = append(steps, step{op: remove, epoch: m.epoch})
		}
	}
	if len(s.flags) == 0 { // a seal would claim that the flags of a later unicast handler are set
		return steps
	}
	return append(append(steps, sets...), step{op: seal, epoch: e})
}
