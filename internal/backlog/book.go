package backlog

import (
	"encoding/json"
	"maps"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
)

// A book is the body of a message on the tally topic: one publisher's report, or a summary
// of all reports. It has no lock, clock or I/O of its own.
type book struct {
	// Through is set in a summary, which replaces the messages up to that timestamp of nsqd.
	Through int64 `json:"through,omitempty"`
	// Started is the start of the nsqd process whose counters the accounts follow.
	Started int64              `json:"started,omitempty"`
	Topics  map[string]account `json:"topics"`
}

// An account is what is known of one topic.
type account struct {
	Spans spans `json:"spans,omitempty"`
	// Messages and Bytes are as much of nsqd's counters as is accounted for.
	Messages int `json:"messages,omitempty"`
	Bytes    int `json:"bytes,omitempty"`
	// EventSize is the bytes for each event in the latest report.
	EventSize float64 `json:"event_size,omitempty"`
}

// An entry is a message on the tally topic.
type entry struct {
	timestamp int64
	body      []byte
}

// merge makes a summary of the entries. It skips those that it cannot read.
func merge(entries []entry, started int64) book {
	var sum book
	books, through := make([]book, len(entries)), int64(0)
	for i, e := range entries {
		if through = max(through, e.timestamp); json.Unmarshal(e.body, &books[i]) != nil {
			books[i] = book{}
		}
		if books[i].Through > sum.Through {
			sum = books[i]
		}
	}
	topics := map[string]account{}
	for topic, a := range sum.Topics {
		if sum.Started != started {
			a.Messages, a.Bytes = 0, 0
		}
		a.Spans = slices.DeleteFunc(a.Spans, func(s span) bool { return !s.isValid() })
		topics[topic] = a
	}
	for i, report := range books {
		if at := entries[i].timestamp; report.Through == 0 && at > sum.Through {
			for topic, reported := range report.Topics {
				topics[topic] = topics[topic].plus(reported.Spans, time.Unix(0, at).Unix() >= started)
			}
		}
	}
	return book{Through: max(through, 1), Started: started, Topics: topics}
}

// plus adds reported spans. They are in nsqd's counters unless it has restarted since.
func (a account) plus(reported spans, counted bool) account {
	for _, s := range reported {
		if !s.isValid() {
			continue
		}
		if counted {
			a.Messages, a.Bytes = a.Messages+s.Messages, a.Bytes+s.Bytes
		}
		a.EventSize, s.Bytes = float64(s.Bytes)/float64(s.Events), 0
		a.Spans = append(a.Spans, s)
	}
	return a
}

// reconcile compares the summary with statistics that were taken after its reports, and
// forgets what no queue needs. It opens accounts for the wanted topics.
func (b book) reconcile(topics map[string]broker.TopicStats, wanted []string, now time.Time) {
	for _, topic := range wanted {
		if _, ok := b.Topics[topic]; !ok {
			b.Topics[topic] = account{}
		}
	}
	for topic, a := range b.Topics {
		if stats, ok := topics[topic]; ok {
			b.Topics[topic] = a.reconcile(stats, now)
		} else {
			delete(b.Topics, topic)
		}
	}
}

func (a account) reconcile(stats broker.TopicStats, now time.Time) account {
	a.Spans.sort()
	// Reports come late, or never: from another NSQ client, or a publisher that has crashed.
	if missing := stats.Messages - a.Messages; missing > 0 {
		guess := span{From: now.UnixMilli(), To: now.UnixMilli(), Messages: missing, Events: missing, Guessed: true, Blind: a.EventSize < 1}
		if !guess.Blind {
			guess.Events = max(missing, int(float64(stats.Bytes-a.Bytes)/a.EventSize))
		}
		a.Spans = slices.Insert(a.Spans, 0, guess)
		a.Spans.sort()
	} else {
		a.Spans = a.Spans.withoutGuesses(-missing)
	}
	a.Messages, a.Bytes = stats.Messages, stats.Bytes

	deepest := stats.Depth
	for _, c := range stats.Channels {
		if names.IsDurable(c.Name) {
			deepest = max(deepest, depthOf(stats, c.Name).total())
		}
	}
	if a.Spans = a.Spans.trim(deepest).thin(maxSpans, now); deepest == 0 {
		a.Spans = nil
	}
	return a
}

// withoutGuesses takes back the latest n guessed messages, whose reports have come.
func (all spans) withoutGuesses(n int) spans {
	for i, s := range all {
		if taken := min(n, s.Messages); s.Guessed && taken > 0 {
			all[i], n = s.latest(s.Messages-taken), n-taken
		}
	}
	return slices.DeleteFunc(all, func(s span) bool { return s.Messages == 0 })
}

// encode returns a message of at most maxSize bytes, with less detail if need be.
func (b book) encode(maxSize int, now time.Time) []byte {
	b.Topics = maps.Clone(b.Topics)
	for limit := maxSpans; ; limit /= 2 {
		body, _ := json.Marshal(b) // it has only strings and finite numbers
		if len(body) <= maxSize || len(b.Topics) == 0 {
			return body
		}
		keep := len(b.Topics) / 2
		for topic, a := range b.Topics {
			if limit > 0 {
				a.Spans = slices.Clone(a.Spans).thin(limit, now)
				b.Topics[topic] = a
			} else if len(b.Topics) > keep {
				delete(b.Topics, topic)
			}
		}
	}
}
