package chaos

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/testbed"
)

// A meter measures what the instances in this process cost, there and in NSQ.
type meter struct {
	t       *testing.T
	cluster *testbed.Cluster
	brokers []int // process IDs
	// The last message counts that were seen, kept because nsqd forgets those of
	// a topic or channel that it removes.
	topics, channels map[string]int

	nsqdRequests, lookupdRequests, httpBytes, heartbeats atomic.Int64
}

// newMeter takes every child of this process for a server of the cluster.
func newMeter(t *testing.T, cluster *testbed.Cluster) *meter {
	entries, err := os.ReadDir("/proc")
	require.NoError(t, err)
	var brokers []int
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		if stat, err := readProcStat(pid); err == nil && stat.parent == os.Getpid() {
			brokers = append(brokers, pid)
		}
	}
	require.Len(t, brokers, 1+len(cluster.Nodes()))
	return &meter{t: t, cluster: cluster, brokers: brokers, topics: map[string]int{}, channels: map[string]int{}}
}

// dial is a Config.Dial that counts.
func (m *meter) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, addr)
	switch {
	case err != nil:
		return nil, err
	case addr == m.cluster.Lookupd():
		return &meteredConn{conn, []byte(" HTTP/1.1\r\n"), &m.lookupdRequests, &m.httpBytes}, nil
	case slices.Contains(m.cluster.NSQD(), addr):
		return &meteredConn{conn, []byte(" HTTP/1.1\r\n"), &m.nsqdRequests, &m.httpBytes}, nil
	}
	return &meteredConn{conn, []byte("NOP\n"), &m.heartbeats, new(atomic.Int64)}, nil
}

// A meteredConn counts the marks that it writes and the bytes that it reads.
type meteredConn struct {
	net.Conn
	mark        []byte
	marks, read *atomic.Int64
}

func (c *meteredConn) Write(p []byte) (int, error) {
	c.marks.Add(int64(bytes.Count(p, c.mark)))
	return c.Conn.Write(p)
}

func (c *meteredConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.read.Add(int64(n))
	return n, err
}

// A quantity is something that a meter measures.
type quantity int

const (
	instanceCPU quantity = iota // in milliseconds
	brokerCPU
	published // NSQ messages
	delivered
	heartbeats
	nsqdRequests
	lookupdRequests
	httpKiB
	quantities
)

// A cost is what was used in a span of time.
type cost struct {
	time time.Duration
	used [quantities]float64
}

func (m *meter) measure(f func()) cost {
	before, began := m.read(), time.Now()
	f()
	c := cost{time.Since(began), m.read()}
	for q := range quantities {
		c.used[q] -= before[q]
	}
	return c
}

// read returns the totals so far.
func (m *meter) read() [quantities]float64 {
	used := [quantities]float64{
		instanceCPU:     m.cpu(os.Getpid()),
		brokerCPU:       m.cpu(m.brokers...),
		heartbeats:      float64(m.heartbeats.Load()),
		nsqdRequests:    float64(m.nsqdRequests.Load()),
		lookupdRequests: float64(m.lookupdRequests.Load()),
		httpKiB:         float64(m.httpBytes.Load()) / 1024,
	}
	for _, addr := range m.cluster.NSQD() {
		for _, topic := range testbed.Stats(m.t, addr) {
			m.topics[addr+" "+topic.Name] = topic.Messages
			for _, channel := range topic.Channels {
				m.channels[addr+" "+topic.Name+" "+channel.Name] = channel.Messages
			}
		}
	}
	for _, n := range m.topics {
		used[published] += float64(n)
	}
	for _, n := range m.channels {
		used[delivered] += float64(n)
	}
	return used
}

func (m *meter) cpu(pids ...int) (milliseconds float64) {
	for _, pid := range pids {
		stat, err := readProcStat(pid)
		require.NoError(m.t, err)
		milliseconds += 1000 * stat.cpu.Seconds()
	}
	return milliseconds
}

// A procStat is what a meter needs from /proc/PID/stat.
type procStat struct {
	parent int
	cpu    time.Duration // in user and kernel mode together
}

func readProcStat(pid int) (procStat, error) {
	const tick = time.Second / 100 // Linux's USER_HZ
	line, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return procStat{}, err
	}
	// The command's name, in parentheses, may itself hold spaces and parentheses.
	// fields[0] is the field after it, which proc(5) numbers 3.
	fields := strings.Fields(string(line[bytes.LastIndexByte(line, ')')+1:]))
	if len(fields) < 13 {
		return procStat{}, fmt.Errorf("process %d has too short a stat line: %q", pid, line)
	}
	var parent, user, kernel int
	_, err = fmt.Sscan(fields[1]+" "+fields[11]+" "+fields[12], &parent, &user, &kernel)
	return procStat{parent, time.Duration(user+kernel) * tick}, err
}

func (c cost) perSecond() cost {
	for q := range quantities {
		c.used[q] /= c.time.Seconds()
	}
	return cost{time.Second, c.used}
}

func (c cost) String() string {
	u := c.used
	return fmt.Sprintf("in %v: CPU %.0f ms in instances, %.0f ms in brokers; %.0f messages published, %.0f delivered, %.0f heartbeats; "+
		"%.0f HTTP requests to nsqd, %.0f to nsqlookupd, %.0f KiB of answers", c.time.Round(time.Millisecond),
		u[instanceCPU], u[brokerCPU], u[published], u[delivered], u[heartbeats], u[nsqdRequests], u[lookupdRequests], u[httpKiB])
}
