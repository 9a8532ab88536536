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
	HTTPPort int      `json:"http_port"`
	TCPPort  int      `json:"tcp_port"`
	Topics   []string `json:"topics"`
	Remote   string   `json:"remote_address"` // of its connection to nsqlookupd
	Started  int64    `json:"start_time"`     // in Unix seconds, from /info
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
		c.update(func() { c.relist(listed, time.Now()) })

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
func (c *Cluster) relist(listed []nodeInfo, now time.Time) {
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
	unbroken := same || !reconnected
	c.listed, c.lookedUp = listed, now
	c.nodes.Store(new(slices.DeleteFunc(slices.Clone(c.Nodes()), func(n *Node) bool {
		i := slices.IndexFunc(listed, func(info nodeInfo) bool { return info.address() == n.api.address })
		n.unregistered = i < 0 && unbroken && (n.listed || n.unregistered)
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
