package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
)

const (
	// messageTimeout is how long nsqd waits before it redelivers the messages that
	// a dead instance had in flight.
	messageTimeout = 6 * time.Second
	// minMemoryQueue is the least --mem-queue-size at which ephemeral topics and
	// channels are usable, since they drop what does not fit in memory. Below it,
	// durable stand-ins take their place.
	minMemoryQueue = 1000

	firstRetry, lastRetry = 25 * time.Millisecond, 800 * time.Millisecond
)

// A Node is one nsqd. It keeps a connection for publishing; each Subscription
// adds one of its own.
type Node struct {
	cluster   *Cluster
	api       *api
	tcpPort   int // from nsqlookupd; 0 if the node was named directly
	outage    outage
	disk      outage // see watchDisk
	refusals  refusals
	lastRun   Run // only the goroutine that connects uses these two
	restarted bool
	ctx       context.Context // ends when the node is forgotten
	forget    context.CancelFunc

	publisher  atomic.Pointer[publisher] // nil while down
	attachment atomic.Uint64
	written    atomic.Bool               // a durable topic has been used since watchDisk last looked
	failedRun  atomic.Pointer[Run]       // the last run in which the disk failed
	slowUntil  atomic.Pointer[time.Time] // set when an HTTP request timed out
	skipUntil  atomic.Pointer[time.Time] // see precreateInTurn
	creating   chan struct{}             // holds a value while precreateInTurn makes a request
	checkDisk  wait.Wakeup               // sent when written is set, or the disk fails

	// Guarded by cluster.mu.
	id           uint64    // the Run.Node that was last found at the address
	alias        bool      // another Node stands for that nsqd
	lookalike    bool      // it has the id of another node, but is a different nsqd
	listed       bool      // in nsqlookupd's last answer
	lastSeen     time.Time // last listed or connected
	newlyListed  bool      // it was not in the first list, and has never connected
	unregistered bool      // nsqlookupd saw it disconnect
}

// limits are the settings of an nsqd that a client must respect.
type limits struct {
	tcp          string
	broadcast    address // the HTTP address that the node gives nsqlookupd
	mapped       bool    // the node is reached on an HTTP port that it neither listens on nor broadcasts
	maxHeartbeat time.Duration
	started      time.Time // on our clock, to within a second
	distinct     time.Time // until then, a restart might not change run
	// These say that the node has had an earlier run, and that its marker has been read and set.
	restarted, askedRestart, notedRestart atomic.Bool
	marker                                atomic.Uint64 // see Voucher
	run                                   Run
	maxMessage                            int
	memoryQueue, maxBuffer                int
	maxDelay                              time.Duration
	maxHold                               time.Duration
	minFlush                              time.Duration
	messageTimeout                        time.Duration

	prepared sync.Map // topic → the *survey with which Prepare last ran
}

// name returns what a topic or channel is called on this node.
func (l *limits) name(name string) string {
	if l.memoryQueue < minMemoryQueue {
		return names.StandIn(name)
	}
	return name
}

// String returns the node's HTTP address.
func (n *Node) String() string { return n.api.String() }

// Attachment is 0 unless the node is attached, which means that publishing and
// every required subscription work on it. Otherwise it is a number that changes
// with each interruption.
func (n *Node) Attachment() uint64 { return n.attachment.Load() }

// Connected reports whether the publishing connection is up.
func (n *Node) Connected() bool { return n.publisher.Load() != nil }

// Err returns why the node is not attached, or nil if it is or has not been
// tried yet.
func (n *Node) Err() error { return n.outage.get() }

// Stalled reports whether the node is slow to answer.
func (n *Node) Stalled(now time.Time) bool { return n.Lag(now) > 0 }

// Lag returns how long the node has left a request unanswered, or 0 if that is
// less than Stall.
func (n *Node) Lag(now time.Time) time.Duration {
	p, slowUntil := n.publisher.Load(), n.slowUntil.Load()
	if p == nil {
		return publishTimeout
	}
	lag := p.overdue(now)
	if slowUntil != nil && now.Before(*slowUntil) {
		lag = max(lag, httpTimeout)
	}
	if lag < Stall {
		return 0
	}
	return lag
}

// run keeps the publishing connection up until the node is forgotten.
func (n *Node) run() {
	for failures := 0; n.ctx.Err() == nil; failures++ {
		p, err := n.connect()
		if err == nil {
			if err = n.install(p); errors.Is(err, errAlias) {
				failures = 0
				continue
			}
		}
		if err == nil {
			failures = 0
			n.cluster.peers.wakeup.Send()
			n.cluster.running.Go(func() { p.enforceTimeout(p.life) })
			n.cluster.running.Go(p.watchDisk)
			err = p.listen()
			n.cluster.update(func() { n.publisher.Store(nil) })
			if errors.Is(err, errRefused) {
				continue // one publish was refused, but the node is fine
			}
		}
		n.reportFailure(err)
		wait.Sleep(n.ctx, wait.Backoff(firstRetry, lastRetry, failures), nil)
	}
}

// reportFailure records why the node is unusable. The first failure also
// triggers a poll of nsqlookupd, which may know that the node has stopped.
func (n *Node) reportFailure(err error) {
	if n.ctx.Err() != nil {
		return
	}
	if n.Err() == nil {
		n.cluster.rediscover.Send()
		defer n.cluster.peers.wakeup.Send() // an exchange of marks may be waiting for the node
	}
	n.outage.set(fmt.Errorf("nsqd %s: %w", n, err))
	n.cluster.Changed.Broadcast()
}

func (n *Node) connect() (*publisher, error) {
	limits, err := n.fetchLimits()
	var c *conn
	if err == nil {
		c, err = n.dial(n.ctx, limits, slowHeartbeat, "", "")
	}
	switch {
	case err == nil:
		return newPublisher(c, n, limits), nil
	case limits != nil && limits.mapped && errors.As(err, new(unreachable)):
		return nil, mistake{fmt.Errorf("%w; %s", err, mappedPorts)}
	case n.tcpPort == 0:
		return nil, wrongPort(err, "nsqd", "4151")
	case IsFinal(err):
		return nil, err
	}
	return nil, fmt.Errorf("%w (nsqlookupd lists it with the TCP address %s; if it runs but cannot be reached there, set its --broadcast-address)",
		err, net.JoinHostPort(n.api.host, strconv.Itoa(n.tcpPort)))
}

// fetchLimits reads the node's settings over HTTP, since the TCP protocol does
// not report them.
func (n *Node) fetchLimits() (*limits, error) {
	var err error
	setting := func(name string) (value int64) {
		if err == nil {
			value, err = get[int64](n.ctx, n.api, "/config/"+name, nil)
		}
		return value
	}
	// optional reads a setting that some versions of nsqd do not have.
	optional := func(name string, otherwise int64) int64 {
		if err != nil {
			return 0
		}
		value := setting(name)
		if errors.Is(err, errBadRequest) {
			value, err = otherwise, nil
		}
		return value
	}
	l := &limits{
		maxMessage:   int(setting("max_msg_size")),
		memoryQueue:  int(setting("mem_queue_size")),
		maxBuffer:    int(setting("max_output_buffer_size")),
		maxDelay:     time.Duration(min(setting("max_req_timeout"), optional("max_defer_timeout", math.MaxInt64))),
		minFlush:     time.Duration(setting("min_output_buffer_timeout")),
		maxHold:      time.Duration(setting("max_msg_timeout")),
		maxHeartbeat: max(time.Duration(setting("max_heartbeat_interval")), time.Second), // the protocol has no shorter one
	}
	l.messageTimeout = min(messageTimeout, l.maxHold)
	tcpPort, httpPort := int(optional("broadcast_tcp_port", 0)), int(optional("broadcast_http_port", 0))
	if err != nil {
		return nil, err
	}

	info, date, err := n.identify()
	if err != nil {
		return nil, err
	}
	l.started = time.Now().Add(-date.Sub(time.Unix(info.Started, 0)))
	if l.run = runOf(info, tcpPort, httpPort); date.Unix() <= info.Started {
		l.distinct = time.Now().Add(time.Second)
	}
	// A restart within one second looks like a new connection to a run that has just begun.
	n.restarted = n.restarted || n.lastRun != Run{} && (l.run != n.lastRun || date.Unix() <= info.Started+1)
	n.lastRun = l.run
	l.restarted.Store(n.restarted)
	l.broadcast = address{host: dialable(info.Host), port: strconv.Itoa(cmp.Or(httpPort, info.HTTPPort))}

	// The TCP port is the one that goes with the HTTP port: both are either those on
	// which nsqd listens, or those that it broadcasts.
	direct := n.api.port == strconv.Itoa(info.HTTPPort)
	switch {
	case n.tcpPort != 0:
		tcpPort = n.tcpPort
	case direct && n.api.address != l.broadcast || n.api.port != l.broadcast.port:
		tcpPort, l.mapped = info.TCPPort, !direct && !n.api.secure
	}
	l.tcp = net.JoinHostPort(n.api.host, strconv.Itoa(cmp.Or(tcpPort, info.TCPPort)))
	return l, nil
}
