package backlog

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wait"
)

const (
	channel = "reports"
	// readTimeout bounds the wait for other readers, and for the reports themselves.
	readTimeout = 2 * time.Second
	// maxHeld is the RDY count of a reader, if nsqd allows it.
	maxHeld = 2500
)

// summarize replaces a node's reports by a summary. It returns that, and the statistics that
// go with it.
func summarize(ctx context.Context, cluster *broker.Cluster, n *broker.Node, wanted []string) (report, map[string]broker.TopicStats, error) {
	// The limit is not on the requests, since one that times out marks its node as stalled.
	limited, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	r := &reader{node: n}
	if err := r.open(ctx, limited); err != nil {
		return report{}, nil, err
	}
	defer r.tap.Close() // which puts back what is not finished
	entries, held, err := r.readAll(ctx, limited)
	if err != nil {
		return report{}, nil, err
	}
	topics, err := topicsOf(ctx, n)
	if err != nil {
		return report{}, nil, err
	}
	summary, now := merge(entries, n.Run().Started), time.Now()
	summary.reconcile(topics, wanted, now)
	r.tap.SetReady(0)
	if _, err := n.Publish(wait.On(limited), Topic, broker.Message{Body: summary.encode(cluster.MaxMessage(), now)}); err == nil {
		for _, m := range held {
			m.Finish()
		}
	}
	return summary, topics, nil
}

// A reader takes all the reports of one node.
type reader struct {
	node *broker.Node
	tap  *broker.Tap

	mu      sync.Mutex
	entries []entry
	held    []*nsq.Message
}

// open returns once it is the channel's only client. Two that meet both try again.
func (r *reader) open(ctx, limited context.Context) (err error) {
	for failures := 0; ; failures++ {
		if r.tap, err = r.node.Tap(broker.Feed{Topic: Topic, Channel: channel, Receive: r.receive}); err != nil {
			return err
		}
		_, clients, err := reportQueue(ctx, r.node)
		if err == nil && clients == 1 {
			return nil
		}
		if r.tap.Close(); err != nil {
			return err
		}
		if !wait.Sleep(limited, wait.Backoff(20*time.Millisecond, readTimeout/8, failures), nil) {
			return limited.Err()
		}
	}
}

func (r *reader) receive(link *broker.Link, m *nsq.Message) {
	_, ready := link.Load()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.entries = append(r.entries, entry{m.Timestamp, m.Body}); len(r.held) < ready-1 || ready == 0 {
		r.held = append(r.held, m)
	} else {
		m.Finish() // to make room for the rest
	}
}

// readAll returns once nsqd has nothing but what the reader holds.
func (r *reader) readAll(ctx, limited context.Context) ([]entry, []*nsq.Message, error) {
	r.tap.SetReady(maxHeld)
	// One look is not enough, since nsqd does not count a message that it is moving.
	for looks, drained := 0, false; wait.Sleep(limited, wait.Backoff(time.Millisecond, readTimeout/20, looks/4), nil); looks++ {
		d, _, err := reportQueue(ctx, r.node)
		if err != nil {
			return nil, nil, err
		}
		r.mu.Lock()
		entries, held := slices.Clip(r.entries), slices.Clip(r.held)
		r.mu.Unlock()
		before := drained
		if drained = d.waiting == 0 && d.inFlight <= len(held); drained && before {
			return entries, held, nil
		}
	}
	return nil, nil, limited.Err()
}

// reportQueue returns the depth of the report topic, and the number of its readers.
func reportQueue(ctx context.Context, n *broker.Node) (d depth, clients int, err error) {
	t, _, err := n.Queue(ctx, Topic, channel)
	if len(t.Channels) == 0 {
		return depthOf(t, ""), 0, err
	}
	return depthOf(t, channel), t.Channels[0].Clients, err
}
