package backlog

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// A span normally covers one tick. It is split where bundles change in size, at most
	// maxSplits times in a tick.
	tick, maxSplits = 100 * time.Millisecond, 16
	// A Reporter sends up to burst reports a tick apart, and then one for each interval.
	burst, interval = 5, time.Second
	// After one report in checkEvery, chosen at random, a Reporter looks at the report topic,
	// and summarizes it if it has over maxEntries messages.
	checkEvery, maxEntries = 32, 64
	// sendTimeout bounds the wait for nsqd.
	sendTimeout = 250 * time.Millisecond
	// refusedFor is how long a Reporter is silent once nsqd has refused it the report topic.
	refusedFor = 5 * time.Minute
	// One atomic word has a number of messages from this bit up, and their events below it.
	messagesBit = 36
)

// A Meter counts what one route publishes.
type Meter struct {
	Topic string

	latest atomic.Pointer[counter] // a route seldom changes its node
}

// A counter counts what has gone to one topic of one node since the last tick.
type counter struct {
	place
	counts, bytes atomic.Int64
	splits        atomic.Int32
}

func unpack(counts int64) (messages, events int) {
	return int(counts >> messagesBit), int(counts & (1<<messagesBit - 1))
}

// differs reports whether a bundle has a very different size from those counted so far.
func (c *counter) differs(size int) bool {
	messages, events := unpack(c.counts.Load())
	return size*messages > 4*events || 4*size*messages < events
}

// A place is one topic of one node.
type place struct {
	node  *broker.Node
	topic string
}

// A Reporter tells each nsqd what an instance has published there. A report that is lost
// costs only precision, so none is sent twice.
type Reporter struct {
	cluster *broker.Cluster
	logger  *slog.Logger
	active  wait.Wakeup
	stop    context.CancelFunc
	ended   chan struct{}

	// These belong to the goroutine.
	mustAsk      bool // nsqd may refuse the report topic, and has yet to be asked
	refusedUntil time.Time

	mu      sync.Mutex
	started map[*counter]time.Time // the counters that are not at zero, and since when
	unsent  map[place]spans
}

// NewReporter returns a Reporter for the cluster that has the given Config.
func NewReporter(cluster *broker.Cluster, config broker.Config) *Reporter {
	return &Reporter{
		cluster: cluster, logger: config.Logger, mustAsk: config.AuthSecret != "", active: wait.NewWakeup(),
		started: map[*counter]time.Time{}, unsent: map[place]spans{},
	}
}

// Start reports in the background, until Close.
func (r *Reporter) Start() {
	ctx, stop := context.WithCancel(context.Background())
	r.stop, r.ended = stop, make(chan struct{})
	go func() {
		defer close(r.ended)
		r.run(ctx)
		r.readCounters()
		r.report()
	}()
}

// Close has the last report sent, and waits for that until ctx ends. Closing the cluster
// ends what is left.
func (r *Reporter) Close(ctx context.Context) {
	if r.stop != nil {
		r.stop()
		_ = wait.On(ctx).For(r.ended) // the report is not worth an error
	}
}

// Add counts messages that a node has accepted. Unless they are delayed, it takes a lock
// and reads the clock only a few times in a tick.
func (r *Reporter) Add(m *Meter, n *broker.Node, messages []broker.Message) {
	c := m.latest.Load()
	if c == nil || c.node != n {
		c = &counter{place: place{n, m.Topic}}
		m.latest.Store(c)
	}
	for _, message := range messages {
		events := eventsIn(message)
		if message.Delay > 0 {
			r.addDelayed(c.place, message, events)
			continue
		}
		if c.differs(events) && c.splits.Load() < maxSplits {
			c.splits.Add(1)
			r.mu.Lock()
			r.read(c)
			r.mu.Unlock()
		}
		c.bytes.Add(int64(len(message.Body)))
		if counts := 1<<messagesBit + int64(events); c.counts.Add(counts) == counts {
			r.mu.Lock()
			r.started[c] = time.Now()
			r.mu.Unlock()
			r.active.Send()
		}
	}
}

func eventsIn(m broker.Message) int {
	if m.Envelopes > 0 || !wire.IsBundle(m.Body) {
		return max(m.Envelopes, 1)
	}
	b, _ := wire.Decode(m.Body) // a corrupt bundle counts as one event
	return max(len(b.Records), 1)
}

func (r *Reporter) addDelayed(p place, m broker.Message, events int) {
	now := time.Now()
	due := now.Add(min(m.Delay, p.node.MaxDelay())).UnixMilli()
	r.mu.Lock()
	defer r.mu.Unlock()
	all := append(r.unsent[p], span{From: due, To: due, Messages: 1, Events: events, Bytes: len(m.Body)})
	if len(all) > 4*maxSpans {
		all.sort()
		all = all.compact(maxSpans, now)
	}
	r.unsent[p] = all
	r.active.Send()
}

// readCounters ends a tick.
func (r *Reporter) readCounters() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for c := range r.started {
		c.splits.Store(0)
		r.read(c)
	}
}

// read turns a counter into a span, and resets it. The caller holds mu.
func (r *Reporter) read(c *counter) {
	if from, ok := r.started[c]; ok {
		s := span{To: time.Now().UnixMilli(), Bytes: int(c.bytes.Swap(0))}
		s.From = min(from.UnixMilli(), s.To)
		s.Messages, s.Events = unpack(c.counts.Swap(0))
		r.unsent[c.place] = append(r.unsent[c.place], s)
		delete(r.started, c)
	}
}

func (r *Reporter) run(ctx context.Context) {
	// Each report adds an interval to busyUntil. None is sent while that is burst intervals away.
	var busyUntil time.Time
	for wait.On(ctx).For(r.active) == nil && wait.Sleep(ctx, tick, nil) {
		r.readCounters()
		now := time.Now()
		if busyUntil.Sub(now) > (burst-1)*interval {
			r.active.Send()
			continue
		}
		busyUntil = now.Add(max(busyUntil.Sub(now), 0) + interval)
		r.report()
	}
}

// report sends each node the spans that it lacks.
func (r *Reporter) report() {
	r.mu.Lock()
	unsent := r.unsent
	r.unsent = map[place]spans{}
	r.mu.Unlock()

	reports, now := map[*broker.Node]report{}, time.Now()
	for p, all := range unsent {
		if reports[p.node].Topics == nil {
			reports[p.node] = report{Topics: map[string]history{}}
		}
		slices.Reverse(all) // for those of the same millisecond
		all.sort()
		reports[p.node].Topics[p.topic] = history{Spans: all.compact(maxSpans, now)}
	}
	for n, unsent := range reports {
		if now.Before(r.refusedUntil) || n.Stalled(now) || n.Unhealthy() != nil {
			continue
		}
		if err := r.send(n, unsent.encode(r.cluster.MaxMessage(), now)); broker.IsFinal(err) {
			if r.refusedUntil.IsZero() && !errors.Is(err, broker.ErrClosed) {
				r.logger.Info("colony: nsqd refuses this instance's reports of what it publishes, so colony ls counts those events in NSQ messages", "topic", Topic, "error", err)
			}
			r.refusedUntil = now.Add(refusedFor)
		}
	}
}

func (r *Reporter) send(n *broker.Node, body []byte) error {
	if r.mustAsk {
		// A refused publish would cost the connection that the events use. And an instance
		// that may not read the reports could not summarize them.
		tap, err := n.Tap(broker.Feed{Topic: Topic, Channel: channel})
		if err != nil {
			return err
		}
		tap.Close()
		r.mustAsk = false
	}
	ctx := context.Background() // each step has its own limit
	brief, cancel := context.WithTimeout(ctx, sendTimeout)
	defer cancel()
	if _, err := n.Publish(wait.On(brief), Topic, broker.Message{Body: body}); err != nil || rand.N(checkEvery) > 0 {
		return err
	}
	if d, clients, err := reportQueue(ctx, n); err == nil && clients == 0 && d.waiting > maxEntries {
		_, _, _ = summarize(ctx, r.cluster, n, nil) // a later report tries again
	}
	return nil
}
