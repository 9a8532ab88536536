package faults

import (
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/testbed"
)

const (
	// lease is how long a silent instance stays in the roster.
	lease = 3 * time.Second
	// redelivery is how long nsqd takes to deliver again what a broken connection
	// had in flight, with time for it to arrive.
	redelivery = 8 * time.Second
)

// A cast is a way in which events reach one particular instance.
type cast struct {
	options []colony.Option
	direct  bool
}

var (
	multicast          = cast{options: []colony.Option{colony.Broadcast()}}
	multicastAndDirect = map[string]cast{"multicast": multicast, "direct": {direct: true}}
)

// with returns the options for a handler of such events.
func (c cast) with(opts ...colony.Option) []colony.Option { return slices.Concat(c.options, opts) }

// to returns the events, addressed so that they reach an instance.
func (c cast) to(s *instance, ms ...colony.Message) []colony.Message {
	ms = slices.Clone(ms)
	if c.direct {
		for i := range ms {
			ms[i] = direct(ms[i], s)
		}
	}
	return ms
}

// topic returns the topic on which events of a content type reach an instance.
func (c cast) topic(s *instance, contentType string) string {
	if c.direct {
		return s.inbox()
	}
	return s.NewMessage(contentType, nil).Topic
}

// eachAlone is [each] for a test that needs the processor: its cases run beside
// each other, but beside no other test.
func eachAlone[Case any](t *testing.T, cases map[string]Case, test func(*testing.T, Case)) {
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, c)
		})
	}
}

func withID(id string) setting { return func(c *colony.Config) { c.ID = id } }

// unlogged suits an instance whose handler fails by the thousand.
func unlogged(c *colony.Config) { c.Logger = slog.New(slog.DiscardHandler) }

// inbox returns the instance's response topic.
func (s *instance) inbox() string { return s.NewMessage("any", nil).ResponseTopic }

// publishSingly sends each event in an NSQ message of its own.
func (s *instance) publishSingly(ms ...colony.Message) {
	s.t.Helper()
	for _, m := range ms {
		require.NoError(s.t, s.Emit(m))
	}
}

// lists reports whether an ID is in the instance's roster.
func (s *instance) lists(id string) bool {
	return slices.ContainsFunc(s.Members(), func(m colony.Member) bool { return m.ID == id })
}

func (s *instance) awaitListed(id string, listed bool) {
	s.t.Helper()
	eventually(s.t, func(t *assert.CollectT) { assert.Equal(t, listed, s.lists(id), "%q is in the roster", id) })
}

// reset closes all connections of a link, and lets new ones through.
func reset(l *testbed.Link) {
	l.Cut()
	l.Heal()
}

// resetEvery resets a link n times, each after an interval.
func resetEvery(l *testbed.Link, interval time.Duration, n int) {
	for range n {
		time.Sleep(interval)
		reset(l)
	}
}

// carrier returns the nsqd that gets most of a topic's messages while f runs.
func (w *world) carrier(topic string, f func()) *testbed.Server {
	w.t.Helper()
	messages := func() []int {
		counts := make([]int, len(w.Nodes()))
		for i, node := range w.Nodes() {
			for _, stats := range testbed.Stats(w.t, node.HTTP) {
				if stats.Name == topic {
					counts[i] = stats.Messages
				}
			}
		}
		return counts
	}
	before := messages()
	f()
	added := messages()
	for i := range added {
		added[i] -= before[i]
	}
	require.Positive(w.t, slices.Max(added), "messages on %s", topic)
	return w.Node(slices.Index(added, slices.Max(added)))
}

// assertNoDeadLetters checks that a service has given up on nothing so far.
func (w *world) assertNoDeadLetters(service, contentType string) {
	w.t.Helper()
	letters := w.deadLetters(service, contentType)
	w.awaitDrained(names.DeadChannel)
	assert.Zero(w.t, len(letters.all()), "dead letters")
}

// finishedBy returns the payloads of the jobs that a worker has done, in order.
func finishedBy(p *testbed.Process) (payloads []string) {
	for _, line := range p.Lines() {
		if payload, ok := strings.CutPrefix(line, "done "); ok {
			payloads = append(payloads, payload)
		}
	}
	return payloads
}
