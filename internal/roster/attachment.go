package roster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A attachment is one unbroken attachment to one nsqd.
type attachment struct {
	node   *broker.Node
	id     uint64
	link   *broker.Link
	opened time.Time
	close  context.CancelFunc
}

func (p *attachment) alive(now time.Time) bool {
	return p.node.Attachment() == p.id && p.link.Alive(now)
}

// followNodes keeps one path for each attached node.
func (r *Roster) followNodes() {
	_ = r.config.Cluster.Changed.Until(wait.On(r.ctx), func() bool { // ends with r.ctx
		defer r.changed.Broadcast()
		r.mu.Lock()
		defer r.mu.Unlock()
		for n, p := range r.attachments {
			if n.Attachment() != p.id {
				p.close()
				delete(r.attachments, n)
				r.table.dropNode(n)
				r.synced.Store(new(slices.DeleteFunc(slices.Clone(*r.synced.Load()), func(q *attachment) bool { return q == p })))
			}
		}
		for _, n := range r.config.Cluster.Nodes() {
			if id := n.Attachment(); id != 0 && r.attachments[n] == nil {
				r.openAttachment(n, id)
			}
		}
		return false
	})
}

func (r *Roster) openAttachment(n *broker.Node, id uint64) {
	link := r.sub.Links()[n]
	if link == nil {
		return // detached again already
	}
	ctx, cancel := context.WithCancel(r.ctx)
	p := &attachment{node: n, id: id, link: link, opened: time.Now(), close: cancel}
	r.attachments[n] = p
	r.running.Go(func() { r.syncAttachment(ctx, p) })
}

// syncAttachment introduces this instance on a new path, which is synced once everyone
// there has answered.
func (r *Roster) syncAttachment(ctx context.Context, p *attachment) {
	for r.handshake(ctx, p.node) != nil {
		if !wait.Sleep(ctx, resendInterval, nil) {
			return
		}
	}
	r.mu.Lock()
	if ctx.Err() == nil {
		r.synced.Store(new(append(slices.Clone(*r.synced.Load()), p)))
	}
	r.mu.Unlock()
	r.changed.Broadcast()
}

func (r *Roster) handshake(ctx context.Context, n *broker.Node) error {
	tokens, err := n.Owners(ctx, r.topic)
	if err != nil {
		return err
	}
	r.mu.Lock()
	round := r.ask(n, tokens)
	r.mu.Unlock()

	// Notes are sent without waiting for nsqd. Its answer to one more, to our own
	// inbox, shows that we may publish to inboxes and that the first has passed.
	_, err = n.Publish(wait.On(ctx), names.Inbox(r.config.Token), broker.Message{Body: wire.Seal(r.header.Begin(nil))})
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if err = cmp.Or(err, n.Refusal(r.topic)); err != nil {
		cancel()
	}
	r.await(ctx, round)
	return err
}

// hasLease reports whether the roster holds a lease: nothing that another
// instance has finished announcing can be missing from it.
func (r *Roster) hasLease(now time.Time) bool {
	return slices.ContainsFunc(*r.synced.Load(), func(p *attachment) bool { return p.alive(now) })
}

// Err returns nil if the roster is current, and otherwise the reason.
func (r *Roster) Err() error {
	switch {
	case r.ctx.Err() != nil:
		return broker.ErrClosed
	case r.hasLease(time.Now()):
		return nil
	}
	if err := cmp.Or(r.config.Cluster.Refusal(r.topic, names.Inbox(r.config.Token)), r.config.Cluster.Err()); err != nil {
		return err
	}
	return errors.New("still waiting for the other instances to answer")
}

// Await returns once the roster is current. It gives up early if waiting
// cannot help.
func (r *Roster) Await(l wait.Limit, now time.Time) error {
	if r.hasLease(now) {
		return nil
	}
	var cause error
	if err := r.changed.Until(l, func() bool { cause = r.Err(); return cause == nil || broker.IsFinal(cause) }); err != nil {
		return fmt.Errorf("%w: %w", err, cause)
	}
	return cause
}

// Join is Await for a new instance. It also gives the other nodes a moment to
// catch up with the first.
func (r *Roster) Join(l wait.Limit) error {
	if err := r.Await(l, time.Now()); err != nil {
		return err
	}
	ctx, cancel := l.Within(time.Second)
	defer cancel()
	_ = r.changed.Until(wait.On(ctx), func() bool { // one node is enough to go on with
		return !slices.ContainsFunc(r.config.Cluster.Nodes(), func(n *broker.Node) bool {
			return n.Err() == nil && !slices.ContainsFunc(*r.synced.Load(), func(p *attachment) bool { return p.node == n })
		})
	})
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.checkSize(r.self().Profile)
}
