package ops

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
)

const (
	tailLabel = "colony-tail"
	// tailPoll is how often a tail checks a topic's channels, and so how long its
	// own may be the only one.
	tailPoll  = 100 * time.Millisecond
	tailReady = 128
)

// A Watcher reads traffic without joining the roster, so no caller waits for its
// response.
type Watcher struct {
	cluster *broker.Cluster
	space   names.Space
}

// Watch connects, and returns once some nsqd has answered.
func Watch(ctx context.Context, config Config) (*Watcher, error) {
	cluster, err := broker.New(config.Config)
	if err != nil {
		return nil, err
	}
	cluster.Start()
	var cause error
	if err := cluster.Changed.Until(wait.On(ctx), func() bool { cause = cluster.Err(); return cause == nil || broker.IsFinal(cause) }); err != nil {
		cause = fmt.Errorf("%w: %w", err, cause)
	}
	if cause != nil {
		cluster.Close()
		return nil, cause
	}
	return &Watcher{cluster, names.Space(config.Namespace)}, nil
}

// MaxMessage returns the size of the largest NSQ message that the connected nodes accept.
func (w *Watcher) MaxMessage() int { return w.cluster.MaxMessage() }

// Close disconnects.
func (w *Watcher) Close() { w.cluster.Close() }

// A Tail holds the topic selection and the callbacks of [Watcher.Tail].
type Tail struct {
	ContentType string
	// Service, if not empty, selects what goes to that service alone.
	Service string

	// Show is called with the messages. If it returns an error, the tail ends.
	Show func([]Message) error
	// Watching is called at the start and after each change, with the number of
	// nodes on which the tail is subscribed and the number of all nodes.
	Watching func(on, of int)
	// Dropped is called with the number of NSQ messages that nsqd dropped because
	// Show was slow.
	Dropped func(count int)
}

// Tail shows copies of a content type's messages until ctx ends.
//
// A topic without channels keeps its backlog for the first one. So the tail is
// subscribed on a node only while somebody else has a channel there.
func (w *Watcher) Tail(ctx context.Context, t Tail) error {
	ctx, stop := context.WithCancelCause(ctx)
	received := newMailbox()
	run := &tailState{stop: stop, report: t.Watching, feed: broker.Feed{
		Topic: w.space.Topic(t.ContentType), Ready: tailReady, Receive: received.put,
		Dropped: func(_ *broker.Node, count int) { t.Dropped(count) },
	}}
	if t.Service != "" {
		run.feed.Topic = w.space.Private(t.Service, t.ContentType)
	}
	var following sync.WaitGroup
	defer following.Wait()
	defer stop(nil)
	following.Go(func() { run.followAll(ctx, w.cluster) })

	for wait.On(ctx).For(received.wakeup) == nil {
		for _, m := range received.take() {
			if err := t.Show(unpack(m)); err != nil {
				return err
			}
			m.Finish()
		}
	}
	return context.Cause(ctx)
}

// tailState is the state of one call of [Watcher.Tail].
type tailState struct {
	feed   broker.Feed
	stop   context.CancelCauseFunc
	report func(on, of int)
	nodes  map[*broker.Node]*nodeTail
}

// A nodeTail is the state of a tail on one node. The goroutine that runs
// [tailState.follow] for the node owns the connection.
type nodeTail struct {
	stop context.CancelFunc

	mu         sync.Mutex
	checked    bool // nsqd has listed the topic's channels at least once
	subscribed bool
}

// followAll runs one goroutine for each node, so that a slow node delays no other,
// and reports on how many nodes the tail is subscribed.
func (t *tailState) followAll(ctx context.Context, cluster *broker.Cluster) {
	var following sync.WaitGroup
	defer following.Wait()
	t.nodes = map[*broker.Node]*nodeTail{}
	var reported [2]int
	for ok := true; ok; ok = wait.Sleep(ctx, tailPoll/2, nil) {
		nodes := cluster.Nodes()
		for _, n := range nodes {
			if t.nodes[n] == nil {
				ctx, cancel := context.WithCancel(ctx)
				nt := &nodeTail{stop: cancel}
				t.nodes[n] = nt
				following.Go(func() { t.follow(ctx, n, nt) })
			}
		}
		on, settled := 0, true
		for n, nt := range t.nodes {
			nt.mu.Lock()
			switch {
			case !slices.Contains(nodes, n):
				nt.stop()
				delete(t.nodes, n)
			case nt.subscribed:
				on++
			case !nt.checked && n.Err() == nil:
				settled = false
			}
			nt.mu.Unlock()
		}
		if state := [2]int{on, len(nodes)}; settled && state != reported {
			reported = state
			t.report(on, len(nodes))
		}
	}
}

// follow keeps the tail subscribed on one node while the topic has another consumer
// there, and unsubscribes when it has none.
func (t *tailState) follow(ctx context.Context, n *broker.Node, nt *nodeTail) {
	var tap *broker.Tap
	unsubscribe := func() {
		if tap != nil {
			tap.Close()
			tap = nil
		}
	}
	defer unsubscribe()
	for ok := true; ok; ok = wait.Sleep(ctx, tailPoll, nil) {
		channels, err := n.Channels(ctx, t.feed.Topic)
		switch {
		case !slices.ContainsFunc(channels, isConsumer), tap != nil && tap.Err() != nil:
			unsubscribe()
		case tap == nil:
			// Each subscription gets a new channel name, because nsqd may still be
			// deleting the previous channel.
			feed := t.feed
			feed.Channel = names.Own(tailLabel, rand.Uint64())
			if tap, err = n.Tap(feed); broker.IsFinal(err) {
				t.stop(err)
			}
		}
		nt.mu.Lock()
		nt.checked, nt.subscribed = nt.checked || err == nil, tap != nil
		nt.mu.Unlock()
	}
}

// isConsumer reports whether a channel is durable or has a connected client. The
// channel of another tail does not count, or two tails would keep each other
// subscribed.
func isConsumer(c broker.ChannelStats) bool {
	if names.IsDurable(c.Name) {
		return true
	}
	return c.Clients > 0 && !strings.HasPrefix(c.Name, tailLabel+".")
}
