package broker

import (
	"context"
	"fmt"
	"hash/fnv"
	"slices"
	"time"
)

// damageTopic is an empty topic that marks an nsqd which has failed to write a
// message to its disk. nsqd reports that only until its next successful write, but
// keeps an ephemeral topic without channels until it restarts.
const damageTopic = "colony.write-failed#ephemeral"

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

// UntilDistinct returns how long it takes until a later run of the node would differ
// from the present one. nsqd gives its start in whole seconds.
func (n *Node) UntilDistinct() time.Duration {
	if p := n.publisher.Load(); p != nil {
		return time.Until(p.limits.distinct)
	}
	return 0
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

// Damaged reports whether the node is known to have failed a write to its disk, and
// so may have lost messages, since it started.
func (n *Node) Damaged(ctx context.Context) (bool, error) {
	topics, err := n.stats(ctx, damageTopic, "")
	return len(topics) > 0 || n.Unhealthy() != nil, err
}

// Queue returns a topic with only the named channel. Either may not exist.
func (n *Node) Queue(ctx context.Context, topic, channel string) (TopicStats, error) {
	topics, err := n.stats(ctx, topic, "")
	if len(topics) == 0 {
		return TopicStats{}, err
	}
	t := topics[0]
	t.Channels = slices.DeleteFunc(t.Channels, func(c ChannelStats) bool { return c.Name != channel })
	return t, nil
}
