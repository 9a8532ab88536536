package broker

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/colonymq/colony/internal/wait"
)

// forgetAfter is how long a node that is neither listed nor connected is still
// tried.
const forgetAfter = 2 * time.Minute

// nodeInfo is an nsqd as its /info and nsqlookupd's /nodes describe it.
type nodeInfo struct {
	Host     string   `json:"broadcast_address"`
	Hostname string   `json:"hostname"`
	HTTPPort int      `json:"http_port"`
	TCPPort  int      `json:"tcp_port"`
	Topics   []string `json:"topics"`
	Remote   string   `json:"remote_address"` // of its connection to nsqlookupd
	Started  int64    `json:"start_time"`     // in Unix seconds, from /info
}

// discover polls every nsqlookupd until the Cluster closes. An answer names each
// topic of each node, so larger answers are polled less often. While a node is
// down or none is listed, polls are more frequent.
func (c *Cluster) discover() {
	var resolved time.Time
	for retries := 0; ; retries++ {
		if resolved.IsZero() {
			c.resolveLookupds()
			resolved = time.Now()
		} else if time.Since(resolved) > resolveInterval {
			c.running.Go(c.resolveLookupds) // a slow name server must not delay the list
			resolved = time.Now()
		}
		listed := c.pollAll()
		c.update(func() { c.applyList(listed, time.Now()) })

		interval := time.Second
		for _, info := range listed {
			interval = min(max(interval, time.Duration(len(info.Topics))*25*time.Millisecond), 5*time.Second)
		}
		down := func(n *Node) bool { return n.Err() != nil }
		if len(listed) > 0 && !slices.ContainsFunc(c.Nodes(), down) {
			retries = -1
		} else {
			interval = min(interval, wait.Backoff(2*firstRetry, lastRetry, retries))
		}
		if !wait.Sleep(c.ctx, wait.Jitter(interval*4/5), c.rediscover) {
			return
		}
	}
}

// pollAll returns the combined answer of all nsqlookupd. Once one has listed some
// nodes, the others get slowLookupd to answer, and their last answers stand in for
// them after that.
func (c *Cluster) pollAll() (listed []nodeInfo) {
	lookupds := *c.lookupds.Load()
	answers, asked := make(chan bool, len(lookupds)), 0
	for _, l := range lookupds {
		if !l.polling.Swap(true) {
			asked++
			c.running.Go(func() { answers <- c.poll(l) })
		}
	}
	var late <-chan time.Time
	for ; asked > 0; asked-- {
		select {
		case hasNodes := <-answers:
			if hasNodes && late == nil {
				late = time.After(slowLookupd)
			}
		case <-late:
			asked = 0
		}
	}
	if late == nil {
		return nil // old answers alone must not pass for a fresh list
	}
	for _, l := range lookupds {
		if last := l.listed.Load(); last != nil {
			listed = append(listed, *last...)
		}
	}
	return listed
}

// poll asks one nsqlookupd for its nodes, and starts connecting to them without
// waiting for the answers of the other nsqlookupd. It reports whether there are any.
func (c *Cluster) poll(l *lookupd) bool {
	defer l.polling.Store(false)
	slow := time.AfterFunc(slowLookupd, func() { l.slow.Store(true) })
	answer, err := get[struct{ Producers []nodeInfo }](c.ctx, l.api, "/nodes", nil)
	l.slow.Store(!slow.Stop())
	if c.ctx.Err() != nil {
		return false
	}
	if err != nil {
		err = fmt.Errorf("nsqlookupd %s: %w", l, wrongPort(err, "nsqlookupd", "4161"))
	} else {
		l.clash.set(findClash(answer.Producers))
	}
	l.outage.set(err)
	l.answered.Store(err == nil)
	l.listed.Store(&answer.Producers)
	c.update(func() {
		for _, info := range answer.Producers {
			c.node(info.address(), info.TCPPort).listed = true
			if slices.Contains(info.Topics, peersTopic) && !c.peers.wanted.Swap(true) {
				c.peers.wakeup.Send()
			}
		}
	})
	return len(answer.Producers) > 0
}

// findClash returns an error if one nsqlookupd lists two nsqd at the same address.
func findClash(listed []nodeInfo) error {
	for i, a := range listed {
		for _, b := range listed[:i] {
			if a.address() == b.address() {
				return fmt.Errorf("the nsqd that registered from %s and %s both claim the address %s, so only one is used; "+
					"give each its own --broadcast-address, or its own --broadcast-tcp-port and --broadcast-http-port", a.Remote, b.Remote, a.address())
			}
		}
	}
	return nil
}

func (i nodeInfo) address() address {
	return address{host: dialable(i.Host), port: strconv.Itoa(i.HTTPPort)}
}

// applyList takes the combined answer of all nsqlookupd, and marks the nodes
// that it no longer lists. It forgets a node that has been away for forgetAfter
// or has changed its TCP port, but never one that is connected. An empty list is
// ignored. The caller holds mu.
func (c *Cluster) applyList(listed []nodeInfo, now time.Time) {
	if len(listed) == 0 {
		return
	}
	// nsqlookupd has restarted if the nodes that it listed before are all on new
	// connections. Otherwise a node that it no longer lists has stopped.
	var same, reconnected bool
	for _, info := range listed {
		for _, before := range c.listed {
			same = same || before.Remote == info.Remote
			reconnected = reconnected || before.Remote != info.Remote && before.address() == info.address()
		}
	}
	sameLookupd := same || !reconnected
	c.listed, c.listedAt = listed, now
	c.all = slices.DeleteFunc(c.all, func(n *Node) bool {
		i := slices.IndexFunc(listed, func(info nodeInfo) bool { return info.address() == n.api.address })
		n.unregistered = i < 0 && sameLookupd && (n.listed || n.unregistered)
		n.listed = i >= 0
		up := n.tcpPort == 0 || n.Connected()
		if n.listed || up {
			n.lastSeen = now
		}
		moved := n.listed && !up && listed[i].TCPPort != n.tcpPort
		if !moved && now.Sub(n.lastSeen) < forgetAfter {
			return false
		}
		n.forget()
		for sub := range c.subs {
			delete(sub.states, n)
		}
		return true
	})
}
