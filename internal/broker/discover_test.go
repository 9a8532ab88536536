package broker

import (
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A listing feeds nsqlookupd's answers to a Cluster that connects to nothing.
type listing struct {
	*Cluster
	now time.Time
}

func newListing(t *testing.T, nsqd ...string) *listing {
	c, err := New(Config{NSQD: nsqd, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	c.Close() // a closed Cluster records nodes, but starts no goroutine for them
	c.named = nil
	c.Start()
	return &listing{c, time.Now()}
}

// answer takes one word for each listed node: a letter for its host, and a digit
// for its connection to nsqlookupd.
func (l *listing) answer(after time.Duration, words string) {
	l.now = l.now.Add(after)
	var listed []nodeInfo
	for word := range strings.FieldsSeq(words) {
		listed = append(listed, nodeInfo{Host: word[:1], HTTPPort: 4151, TCPPort: 4150, Remote: word})
	}
	l.update(func() {
		for _, info := range listed {
			l.node(info.address(), info.TCPPort).listed = true
		}
		l.applyList(listed, l.now)
	})
}

// hosts returns the hosts of the nodes whose status matches.
func (l *listing) hosts(match func(NodeStatus) bool) (hosts string) {
	for _, n := range l.snapshot(l.now).Nodes {
		if match(n) {
			hosts += n.Node.api.host
		}
	}
	return hosts
}

func isStopped(n NodeStatus) bool { return n.Stopped }

func TestWhenAnUnlistedNodeCountsAsStopped(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name    string
		answers []string
		stopped string
	}{
		{"it leaves while another stays", []string{"a1 b1", "a1"}, "b"},
		{"it stays away", []string{"a1 b1", "a1", "a1"}, "b"},
		{"it comes back", []string{"a1 b1", "a1", "a1 b2"}, ""},
		{"another replaces it between two polls", []string{"a1", "b1"}, "a"},
		{"it leaves while one stays and one reconnects", []string{"a1 b1 c1", "a1 b2"}, "c"},
		{"nsqlookupd restarts", []string{"a1 b1", "a2"}, ""},
		{"it is still missing just after that restart", []string{"a1 b1", "a2", "a2"}, ""},
		{"the list is empty", []string{"a1 b1", ""}, ""},
	} {
		l := newListing(t)
		for _, answer := range c.answers {
			l.answer(time.Second, answer)
		}
		assert.Equal(t, c.stopped, l.hosts(isStopped), c.name)
	}
}

func TestNodeThatDoesNotRegisterAgainIsStoppedAndThenForgotten(t *testing.T) {
	t.Parallel()
	l := newListing(t)
	l.answer(0, "a1 b1")
	l.answer(45*time.Second, "a2")
	assert.Empty(t, l.hosts(isStopped))
	l.answer(time.Second, "a2")
	assert.Equal(t, "b", l.hosts(isStopped))
	assert.Equal(t, l.now, l.Snapshot().ListedAt)
	l.answer(74*time.Second, "a2")
	assert.Len(t, l.Nodes(), 1)
}

func TestConnectedOrConfiguredNodeIsNeverStopped(t *testing.T) {
	t.Parallel()
	l := newListing(t, "c:4151")
	l.answer(0, "a1 b1 c1")
	started := l.now.Add(-time.Minute)
	l.Nodes()[1].publisher.Store(&publisher{limits: &limits{started: started}})
	l.answer(time.Hour, "a1")
	assert.Empty(t, l.hosts(isStopped))
	size, _ := l.Snapshot().Census()
	assert.Equal(t, 3, size)
	assert.Equal(t, started, l.Snapshot().Nodes[1].Started)
}

func TestNodeIsJustListedUntilItHasBeenTried(t *testing.T) {
	t.Parallel()
	justListed := func(n NodeStatus) bool { return n.JustListed }
	l := newListing(t)
	l.answer(0, "a1")
	l.answer(time.Second, "a1 b1")
	assert.Equal(t, "b", l.hosts(justListed))
	l.Nodes()[1].outage.set(errors.New("connection refused"))
	assert.Empty(t, l.hosts(justListed))
}
