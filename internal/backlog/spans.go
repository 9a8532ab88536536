package backlog

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// maxSpans is the most spans that a report has for one topic.
const maxSpans = 64

// A span is the messages that became ready for delivery in some period, on one topic of one
// node. They are assumed to be of one size, and evenly spread over the period.
type span struct {
	From     int64 `json:"from"` // in Unix milliseconds
	To       int64 `json:"to"`
	Messages int   `json:"messages"`
	Events   int   `json:"events"`
	Bytes    int   `json:"bytes,omitempty"` // not in a summary
	// Unreported marks messages that nsqd has counted and no publisher has reported. Events
	// is then an estimate or, with SizeUnknown, one for each message.
	Unreported  bool `json:"unreported,omitempty"`
	SizeUnknown bool `json:"size_unknown,omitempty"`
}

func (s span) isValid() bool {
	return 0 <= s.From && s.From <= s.To && 0 < s.Messages && s.Messages <= s.Events && s.Events < math.MaxInt>>8 && s.Bytes >= 0
}

func (s span) plus(other span) span {
	return span{
		From: min(s.From, other.From), To: max(s.To, other.To),
		Messages: s.Messages + other.Messages, Events: s.Events + other.Events, Bytes: s.Bytes + other.Bytes,
		Unreported: s.Unreported || other.Unreported, SizeUnknown: s.SizeUnknown || other.SizeUnknown,
	}
}

// latest returns the span of the last n messages.
func (s span) latest(n int) span {
	share := float64(n) / float64(s.Messages)
	s.From = s.To - int64(share*float64(s.To-s.From))
	s.Messages, s.Events = n, int(math.Round(share*float64(s.Events)))
	return s
}

// spans are what has been published on a topic, the latest first.
type spans []span

func (all spans) sort() {
	slices.SortStableFunc(all, func(a, b span) int { return cmp.Compare(b.To, a.To) })
}

// latest sums up the last n messages. Those that no span covers count as one event each.
func (all spans) latest(n int) span {
	sum := span{From: math.MaxInt64}
	for _, s := range all {
		if sum.Messages < n {
			sum = sum.plus(s.latest(min(s.Messages, n-sum.Messages)))
		}
	}
	if rest := n - sum.Messages; rest > 0 {
		sum = sum.plus(span{From: sum.From, Messages: rest, Events: rest, Unreported: true, SizeUnknown: true})
	}
	return sum
}

// backlog converts a queue's depth to events. It assumes that the latest messages are the
// deferred ones, that the waiting ones came before them, and those in flight before that.
func (all spans) backlog(d depth, now time.Time) (b Backlog) {
	var whole span
	for _, s := range all {
		whole = whole.plus(s)
	}
	var later span
	next := func(messages int) Count {
		sum := all.latest(later.Messages + messages)
		c := Count{sum.Events - later.Events, Estimate}
		switch later = sum; {
		case messages == 0:
			c.Precision = Exact
		case sum.SizeUnknown:
			c.Precision = AtLeast
		// nsqd keeps no order, so a count is certain only if any choice of messages gives it.
		case !whole.Unreported && (whole.Events == whole.Messages || messages == whole.Messages):
			c.Precision = Exact
		}
		return c
	}
	b.Deferred, b.Waiting = next(d.deferred), next(d.waiting)
	if d.waiting > 0 && len(all) > 0 {
		b.Since = time.UnixMilli(min(later.From, now.UnixMilli()))
	}
	b.InFlight = next(d.inFlight)
	return b
}

// trim joins into one the spans that are older than the last n messages.
func (all spans) trim(n int) spans {
	for i, s := range all {
		if n <= 0 {
			for _, earlier := range all[i+1:] {
				s = s.plus(earlier)
			}
			return append(all[:i], s)
		}
		n -= s.Messages
	}
	return all
}

// compact joins neighbouring spans until there are at most limit. It prefers pairs that cover
// a short period for their age and have bundles of like size, so that relative errors stay small.
func (all spans) compact(limit int, now time.Time) spans {
	cost := func(a, b span) float64 {
		sum := a.plus(b)
		age := math.Abs(float64(now.UnixMilli() - sum.To))
		sizes := float64(a.Events) / float64(a.Messages) * float64(b.Messages) / float64(b.Events)
		cost := float64(sum.To-sum.From+1) / (age + 1000) * max(sizes, 1/sizes)
		if a.Unreported != b.Unreported {
			cost *= 100
		}
		return cost
	}
	for len(all) > limit {
		costs := make([]float64, len(all)-1)
		for i := range costs {
			costs[i] = cost(all[i], all[i+1])
		}
		// A round joins up to a quarter, so that the time stays near linear.
		joins := min(len(all)-limit, len(all)/4+1)
		maxCost, kept := slices.Sorted(slices.Values(costs))[joins-1], all[:0]
		for i := 0; i < len(all); i++ {
			s := all[i]
			if joins > 0 && i < len(costs) && costs[i] <= maxCost {
				i, joins, s = i+1, joins-1, s.plus(all[i+1])
			}
			kept = append(kept, s)
		}
		all = kept
	}
	return all
}
