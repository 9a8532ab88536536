package broker

import (
	"context"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	"github.com/colonymq/colony/internal/wait"
)

const (
	// MarkerTopic is an empty topic whose channels say something about the present run of
	// an nsqd. nsqd keeps an ephemeral channel that has had no client until it restarts.
	MarkerTopic = "colony.run#ephemeral"
	// damageMarker says that a write to disk has failed. nsqd itself reports that only
	// until its next successful write.
	damageMarker = "write-failed#ephemeral"
	// restartMarker says that some instance has known an earlier run.
	restartMarker = "restarted#ephemeral"

	// settling is how long after a restart a node's disk queues are distrusted. If nsqd
	// was killed before it had saved a queue's position, it garbles the next writes.
	settling = 30 * time.Second
)

// A Run is one nsqd process, from its start to its end.
type Run struct {
	Node    uint64 // the same for every run of one nsqd, however its address is spelled
	Started int64  // in Unix seconds, on the node's clock
}

// runOf takes an nsqd's /info and the ports that it broadcasts. Those tell apart
// containers that share a host name.
func runOf(info nodeInfo, tcpPort, httpPort int) Run {
	hash := fnv.New64a()
	_, _ = fmt.Fprintf(hash, "%q %q %d %d %d %d", info.Hostname, info.Host, info.TCPPort, info.HTTPPort, tcpPort, httpPort) // never fails
	return Run{hash.Sum64(), info.Started}
}

// Run returns the process to which the node is connected, or the zero Run.
func (n *Node) Run() Run {
	if p := n.publisher.Load(); p != nil {
		return p.limits.run
	}
	return Run{}
}

// A Voucher is the evidence by which a later reader can tell whether a node has kept
// what it accepted. If Started is 0, nothing can show that.
type Voucher struct {
	Run
	// Marker, if not 0, tells the run from another that starts within the same second.
	Marker uint64
}

// Vouch returns the voucher for what is about to be published on the node.
func (n *Node) Vouch(l wait.Limit) Voucher {
	p := n.publisher.Load()
	if p == nil {
		return Voucher{}
	}
	switch v := (Voucher{Run: p.limits.run}); {
	case time.Since(p.limits.started) < settling && n.hasRestarted(l, p.limits):
	case time.Now().After(p.limits.distinct):
		return v
	default:
		ctx, cancel := l.Within(httpTimeout)
		defer cancel()
		if v.Marker = p.limits.marker.Load(); v.Marker != 0 {
			return v
		}
		if v.Marker = rand.Uint64() | 1; n.mark(ctx, markerName(v.Marker)) == nil {
			p.limits.marker.Store(v.Marker)
			return v
		}
	}
	return Voucher{Run: Run{Node: p.limits.run.Node}}
}

// hasRestarted reports whether any instance is known to have seen an earlier run of the
// node. It asks once for each connection.
func (n *Node) hasRestarted(l wait.Limit, limits *limits) bool {
	if !limits.restarted.Load() && !limits.askedRestart.Load() {
		ctx, cancel := l.Within(httpTimeout)
		defer cancel()
		r, err := n.Record(ctx)
		if err != nil || slices.Contains(r.Markers, restartMarker) {
			limits.restarted.Store(true)
		}
		limits.askedRestart.Store(true)
	}
	return limits.restarted.Load()
}

// NoteRestart records that the node has had an earlier run, for this instance and for
// those that connect later.
func (n *Node) NoteRestart(ctx context.Context) {
	if p := n.publisher.Load(); p != nil && time.Since(p.limits.started) < settling && !p.limits.notedRestart.Swap(true) {
		p.limits.restarted.Store(true)
		_ = n.mark(ctx, restartMarker) // the others may find out for themselves
	}
}

func markerName(marker uint64) string { return strconv.FormatUint(marker, 16) + "#ephemeral" }

func (n *Node) mark(ctx context.Context, channel string) error {
	return n.createChannel(ctx, MarkerTopic, channel)
}

// A Record is what a node can say of its present run.
type Record struct {
	Started int64
	Damaged bool     // it has failed a write to its disk
	Markers []string // the channels of MarkerTopic
}

// Record asks the node about its present run.
func (n *Node) Record(ctx context.Context) (Record, error) {
	all, err := n.report(ctx, MarkerTopic, "")
	r := Record{Started: all.Started}
	for _, topic := range all.Topics {
		for _, channel := range topic.Channels {
			r.Markers = append(r.Markers, channel.Name)
		}
	}
	r.Damaged = n.Unhealthy() != nil || slices.Contains(r.Markers, damageMarker)
	return r, err
}

// Kept reports whether the node has surely lost nothing since it gave a voucher with
// these values.
func (r Record) Kept(started int64, marker uint64) bool {
	return started == r.Started && !r.Damaged && (marker == 0 || slices.Contains(r.Markers, markerName(marker)))
}

// MaxDelay returns the longest that the node defers a message, or 0 while it is down.
func (n *Node) MaxDelay() time.Duration {
	if p := n.publisher.Load(); p != nil {
		return p.limits.maxDelay
	}
	return 0
}

// LocalTime converts a time on the node's clock, in Unix nanoseconds, to this
// process's clock. The result may be up to a second late.
func (l *Link) LocalTime(nanos int64) time.Time {
	return l.limits.started.Add(time.Duration(nanos - l.limits.run.Started*int64(time.Second)))
}

// Unhealthy returns nsqd's reason from when a write to its disk is seen to have
// failed until the disk has passed a test.
func (n *Node) Unhealthy() error { return n.disk.get() }

// Queue returns a topic with only the named channel, either of which may not exist,
// and when the process that has answered had started.
func (n *Node) Queue(ctx context.Context, topic, channel string) (t TopicStats, started int64, err error) {
	all, err := n.report(ctx, topic, "")
	if len(all.Topics) > 0 {
		t = all.Topics[0]
		t.Channels = slices.DeleteFunc(t.Channels, func(c ChannelStats) bool { return c.Name != channel })
	}
	return t, all.Started, err
}
