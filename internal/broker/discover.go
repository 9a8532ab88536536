package broker

import (
	"fmt"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/wait"
)

// forgetAfter is how long a node that is neither listed nor connected is still
// tried.
const forgetAfter = 2 * time.Minute

type lookupd struct {
	*api
	outage   outage
	answered atomic.Bool
}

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

// err explains why no node has been found through this nsqlookupd.
func (l *lookupd) err() error {
	if err := l.outage.get(); err != nil || !l.answered.Load() {
		return err
	}
	return fmt.Errorf("nsqlookupd %s lists no nsqd; start one with --lookupd-tcp-address", l)
}

// discover polls every nsqlookupd until the Cluster closes. An answer names each
// topic of each node, so larger answers are polled less often. While a node is
// down or none is listed, polls are more frequent.
func (c *Cluster) discover() {
	for retries := 0; ; retries++ {
		interval := time.Second
		answers := make([][]nodeInfo, len(c.lookupds))
		var polls sync.WaitGroup
		for i, l := range c.lookupds {
			polls.Go(func() { answers[i] = c.poll(l) })
		}
		polls.Wait()
		listed := slices.Concat(answers...)
		c.update(func() { c.applyList(listed, time.Now()) })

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

// poll asks one nsqlookupd for its nodes, and starts connecting to them without
// waiting for the answers of the other nsqlookupd.
func (c *Cluster) poll(l *lookupd) []nodeInfo {
	answer, err := get[struct{ Producers []nodeInfo }](c.ctx, l.api, "/nodes", nil)
	if c.ctx.Err() != nil {
		return nil
	}
	if err != nil {
		err = fmt.Errorf("nsqlookupd %s: %w", l, wrongPort(err, "nsqlookupd", "4161"))
	}
	l.outage.set(err)
	l.answered.Store(err == nil)
	c.update(func() {
		for _, info := range answer.Producers {
			c.node(info.address(), info.TCPPort).listed = true
		}
	})
	return answer.Producers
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
	c.nodes.Store(new(slices.DeleteFunc(slices.Clone(c.Nodes()), func(n *Node) bool {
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
	})))
}
