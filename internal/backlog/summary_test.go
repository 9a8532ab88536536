package backlog

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
)

// A model is one topic of an nsqd, with its reports.
type model struct {
	now     time.Time
	started int64
	stats   broker.TopicStats
	entries []entry
}

func newModel() *model { return &model{now: time.Unix(1e9, 0), started: 1e9} }

// publish counts messages in nsqd, and returns the function that reports them.
func (m *model) publish(messages, events int) (send func()) {
	m.now = m.now.Add(time.Second)
	s := span{From: m.now.UnixMilli(), To: m.now.UnixMilli(), Messages: messages, Events: events, Bytes: 100 * events}
	m.stats.Messages, m.stats.Bytes = m.stats.Messages+s.Messages, m.stats.Bytes+s.Bytes
	return func() { m.put(report{Topics: map[string]history{"t": {Spans: spans{s}}}}) }
}

func (m *model) put(b report) {
	m.now = m.now.Add(time.Microsecond)
	m.entries = append(m.entries, entry{m.now.UnixNano(), b.encode(1<<20, m.now)})
}

func (m *model) look(d depth) Backlog {
	m.stats.Channels = []broker.ChannelStats{{Name: "c", Depth: d.waiting, InFlight: d.inFlight, Deferred: d.deferred}}
	b := merge(m.entries, m.started)
	b.reconcile(map[string]broker.TopicStats{"t": m.stats}, []string{"t"}, m.now)
	m.entries = nil
	m.put(b)
	return b.Topics["t"].Spans.backlog(d, m.now)
}

func TestACountIsExactOnlyIfTheOrderCannotMatter(t *testing.T) {
	m := newModel()
	m.publish(1228, 30000)()
	assert.Equal(t, Backlog{Waiting: Count{30000, Exact}, Since: time.Unix(1e9+1, 0)}, m.look(depth{waiting: 1228}))
	m.publish(20, 20000)()
	assert.Equal(t, Backlog{Waiting: Count{19000, Estimate}, InFlight: Count{1000, Estimate}, Since: time.Unix(1e9+2, 0)},
		m.look(depth{waiting: 19, inFlight: 1}))
	assert.Zero(t, m.look(depth{}))
	m.publish(10, 10)()
	assert.Equal(t, Count{3, Exact}, m.look(depth{waiting: 3}).Waiting)
}

func TestUnreportedMessagesAreEstimatedUntilTheirReportComes(t *testing.T) {
	m := newModel()
	send := m.publish(2, 500)
	assert.Equal(t, Count{2, AtLeast}, m.look(depth{waiting: 2}).Waiting)
	send()
	assert.Equal(t, Count{500, Exact}, m.look(depth{waiting: 2}).Waiting)
	send = m.publish(1, 300)
	assert.Equal(t, Count{800, Estimate}, m.look(depth{waiting: 3}).Waiting)
	send()
	assert.Equal(t, Count{800, Exact}, m.look(depth{waiting: 3}).Waiting)
}

func TestReportsOutliveRestartsAndInterruptedReaders(t *testing.T) {
	m := newModel()
	m.publish(2, 500)()
	unfinished := m.entries
	m.look(depth{waiting: 2})
	m.entries = append(append(m.entries, unfinished...), entry{1, []byte("junk")}, entry{m.now.UnixNano(), []byte(`{"topics":{"t":{"spans":[{}]}}}`)})
	m.publish(1, 7)()
	m.now = m.now.Add(time.Minute)
	m.started, m.stats = m.now.Unix(), broker.TopicStats{}
	assert.Equal(t, Backlog{Waiting: Count{507, Exact}, Since: time.Unix(1e9+1, 0)}, m.look(depth{waiting: 3}))
	m.publish(1, 7)
	assert.Equal(t, Count{508, AtLeast}, m.look(depth{waiting: 4}).Waiting)
}

// Such messages are dated to when they are noticed. As an estimate, that would pass an old
// backlog off as a new one.
func TestMessagesThatNobodyIsAboutToReportGiveALowerBound(t *testing.T) {
	m := newModel()
	m.publish(1000, 1000) // by another NSQ client, and since consumed
	m.publish(2, 500)()
	m.now = m.now.Add(time.Hour)
	assert.Equal(t, Count{2, AtLeast}, m.look(depth{waiting: 2}).Waiting)
}

func TestALookBeforeAPublishersFirstReportLeavesNoLowerBound(t *testing.T) {
	m := newModel()
	m.publish(2, 200)
	began := m.now.UnixMilli()
	assert.Equal(t, Count{2, AtLeast}, m.look(depth{waiting: 2}).Waiting)
	m.publish(2, 200)
	m.put(report{Topics: map[string]history{"t": {Spans: spans{{From: began, To: m.now.UnixMilli(), Messages: 4, Events: 400, Bytes: 40000}}}}})
	m.publish(2, 200)
	assert.Equal(t, Count{600, Estimate}, m.look(depth{waiting: 6}).Waiting)
}

func TestALongBacklogIsWithinATenthAndItsSummarySmall(t *testing.T) {
	for seed := range uint64(5) {
		m, random := newModel(), rand.New(rand.NewPCG(seed, 0))
		type bundle struct {
			events int
			at     time.Time
		}
		var queue []bundle
		for second := range 2000 {
			size := []int{1, 30, 900}[second/700] + random.IntN(second/350+1)
			m.publish(10, 10*size)()
			for range 10 {
				queue = append(queue, bundle{size, m.now})
			}
			if queue = queue[random.IntN(10):]; second%100 < 99 {
				continue
			}
			want := 0
			for _, b := range queue {
				want += b.events
			}
			got := m.look(depth{waiting: len(queue)})
			require.InEpsilon(t, want, got.Waiting.Events, 0.1)
			require.InEpsilon(t, m.now.Sub(queue[0].at), m.now.Sub(got.Since), 0.1)
			require.Less(t, len(m.entries[0].body), 8<<10)
		}
		assert.LessOrEqual(t, len(merge(m.entries, m.started).encode(500, m.now)), 500)
	}
}
