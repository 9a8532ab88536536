package outbox

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// maxLag is how long a node may leave a copy unanswered before it counts as out
	// of reach.
	maxLag = time.Second
	// Whether a twin has a channel is asked again after maxAge. If it had none, that
	// is sooner at first, since its service may be about to subscribe.
	minAge, maxAge = 100 * time.Millisecond, 10 * time.Second
	// refusedFor is how long no copy goes to a twin that nsqd has refused. Each refusal
	// costs the connection.
	refusedFor = 5 * time.Minute
)

var errNoSecondNode = errors.New("no second nsqd can be reached")

// Copies is what a Transport needs to write standby copies.
type Copies struct {
	Logger *slog.Logger
	// Single counts the envelopes that should have had a copy, and have none.
	Single func(contentType string, n int)

	lacking atomic.Pointer[Twin] // the one for which a missing copy has been logged
}

// A Twin is what a Route knows of the topic for its standby copies.
type Twin struct {
	topic string

	mu      sync.Mutex
	surveys map[*broker.Node]survey
	refusal error
	retryAt time.Time
}

// A survey says whether a twin has a channel on one node.
type survey struct {
	wanted bool
	view   uint64 // the Serial of the roster's view at the time
	at     time.Time
	age    time.Duration // after which it is repeated
}

// A pair is one attempt to publish some messages together with their copies.
type pair struct {
	NSQ
	limit      wait.Limit
	route      *Route
	generation int
	first      *broker.Node
	tried      []*broker.Node
	wanted     bool  // some service would collect the copies
	cause      error // why the last node has none
}

// publish writes the messages to the first node and their copies to another, at once.
// If no other node takes the copies, the messages count as accepted all the same.
func (p *pair) publish(messages []broker.Message) (accepted int, err error) {
	second := p.next()
	if second == nil {
		if accepted, err = p.publishOn(p.limit, p.first, p.route, messages); p.wanted || p.isWanted(p.first) {
			p.reportSingle(messages[:accepted])
		}
		return accepted, err
	}

	copies, buffer := p.copy(messages)
	receipt := second.Send(p.route.Twin.topic, copies...)
	accepted, err = p.publishOn(p.limit, p.first, p.route, messages)
	for p.cause = await(second, receipt); p.cause != nil; p.cause = await(second, receipt) {
		p.route.Twin.noteFailure(p.cause)
		if second = p.next(); second == nil || accepted == 0 {
			p.reportSingle(messages[:accepted])
			return accepted, err
		}
		receipt = second.Send(p.route.Twin.topic, copies...)
	}
	if len(p.tried) == 1 { // or else a stalled connection may still be writing from it
		buffers.Put(buffer)
	}
	if l := &p.Copies.lacking; l.Load() == p.route.Twin && l.CompareAndSwap(p.route.Twin, nil) {
		p.Copies.Logger.Info("colony: events have standby copies again")
	}
	return accepted, err
}

// copy returns the copies of the messages that are bundles, and the memory they are in.
func (p *pair) copy(messages []broker.Message) ([]broker.Message, *buffer) {
	size := 0
	for _, m := range messages {
		size += len(m.Body) + wire.MaxOriginal
	}
	v, buf := p.first.Vouch(p.limit), buffers.Get().(*buffer)
	buf.body = slices.Grow(buf.body[:0], size)
	copies := make([]broker.Message, 0, len(messages))
	for _, m := range messages {
		if wire.IsBundle(m.Body) && len(m.Body)+wire.MaxOriginal <= p.MaxMessage() {
			start, o := len(buf.body), wire.Original{Node: v.Node, Started: v.Started, Marker: v.Marker, Delay: min(m.Delay, p.first.MaxDelay())}
			buf.body = o.Append(append(buf.body, m.Body...))
			copies = append(copies, broker.Message{Body: buf.body[start:], Delay: o.Delay})
		}
	}
	return copies, buf
}

// await waits for a node's answers, for as long as it keeps giving any.
func await(n *broker.Node, r *broker.Receipt) error {
	for !r.Done() {
		ctx, cancel := context.WithTimeout(context.Background(), maxLag/4)
		_, err := r.Wait(wait.On(ctx))
		if cancel(); errors.Is(err, context.DeadlineExceeded) && n.Lag(time.Now()) >= maxLag {
			return err
		}
	}
	_, err := r.Wait(wait.On(context.Background()))
	return err
}

// next returns the next node to try for the copies, or nil.
func (p *pair) next() *broker.Node {
	if err := p.route.Twin.refused(); err != nil {
		p.wanted, p.cause = true, err
		return nil
	}
	for {
		n := p.Roster.PickSecond(p.route.Topic, p.first, maxLag, p.tried)
		if n == nil {
			return nil
		}
		if p.tried = append(p.tried, n); p.isWanted(n) {
			p.wanted = true
			return n
		}
	}
}

// isWanted reports whether the twin has a channel on a node. Without one, nobody
// would ever remove a copy.
func (p *pair) isWanted(n *broker.Node) bool {
	twin, view, now := p.route.Twin, p.Roster.View().Serial, time.Now()
	twin.mu.Lock()
	s := twin.surveys[n]
	twin.mu.Unlock()

	var channels []string
	if len(p.Nodes()) > 1 {
		channels = p.route.Channels
	}
	err := n.Prepare(p.limit, twin.topic, p.generation, channels...)
	if err == nil && (now.Sub(s.at) >= s.age || !s.wanted && s.view != view) {
		ctx, cancel := p.limit.Within(maxLag)
		defer cancel()
		var stats []broker.ChannelStats
		if stats, err = n.Channels(ctx, twin.topic); err == nil {
			s = s.next(slices.ContainsFunc(stats, func(c broker.ChannelStats) bool { return names.IsDurable(c.Name) }), view, now)
			twin.store(n, s, p.Nodes())
		}
	}
	if err != nil {
		p.wanted, p.cause = p.wanted || s.wanted, err
	}
	return err == nil && s.wanted
}

func (s survey) next(wanted bool, view uint64, now time.Time) survey {
	age := min(max(2*s.age, minAge), maxAge)
	if wanted {
		age = maxAge
	} else if s.wanted || s.view != view {
		age = minAge
	}
	return survey{wanted, view, now, age}
}

func (t *Twin) store(n *broker.Node, s survey, known []*broker.Node) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.surveys[n] = s
	maps.DeleteFunc(t.surveys, func(n *broker.Node, _ survey) bool { return !slices.Contains(known, n) })
}

func (t *Twin) noteFailure(err error) {
	if broker.IsFinal(err) {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.refusal, t.retryAt = err, time.Now().Add(refusedFor)
	}
}

func (t *Twin) refused() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.refusal != nil && time.Now().After(t.retryAt) {
		t.refusal = nil
	}
	return t.refusal
}

// reportSingle counts messages that have no copy, and logs the first of a series.
func (p *pair) reportSingle(messages []broker.Message) {
	envelopes := 0
	for _, m := range messages {
		b, _ := wire.Decode(m.Body) // a plain NSQ message has no records, and needs no copy
		envelopes += len(b.Records)
	}
	if envelopes == 0 {
		return
	}
	p.Copies.Single(p.route.ContentType, envelopes)
	if p.Copies.lacking.CompareAndSwap(nil, p.route.Twin) {
		p.Copies.Logger.Warn("colony: writing events without a standby copy, so they do not survive the loss of their nsqd",
			"content_type", p.route.ContentType, "error", cmp.Or(p.cause, errNoSecondNode))
	}
}
