package backlog

import (
	"encoding/json"
	"maps"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
)

// maxReportGap is well over the time between two reports of a publisher that is busy.
const maxReportGap = 3 * interval

// A report is the body of a message on the report topic. It is either one publisher's, or a
// summary of all earlier ones. It has no lock, clock or I/O of its own.
type report struct {
	// Through is set in a summary, which replaces the messages up to that timestamp of nsqd.
	Through int64 `json:"through,omitempty"`
	// Started is the start of the nsqd process whose counters a summary has.
	Started int64              `json:"started,omitempty"`
	Topics  map[string]history `json:"topics"`
}

// A history is what is known of one topic. A publisher sends only its Spans.
type history struct {
	Spans spans `json:"spans,omitempty"`
	// Messages and Bytes are what nsqd's counters would be if every message were in a span.
	Messages int `json:"messages,omitempty"`
	Bytes    int `json:"bytes,omitempty"`
	// EventSize is the bytes for each event in the latest report, and Reported is when nsqd
	// got that, in Unix milliseconds.
	EventSize float64 `json:"event_size,omitempty"`
	Reported  int64   `json:"reported,omitempty"`
}

// An entry is a message on the report topic.
type entry struct {
	timestamp int64
	body      []byte
}

// merge makes a summary of the entries. It skips those that it cannot read.
func merge(entries []entry, started int64) report {
	var sum report
	reports, through := make([]report, len(entries)), int64(0)
	for i, e := range entries {
		if through = max(through, e.timestamp); json.Unmarshal(e.body, &reports[i]) != nil {
			reports[i] = report{}
		}
		if reports[i].Through > sum.Through {
			sum = reports[i]
		}
	}
	topics := map[string]history{}
	for topic, h := range sum.Topics {
		if sum.Started != started {
			h.Messages, h.Bytes = 0, 0
		}
		h.Spans = slices.DeleteFunc(h.Spans, func(s span) bool { return !s.isValid() })
		topics[topic] = h
	}
	for i, r := range reports {
		if at := entries[i].timestamp; r.Through == 0 && at > sum.Through {
			for topic, reported := range r.Topics {
				topics[topic] = topics[topic].plus(reported.Spans, time.Unix(0, at), started)
			}
		}
	}
	return report{Through: max(through, 1), Started: started, Topics: topics}
}

// plus adds the spans that nsqd got at some time. Its counters include them unless it has
// been started since.
func (h history) plus(reported spans, at time.Time, started int64) history {
	for _, s := range reported {
		if !s.isValid() {
			continue
		}
		if at.Unix() >= started {
			h.Messages, h.Bytes = h.Messages+s.Messages, h.Bytes+s.Bytes
		}
		h.EventSize, s.Bytes = float64(s.Bytes)/float64(s.Events), 0
		h.Spans, h.Reported = append(h.Spans, s), max(h.Reported, at.UnixMilli())
	}
	return h
}

// reconcile compares the summary with statistics that were taken after its reports, and
// forgets what no queue needs. It starts a history for each wanted topic that has none.
func (r report) reconcile(topics map[string]broker.TopicStats, wanted []string, now time.Time) {
	for _, topic := range wanted {
		if _, ok := r.Topics[topic]; !ok {
			r.Topics[topic] = history{}
		}
	}
	for topic, h := range r.Topics {
		if stats, ok := topics[topic]; ok {
			r.Topics[topic] = h.reconcile(stats, now)
		} else {
			delete(r.Topics, topic)
		}
	}
}

func (h history) reconcile(stats broker.TopicStats, now time.Time) history {
	h.Spans.sort()
	h.Spans.inferSizes()
	if missing := stats.Messages - h.Messages; missing > 0 {
		// While reports are coming in, the missing ones are probably just late. Otherwise the
		// messages are from another NSQ client or a publisher that has crashed, and may be of
		// any size and age.
		late := h.EventSize >= 1 && now.Sub(time.UnixMilli(h.Reported)) < maxReportGap
		guess := span{From: now.UnixMilli(), To: now.UnixMilli(), Messages: missing, Events: missing, Unreported: true, SizeUnknown: !late}
		if late {
			guess.Events = max(missing, int(float64(stats.Bytes-h.Bytes)/h.EventSize))
		}
		h.Spans = slices.Insert(h.Spans, 0, guess)
		h.Spans.sort()
	} else {
		h.Spans = h.Spans.withoutUnreported(-missing)
	}
	h.Messages, h.Bytes = stats.Messages, stats.Bytes

	deepest := stats.Depth
	for _, c := range stats.Channels {
		if names.IsDurable(c.Name) {
			deepest = max(deepest, depthOf(stats, c.Name).total())
		}
	}
	if h.Spans = h.Spans.trim(deepest).compact(maxSpans, now); deepest == 0 {
		h.Spans = nil
	}
	return h
}

// inferSizes estimates the events of messages that were noticed just as a publisher began,
// before its first report. They are like the messages that it has reported for that moment.
func (all spans) inferSizes() {
	for i := 1; i < len(all); i++ {
		if s, next := &all[i], all[i-1]; s.SizeUnknown && !next.Unreported && next.From <= s.From {
			s.Events, s.SizeUnknown = int(float64(s.Messages)*float64(next.Events)/float64(next.Messages)), false
		}
	}
}

// withoutUnreported removes the latest n unreported messages, whose reports have now come.
func (all spans) withoutUnreported(n int) spans {
	for i, s := range all {
		if taken := min(n, s.Messages); s.Unreported && taken > 0 {
			all[i], n = s.latest(s.Messages-taken), n-taken
		}
	}
	return slices.DeleteFunc(all, func(s span) bool { return s.Messages == 0 })
}

// encode returns a message of at most maxSize bytes, with less detail if need be.
func (r report) encode(maxSize int, now time.Time) []byte {
	r.Topics = maps.Clone(r.Topics)
	for limit := maxSpans; ; limit /= 2 {
		body, _ := json.Marshal(r) // it has only strings and finite numbers
		if len(body) <= maxSize || len(r.Topics) == 0 {
			return body
		}
		keep := len(r.Topics) / 2
		for topic, h := range r.Topics {
			if limit > 0 {
				h.Spans = slices.Clone(h.Spans).compact(limit, now)
				r.Topics[topic] = h
			} else if len(r.Topics) > keep {
				delete(r.Topics, topic)
			}
		}
	}
}
