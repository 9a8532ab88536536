// Package embedded runs a real nsqlookupd and one or several real nsqd inside
// the calling process, for demos, development and tests.
//
// Every server listens on 127.0.0.1 only. The nodes live and die with the
// process, so a cluster from this package is no place for production data.
package embedded

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/nsqio/nsq/nsqd"
)

// Config describes a cluster. The zero value is one silent nsqd on free ports,
// whose data is removed at Close.
type Config struct {
	// Nodes is the number of nsqd. Zero means one. Any further node that has
	// its data in DataDir starts too, so that no message stays hidden.
	Nodes int

	// DataDir keeps durable topics and channels from one run to the next, in
	// one subdirectory per node: nsqd-1, nsqd-2 and so on. It is created if it
	// is missing. Empty means a temporary directory, removed at Close.
	//
	// With a DataDir the nodes have no memory queue, so their backlog also
	// survives a kill of the process. Messages that are delayed, wait for a retry
	// or are in flight are in memory all the same, and only Close saves them.
	DataDir string

	// The ports of nsqlookupd. Zero means a free port.
	LookupdTCPPort, LookupdHTTPPort int

	// The ports of the first nsqd. Zero means a free port, which is what the
	// other nodes always get. A node in DataDir takes the ports of its last run
	// again if they are free.
	NSQDTCPPort, NSQDHTTPPort int

	// Configure adjusts the options of each nsqd before it starts. Changes to
	// the listen addresses are ignored, so that the node stays on loopback.
	Configure func(*nsqd.Options)

	// Logger receives the servers' logs. NSQ reports every connection and
	// request as INFO, so those lines arrive at debug level. Nil means silence.
	Logger *slog.Logger
}

// Cluster is a running nsqlookupd with its nsqd. It is safe for concurrent use.
type Cluster struct {
	config  Config
	tempDir string // empty when the data directory is the caller's
	lookupd *server

	mu     sync.Mutex
	nodes  []*server
	lastID int
	closed bool
}

// Start starts a cluster and returns once nsqlookupd lists every node. After an
// error, nothing is left running.
func Start(config Config) (*Cluster, error) {
	if config.Nodes < 0 {
		return nil, fmt.Errorf("embedded: Nodes is %d; it cannot be negative", config.Nodes)
	}
	ids, err := nodeIDs(config)
	if err != nil {
		return nil, fmt.Errorf("embedded: read the data directory: %w", err)
	}
	// nsqlookupd comes first. An nsqd that misses it tries again only after
	// 15 s, and that late handshake is a data race inside nsqd.
	lookupd, err := startLookupd(config)
	if err != nil {
		return nil, fmt.Errorf("embedded: start nsqlookupd: %w", err)
	}
	c := &Cluster{config: config, lookupd: lookupd}
	if config.DataDir == "" {
		if c.tempDir, err = os.MkdirTemp("", "colony-nsq-"); err != nil {
			return nil, errors.Join(fmt.Errorf("embedded: create a data directory: %w", err), c.Close())
		}
	}
	for _, id := range ids {
		if _, err := c.startNode(id); err != nil {
			return nil, errors.Join(err, c.Close())
		}
	}
	return c, nil
}

// nodeIDs returns, in order, the nodes that are asked for or have left data.
func nodeIDs(config Config) (ids []int, err error) {
	for i := range max(config.Nodes, 1) {
		ids = append(ids, i+1)
	}
	entries, err := os.ReadDir(config.DataDir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) { // which an empty name is, too
		return nil, err
	}
	for _, entry := range entries {
		_, digits, _ := strings.Cut(entry.Name(), "-")
		if id, _ := strconv.Atoi(digits); id > 0 && nodeName(id) == entry.Name() {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}

// Lookupd returns the HTTP address of nsqlookupd, as host:port.
func (c *Cluster) Lookupd() string { return c.lookupd.httpAddr.String() }

// NSQD returns the HTTP address of each nsqd, as host:port, oldest first.
func (c *Cluster) NSQD() []string {
	c.mu.Lock()
	defer c.mu.Unlock()
	addrs := make([]string, len(c.nodes))
	for i, node := range c.nodes {
		addrs[i] = node.httpAddr.String()
	}
	return addrs
}

// AddNode starts one more nsqd on free ports, and returns its HTTP address once
// nsqlookupd lists it.
func (c *Cluster) AddNode() (httpAddr string, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return "", errors.New("embedded: cannot add a node: the cluster is closed")
	}
	return c.startNode(c.lastID + 1)
}

func (c *Cluster) startNode(id int) (httpAddr string, err error) {
	dir := filepath.Join(cmp.Or(c.config.DataDir, c.tempDir), nodeName(id))
	node, err := startNSQD(c.config, id, dir, c.lookupd)
	if err != nil {
		return "", fmt.Errorf("embedded: start %s: %w", nodeName(id), err)
	}
	c.nodes, c.lastID = append(c.nodes, node), id
	return node.httpAddr.String(), nil
}

// Close disconnects every client, lets each nsqd write its durable messages to
// disk, and stops the servers. It waits for no client. Later calls return nil.
func (c *Cluster) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil
	}
	c.closed = true

	// nsqlookupd goes last, so that no nsqd tries to reconnect to it.
	var errs []error
	for _, node := range c.nodes {
		errs = append(errs, node.stop())
	}
	errs = append(errs, c.lookupd.stop())
	if c.tempDir != "" {
		errs = append(errs, os.RemoveAll(c.tempDir))
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("embedded: close: %w", err)
	}
	return nil
}
