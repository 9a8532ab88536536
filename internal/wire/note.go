package wire

import (
	"encoding/binary"
	"math"
	"slices"
)

// A Profile is what an instance tells the others about itself. Its token, name
// and ID are in the bundle's header.
type Profile struct {
	Born      int64  // Unix nanoseconds: of two with one ID, the later counts
	Format    int    // the latest Version of the wire format that it reads; 0 means 1
	Version   uint64 // rises with every change to what follows
	Subs      []Sub
	Announces []string
	Cache     bool // holds a copy of its service's cache
	OneCopy   bool // writes no standby copies
	Leaving   bool // takes no new work
	Gone      bool // has finished leaving
}

// A Sub is one subscription of an instance.
type Sub struct {
	ContentType string
	Shared      bool // unicast
	Endless     bool // Consume
	Workers     int  // if not 0, it takes bundles of Calls, and can start so many at once
	Pause       Epoch
}

// An Epoch orders the pauses and resumes of one service's handler. 0 is before the first.
type Epoch uint64

// Paused reports whether the epoch began with a pause.
func (e Epoch) Paused() bool { return e&1 != 0 }

// A Note carries a Profile through one nsqd.
type Note struct {
	Profile
	Seq     uint64   // orders the sender's notes
	Answers uint64   // the Seq of the note that this one answers, or 0
	Clock   int64    // the sender's time, in Unix nanoseconds
	Nodes   int      // how many nsqd the sender knows of
	NodeIDs []uint64 // the identities of those to which it is connected
	Named   bool     // its Config.NSQD names some of them
	Breaks  uint64   // how often the sender has lost a connection to one of them
	Ask     bool     // every receiver is to answer
	Ready   bool     // all the sender's subscriptions are live on this nsqd
	Alarm   bool     // the sender saw somebody vanish
}

const (
	noteCache = 1 << iota
	noteLeaving
	noteGone
	noteAsk
	noteReady
	noteAlarm
	noteOneCopy
)

const (
	subShared = 1 << iota
	subEndless

	subWorkersShift = 8 // the number is in the flags, where version 1 ignores it
)

const (
	tagFormat = 1 + iota
	tagBreaks
	tagNodeIDs
	tagNamed
	tagEpochs
)

// Append adds the note to a bundle as one record.
func (n *Note) Append(b []byte) []byte {
	b, start := beginRecord(b)
	b = binary.AppendUvarint(b, bit(n.Cache, noteCache)|bit(n.Leaving, noteLeaving)|bit(n.Gone, noteGone)|
		bit(n.Ask, noteAsk)|bit(n.Ready, noteReady)|bit(n.Alarm, noteAlarm)|bit(n.OneCopy, noteOneCopy))
	b = appendNanos(appendNanos(b, n.Born), n.Clock)
	b = binary.AppendUvarint(binary.AppendUvarint(binary.AppendUvarint(b, n.Version), n.Seq), n.Answers)
	b = appendInt(b, len(n.Subs))
	for _, sub := range n.Subs {
		b = binary.AppendUvarint(appendString(b, sub.ContentType), bit(sub.Shared, subShared)|bit(sub.Endless, subEndless)|uint64(sub.Workers)<<subWorkersShift)
	}
	b = appendInt(b, len(n.Announces))
	for _, contentType := range n.Announces {
		b = appendString(b, contentType)
	}
	b = appendInt(b, n.Nodes)
	// A reader of version 1 stops here, so notes need no later version.
	fields := appendNumberField(appendNumberField(nil, tagFormat, uint64(n.Format)), tagBreaks, n.Breaks)
	var ids []byte
	for _, id := range n.NodeIDs {
		ids = appendFixed(ids, id)
	}
	if len(ids) > 0 {
		fields = appendField(fields, tagNodeIDs, ids)
	}
	fields = appendNumberField(fields, tagNamed, bit(n.Named, 1))
	if slices.ContainsFunc(n.Subs, func(sub Sub) bool { return sub.Pause != 0 }) {
		var epochs []byte
		for _, sub := range n.Subs {
			epochs = binary.AppendUvarint(epochs, uint64(sub.Pause))
		}
		fields = appendField(fields, tagEpochs, epochs)
	}
	if len(fields) > 0 {
		b = appendBytes(b, fields)
	}
	return endRecord(b, start)
}

// Decode fills n from a record.
func (n *Note) Decode(record []byte) error {
	r := reader{rest: record}
	flags := r.uvarint()
	*n = Note{Ask: flags&noteAsk != 0, Ready: flags&noteReady != 0, Alarm: flags&noteAlarm != 0}
	n.OneCopy = flags&noteOneCopy != 0
	n.Cache, n.Leaving, n.Gone = flags&noteCache != 0, flags&noteLeaving != 0, flags&noteGone != 0
	n.Born, n.Clock = r.nanos(), r.nanos()
	n.Version, n.Seq, n.Answers = r.uvarint(), r.uvarint(), r.uvarint()
	for range r.count(2) {
		contentType, flags := r.string(), r.uvarint()
		n.Subs = append(n.Subs, Sub{contentType, flags&subShared != 0, flags&subEndless != 0, int(flags >> subWorkersShift & math.MaxInt32), 0})
	}
	for range r.count(1) {
		n.Announces = append(n.Announces, r.string())
	}
	if n.Nodes = r.int(); len(r.rest) == 0 {
		return r.err()
	}
	for tag, value := range r.fields() {
		switch tag {
		case tagFormat:
			n.Format = value.int()
		case tagBreaks:
			n.Breaks = value.uvarint()
		case tagNodeIDs:
			for len(value.rest) >= 8 {
				n.NodeIDs = append(n.NodeIDs, value.fixed())
			}
		case tagNamed:
			n.Named = value.uvarint() != 0
		case tagEpochs:
			for i := range n.Subs {
				n.Subs[i].Pause = Epoch(value.uvarint())
			}
		}
	}
	return r.err()
}
