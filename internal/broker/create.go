package broker

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
)

// Once a post has waited maxCreationWait for its topic to be created, posts skip that
// step for creationPause.
const maxCreationWait, creationPause = 500 * time.Millisecond, 10 * time.Second

// createTopic returns once a topic exists. nsqd adds a new topic at once, but
// answers the command that caused it only when it has asked every nsqlookupd for
// the topic's channels, which takes 5 s if one is frozen. Meanwhile the topic takes
// other clients' commands, and keeps their messages.
func (n *Node) createTopic(ctx context.Context, topic string) error {
	brief, cancel := context.WithTimeout(ctx, Stall)
	defer cancel()
	err := n.api.change(brief, "create", topic, "")
	if errors.Is(err, context.DeadlineExceeded) {
		// If the first request has added the topic, the second is answered at once.
		err = n.api.change(ctx, "create", topic, "")
	}
	return err
}

func (n *Node) createChannel(ctx context.Context, topic, channel string) error {
	if err := n.createTopic(ctx, topic); err != nil {
		return err
	}
	return n.api.change(ctx, "create", topic, channel)
}

// mayBlock reports whether a publish might create its topic while an nsqlookupd is
// frozen, and so hold up every later publish on the connection. An inbox goes
// whenever its instance does, whereas this instance itself subscribes to the other
// transient topics to which it publishes.
func (n *Node) mayBlock(topic string) bool {
	return slices.ContainsFunc(*n.cluster.lookupds.Load(), func(l *lookupd) bool { return l.slow.Load() }) &&
		(names.IsInbox(topic) || !names.IsTransient(topic))
}

// precreate creates a topic over HTTP, where nothing waits behind the request.
func (n *Node) precreate(l wait.Limit, topic string) error {
	p := n.publisher.Load()
	if p == nil {
		return nil
	}
	ctx, cancel := l.Within(2 * Stall)
	defer cancel()
	return n.createTopic(ctx, p.limits.name(topic))
}

// precreateInTurn is precreate for posts. Nothing limits their rate. nsqlookupd also
// seems slow when the whole colony is overloaded, and a request for each post would then add
// to the load. So the requests go one at a time, and stop for a while if they cannot keep up.
func (n *Node) precreateInTurn(topic string) {
	ctx, cancel := context.WithTimeout(n.ctx, maxCreationWait)
	defer cancel()
	select {
	case n.creating <- struct{}{}:
		defer func() { <-n.creating }()
		if n.postsSkipCreation() || n.precreate(wait.On(n.ctx), topic) == nil {
			return
		}
	case <-ctx.Done():
	}
	n.skipUntil.Store(new(time.Now().Add(creationPause)))
}

func (n *Node) postsSkipCreation() bool {
	until := n.skipUntil.Load()
	return until != nil && time.Now().Before(*until)
}
