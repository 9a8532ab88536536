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

const (
	// forgetAfter is how long a node that is neither listed nor connected is
	// still tried. A restarted nsqlookupd needs up to 30 s to hear from it.
	forgetAfter = 2 * time.Minute
	// trustListFor is well below the 300 s after which nsqlookupd drops a
	// silent node, and others may start to count without it.
	trustListFor = time.Minute
)

type lookupd struct {
	*api
	outage   outage
	answered atomic.Bool
}

// nodeInfo is an nsqd as its /info and nsqlookupd's /nodes describe it.
type nodeInfo struct {
	Host     string   `json:"broadcast_address"`
	HTTPPort int      `json:"http_port"`
	TCPPort  int      `json:"tcp_port"`
	Topics   []string `json:"topics"`
}

// err explains why this nsqlookupd has led to no node.
func (l *lookupd) err() error {
	if err := l.outage.get(); err != nil || !l.answered.Load() {
		return err
	}
	return fmt.Errorf("nsqlookupd %s lists no nsqd; start one with --lookupd-tcp-address", l)
}

// discover polls every nsqlookupd. Its answer names each topic of each node,
// so the larger it grows the less often it is asked for.
func (c *Cluster) discover() {
	for hurried := 0; ; hurried++ {
		interval := time.Second
		answers := make([][]nodeInfo, len(c.lookupds))
		var polls sync.WaitGroup
		for i, l := range c.lookupds {
			polls.Go(func() { answers[i] = c.poll(l) })
		}
		polls.Wait()
		listed := slices.Concat(answers...)
		c.update(func() { c.relist(listed) })

		for _, info := range listed {
			interval = min(max(interval, time.Duration(len(info.Topics))*25*time.Millisecond), 5*time.Second)
		}
		down := func(n *Node) bool { return n.Err() != nil }
		if len(listed) > 0 && !slices.ContainsFunc(c.Nodes(), down) {
			hurried = -1
		} else {
			interval = min(interval, wait.Backoff(2*firstRetry, lastRetry, hurried))
		}
		if !wait.Sleep(c.ctx, wait.Jitter(interval*4/5), c.rediscover) {
			return
		}
	}
}

// poll asks one nsqlookupd, and starts on the nodes that it names without
// waiting for the others.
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

// relist notes which nodes are no longer listed. An empty list says nothing,
// and a connection that works is never given up.
func (c *Cluster) relist(listed []nodeInfo) {
	if len(listed) == 0 {
		return
	}
	now := time.Now()
	c.lookedUp = now
	c.nodes.Store(new(slices.DeleteFunc(slices.Clone(c.Nodes()), func(n *Node) bool {
		i := slices.IndexFunc(listed, func(info nodeInfo) bool { return info.address() == n.api.address })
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
			delete(sub.ties, n)
		}
		return true
	})))
}

// Quorum reports whether the nodes for which has is true are enough to be sure
// that they overlap with anybody else's quorum: more than half of the nodes
// that are named, listed or connected, or exactly half with the first among
// them. Nodes that appeared after settled are not counted yet. If nsqlookupd
// has long been out of reach, the list may be stale and all are needed.
func (c *Cluster) Quorum(settled time.Time, has func(*Node) bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	voters, votes, first := 0, 0, false
	for _, n := range c.Nodes() {
		if n.voting.IsZero() || n.voting.After(settled) {
			continue
		}
		voters++
		if has(n) {
			votes++
			first = first || voters == 1
		}
	}
	if !c.lookedUp.IsZero() && time.Since(c.lookedUp) > trustListFor {
		return votes > 0 && votes == voters
	}
	return 2*votes > voters || 2*votes == voters && first
}
