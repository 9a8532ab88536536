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
	// tailPoll is how long a tail may be a topic's only channel.
	tailPoll  = 100 * time.Millisecond
	tailReady = 128
)

// A Watcher sees traffic without joining the colony, so nobody counts on it.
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

// Close disconnects.
func (w *Watcher) Close() { w.cluster.Close() }

// A Tail says what to watch, and whom to tell.
type Tail struct {
	ContentType string
	// Service, if not empty, selects what goes to that service alone.
	Service string

	// Show gets the messages. Its error ends the tail.
	Show func([]Message) error
	// Watching learns, at first and after each change, on how many of the nodes
	// the tail is subscribed.
	Watching func(on, of int)
	// Dropped learns of NSQ messages that were missed because Show was slow.
	Dropped func(count int)
}

// Tail shows copies of a content type's messages until ctx ends.
//
// A topic without channels keeps its backlog for the first one. So the tail is
// subscribed on a node only while somebody else has a channel there.
func (w *Watcher) Tail(ctx context.Context, t Tail) error {
	ctx, stop := context.WithCancelCause(ctx)
	box := newMailbox()
	run := &tailing{stop: stop, report: t.Watching, feed: broker.Feed{
		Topic: w.space.Topic(t.ContentType), Ready: tailReady, Receive: box.put,
		Dropped: func(_ *broker.Node, count int) { t.Dropped(count) },
	}}
	if t.Service != "" {
		run.feed.Topic = w.space.Private(t.Service, t.ContentType)
	}
	var following sync.WaitGroup
	defer following.Wait()
	defer stop(nil)
	following.Go(func() { run.followAll(ctx, w.cluster) })

	for wait.On(ctx).For(box.wakeup) == nil {
		for _, m := range box.take() {
			if err := t.Show(unpack(m)); err != nil {
				return err
			}
			m.Finish()
		}
	}
	return context.Cause(ctx)
}

// tailing is the state of one Tail.
type tailing struct {
	feed   broker.Feed
	stop   context.CancelCauseFunc
	report func(on, of int)
	posts  map[*broker.Node]*post
}

// A post is the tail's place on one node. Its goroutine owns the tap.
type post struct {
	stop context.CancelFunc

	mu         sync.Mutex
	looked, on bool
}

// followAll keeps one goroutine for each node, so that a slow one holds up no
// other, and reports what they achieve.
func (t *tailing) followAll(ctx context.Context, cluster *broker.Cluster) {
	var following sync.WaitGroup
	defer following.Wait()
	t.posts = map[*broker.Node]*post{}
	var reported [2]int
	for ok := true; ok; ok = wait.Sleep(ctx, tailPoll/2, nil) {
		nodes := cluster.Nodes()
		for _, n := range nodes {
			if t.posts[n] == nil {
				ctx, cancel := context.WithCancel(ctx)
				p := &post{stop: cancel}
				t.posts[n] = p
				following.Go(func() { t.follow(ctx, n, p) })
			}
		}
		on, settled := 0, true
		for n, p := range t.posts {
			p.mu.Lock()
			switch {
			case !slices.Contains(nodes, n):
				p.stop()
				delete(t.posts, n)
			case p.on:
				on++
			case !p.looked && n.Err() == nil:
				settled = false
			}
			p.mu.Unlock()
		}
		if state := [2]int{on, len(nodes)}; settled && state != reported {
			reported = state
			t.report(on, len(nodes))
		}
	}
}

func (t *tailing) follow(ctx context.Context, n *broker.Node, p *post) {
	var tap *broker.Tap
	leave := func() {
		if tap != nil {
			tap.Close()
			tap = nil
		}
	}
	defer leave()
	for ok := true; ok; ok = wait.Sleep(ctx, tailPoll, nil) {
		channels, err := n.Channels(ctx, t.feed.Topic)
		switch {
		case !slices.ContainsFunc(channels, isReader), tap != nil && tap.Err() != nil:
			leave()
		case tap == nil:
			// A new name each time: nsqd may still be deleting the last channel.
			feed := t.feed
			feed.Channel = names.Own(tailLabel, rand.Uint64())
			if tap, err = n.Tap(feed); broker.IsFinal(err) {
				t.stop(err)
			}
		}
		p.mu.Lock()
		p.looked, p.on = p.looked || err == nil, tap != nil
		p.mu.Unlock()
	}
}

// isReader reports whether a channel takes a topic's messages for somebody.
// Another tail does not, or two would keep each other subscribed.
func isReader(c broker.ChannelStats) bool {
	if names.IsDurable(c.Name) {
		return true
	}
	return c.Clients > 0 && !strings.HasPrefix(c.Name, tailLabel+".")
}
