package testbed

import (
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"testing"
)

// Cluster is an nsqlookupd and its nsqd, each in a child process.
type Cluster struct {
	t       testing.TB
	dir     string
	flags   []string
	lookupd *Server

	mu    sync.Mutex
	nodes []*Server
	more  []*Server // further nsqlookupd
}

// NewCluster starts nsqlookupd and n nsqd, and returns once all are listed.
//
// The nsqd run on their default options, apart from addresses, IDs, data paths
// and a log level of warn. The flags are nsqd's own, such as
// "--mem-queue-size=0", and apply to every node, later ones too.
func NewCluster(t testing.TB, n int, flags ...string) *Cluster {
	t.Helper()
	c := &Cluster{t: t, dir: t.TempDir(), flags: flags, lookupd: newServer(t, roleLookupd)}
	// One clean-up, registered now, so that servers that are added or restarted
	// later still outlive the services that the test opens in between.
	t.Cleanup(func() {
		for _, node := range c.Nodes() {
			node.cleanUp()
		}
		for _, lookupd := range append(c.more, c.lookupd) {
			lookupd.cleanUp()
		}
	})
	c.lookupd.Start()
	for range n {
		c.AddNode()
	}
	return c
}

// AddLookupd starts one more nsqlookupd, with which the nodes that are added later
// register too.
func (c *Cluster) AddLookupd() *Server {
	c.t.Helper()
	s := newServer(c.t, roleLookupd)
	c.more = append(c.more, s)
	s.Start()
	return s
}

// AddNode starts one more nsqd, with flags after those of the cluster.
func (c *Cluster) AddNode(flags ...string) *Server {
	c.t.Helper()
	return c.addNode(append([]*Server{c.lookupd}, c.more...), flags)
}

// AddLoneNode is AddNode for an nsqd that has no nsqlookupd.
func (c *Cluster) AddLoneNode(flags ...string) *Server {
	c.t.Helper()
	return c.addNode(nil, flags)
}

func (c *Cluster) addNode(lookupds []*Server, flags []string) *Server {
	c.t.Helper()
	s := newServer(c.t, roleNSQD)
	c.mu.Lock()
	c.nodes = append(c.nodes, s)
	id := strconv.Itoa(len(c.nodes))
	c.mu.Unlock()

	s.lookupds = lookupds
	for _, lookupd := range lookupds {
		s.flags = append(s.flags, "--lookupd-tcp-address="+lookupd.TCP)
	}
	s.dir = filepath.Join(c.dir, "nsqd-"+id)
	s.flags = slices.Concat(s.flags, []string{
		"--https-address=" + s.HTTPS,
		"--node-id=" + id,
		"--data-path=" + s.dir,
	}, c.flags, flags)
	s.Start()
	return s
}

// Lookupd returns the HTTP address of nsqlookupd.
func (c *Cluster) Lookupd() string { return c.lookupd.HTTP }

// NSQD returns the HTTP address of every nsqd, running or not, oldest first.
func (c *Cluster) NSQD() []string {
	var addrs []string
	for _, node := range c.Nodes() {
		addrs = append(addrs, node.HTTP)
	}
	return addrs
}

// LookupdServer returns nsqlookupd, to stop or restart it. A running nsqd takes
// up to 30 s to register with one that has restarted.
func (c *Cluster) LookupdServer() *Server { return c.lookupd }

// Node returns the nsqd at index i of [Cluster.Nodes].
func (c *Cluster) Node(i int) *Server { return c.Nodes()[i] }

// Nodes returns every nsqd, running or not, oldest first.
func (c *Cluster) Nodes() []*Server {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.nodes)
}
