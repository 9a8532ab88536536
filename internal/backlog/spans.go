package backlog

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// maxSpans bounds what is kept of one topic.
const maxSpans = 64

// A span is the messages that became ready for delivery in some period, on one topic of one
// node. They are taken to be of one size, and evenly spread.
type span struct {
	From     int64 `json:"from"` // in Unix milliseconds
	To       int64 `json:"to"`
	Messages int   `json:"messages"`
	Events   int   `json:"events"`
	Bytes    int   `json:"bytes,omitempty"` // only in a report
	// Guessed marks messages that nsqd has counted and no publisher has reported. Blind
	// means that nothing told their size either.
	Guessed bool `json:"guessed,omitempty"`
	Blind   bool `json:"blind,omitempty"`
}

func (s span) isValid() bool {
	return 0 <= s.From && s.From <= s.To && 0 < s.Messages && s.Messages <= s.Events && s.Events < math.MaxInt>>8 && s.Bytes >= 0
}

func (s span) plus(other span) span {
	return span{
		From: min(s.From, other.From), To: max(s.To, other.To),
		Messages: s.Messages + other.Messages, Events: s.Events + other.Events, Bytes: s.Bytes + other.Bytes,
		Guessed: s.Guessed || other.Guessed, Blind: s.Blind || other.Blind,
	}
}

// latest returns the span of the last n messages.
func (s span) latest(n int) span {
	share := float64(n) / float64(s.Messages)
	s.From = s.To - int64(share*float64(s.To-s.From))
	s.Messages, s.Events = n, int(math.Round(share*float64(s.Events)))
	return s
}

// spans are a topic's past, the latest first. They have no lock, clock or I/O of their own.
type spans []span

func (all spans) sort() {
	slices.SortStableFunc(all, func(a, b span) int { return cmp.Compare(b.To, a.To) })
}

// latest sums up the last n messages. Those for which no span is left count as blind.
func (all spans) latest(n int) span {
	sum := span{From: math.MaxInt64}
	for _, s := range all {
		if sum.Messages < n {
			sum = sum.plus(s.latest(min(s.Messages, n-sum.Messages)))
		}
	}
	if rest := n - sum.Messages; rest > 0 {
		sum = sum.plus(span{From: sum.From, Messages: rest, Events: rest, Guessed: true, Blind: true})
	}
	return sum
}

// backlog converts a queue's depth. What is deferred is ready last, and what is in flight
// was ready first.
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
		case sum.Blind:
			c.Precision = AtLeast
		// nsqd keeps no order, so a count is certain only if any choice of messages gives it.
		case !whole.Guessed && (whole.Events == whole.Messages || messages == whole.Messages):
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

// trim makes one span of those that lie before the last n messages.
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

// thin joins neighbours until there are at most limit. It first takes those that are close
// for their age and alike in size, so that relative errors stay small.
func (all spans) thin(limit int, now time.Time) spans {
	cost := func(a, b span) float64 {
		sum := a.plus(b)
		age := math.Abs(float64(now.UnixMilli() - sum.To))
		sizes := float64(a.Events) / float64(a.Messages) * float64(b.Messages) / float64(b.Events)
		cost := float64(sum.To-sum.From+1) / (age + 1000) * max(sizes, 1/sizes)
		if a.Guessed != b.Guessed {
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
		dearest, kept := slices.Sorted(slices.Values(costs))[joins-1], all[:0]
		for i := 0; i < len(all); i++ {
			s := all[i]
			if joins > 0 && i < len(costs) && costs[i] <= dearest {
				i, joins, s = i+1, joins-1, s.plus(all[i+1])
			}
			kept = append(kept, s)
		}
		all = kept
	}
	return all
}
