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
	// A new span lasts a tick. Up to maxCuts in a tick end sooner, where bundles change in size.
	tick, maxCuts = 100 * time.Millisecond, 16
	// A Reporter sends up to burst reports a tick apart, and then one for each interval.
	burst, interval = 5, time.Second
	// After one report in checkEvery, a Reporter summarizes a tally of over maxEntries.
	checkEvery, maxEntries = 32, 64
	// sendTimeout bounds the wait for nsqd.
	sendTimeout = 250 * time.Millisecond
	// refusedFor is how long a Reporter is silent once nsqd has refused it the tally.
	refusedFor = 5 * time.Minute
	// A gauge's counts has the messages above this bit, and the events below.
	messagesBit = 36
)

// A Meter counts what one route publishes.
type Meter struct {
	Topic string

	latest atomic.Pointer[gauge] // a route seldom changes its node
}

// A gauge counts what has gone to one topic of one node since the last tick.
type gauge struct {
	place
	counts, bytes atomic.Int64
	cuts          atomic.Int32
}

func split(counts int64) (messages, events int) {
	return int(counts >> messagesBit), int(counts & (1<<messagesBit - 1))
}

// differs reports whether a bundle has a very different size from those counted so far.
func (g *gauge) differs(size int) bool {
	messages, events := split(g.counts.Load())
	return size*messages > 4*events || 4*size*messages < events
}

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
	mustAsk      bool // nsqd may refuse the tally, and has yet to be asked
	refusedUntil time.Time

	mu      sync.Mutex
	started map[*gauge]time.Time // the gauges that are not at zero
	unsent  map[place]spans
}

// NewReporter returns a Reporter for the cluster that has the given Config.
func NewReporter(cluster *broker.Cluster, config broker.Config) *Reporter {
	return &Reporter{
		cluster: cluster, logger: config.Logger, mustAsk: config.AuthSecret != "", active: wait.NewWakeup(),
		started: map[*gauge]time.Time{}, unsent: map[place]spans{},
	}
}

// Start reports in the background, until Close.
func (r *Reporter) Start() {
	ctx, stop := context.WithCancel(context.Background())
	r.stop, r.ended = stop, make(chan struct{})
	go func() {
		defer close(r.ended)
		r.run(ctx)
		r.readGauges()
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
	g := m.latest.Load()
	if g == nil || g.node != n {
		g = &gauge{place: place{n, m.Topic}}
		m.latest.Store(g)
	}
	for _, message := range messages {
		events := eventsIn(message)
		if message.Delay > 0 {
			r.addDelayed(g.place, message, events)
			continue
		}
		if g.differs(events) && g.cuts.Load() < maxCuts {
			g.cuts.Add(1)
			r.mu.Lock()
			r.read(g)
			r.mu.Unlock()
		}
		g.bytes.Add(int64(len(message.Body)))
		if counts := 1<<messagesBit + int64(events); g.counts.Add(counts) == counts {
			r.mu.Lock()
			r.started[g] = time.Now()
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
		all = all.thin(maxSpans, now)
	}
	r.unsent[p] = all
	r.active.Send()
}

// readGauges ends a tick.
func (r *Reporter) readGauges() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for g := range r.started {
		g.cuts.Store(0)
		r.read(g)
	}
}

// read turns a gauge's counts into a span. The caller holds mu.
func (r *Reporter) read(g *gauge) {
	if from, ok := r.started[g]; ok {
		s := span{To: time.Now().UnixMilli(), Bytes: int(g.bytes.Swap(0))}
		s.From = min(from.UnixMilli(), s.To)
		s.Messages, s.Events = split(g.counts.Swap(0))
		r.unsent[g.place] = append(r.unsent[g.place], s)
		delete(r.started, g)
	}
}

func (r *Reporter) run(ctx context.Context) {
	var paidUntil time.Time // each report costs an interval
	for wait.On(ctx).For(r.active) == nil && wait.Sleep(ctx, tick, nil) {
		r.readGauges()
		now := time.Now()
		if paidUntil.Sub(now) > (burst-1)*interval {
			r.active.Send()
			continue
		}
		paidUntil = now.Add(max(paidUntil.Sub(now), 0) + interval)
		r.report()
	}
}

// report sends each node the spans that it lacks.
func (r *Reporter) report() {
	r.mu.Lock()
	unsent := r.unsent
	r.unsent = map[place]spans{}
	r.mu.Unlock()

	books, now := map[*broker.Node]book{}, time.Now()
	for p, all := range unsent {
		if books[p.node].Topics == nil {
			books[p.node] = book{Topics: map[string]account{}}
		}
		slices.Reverse(all) // for those of the same millisecond
		all.sort()
		books[p.node].Topics[p.topic] = account{Spans: all.thin(maxSpans, now)}
	}
	for n, b := range books {
		if now.Before(r.refusedUntil) || n.Stalled(now) || n.Unhealthy() != nil {
			continue
		}
		if err := r.send(n, b.encode(r.cluster.MaxMessage(), now)); broker.IsFinal(err) {
			if r.refusedUntil.IsZero() && !errors.Is(err, broker.ErrClosed) {
				r.logger.Info("colony: may not use the tally, so backlogs of this instance's events are counted in NSQ messages", "error", err)
			}
			r.refusedUntil = now.Add(refusedFor)
		}
	}
}

func (r *Reporter) send(n *broker.Node, body []byte) error {
	if r.mustAsk {
		// A refused publish would cost the connection that the events use. And an instance
		// that may not read the tally could not keep it small.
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
	if d, clients, err := tallyOf(ctx, n); err == nil && clients == 0 && d.waiting > maxEntries {
		_, _, _ = summarize(ctx, r.cluster, n, nil) // a later report tries again
	}
	return nil
}
