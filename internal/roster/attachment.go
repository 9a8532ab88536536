package roster

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// An attachment is one uninterrupted period in which publishing and every
// subscription work on one nsqd.
type attachment struct {
	node   *broker.Node
	id     uint64       // what node.Attachment returns during this period
	link   *broker.Link // the subscription to the roster topic
	opened time.Time
	cancel context.CancelFunc // stops syncAttachment; only updateAttachments uses it
}

func (at *attachment) alive(now time.Time) bool {
	return at.node.Attachment() == at.id && at.link.Alive(now)
}

// followNodes updates the attachments whenever the cluster changes, until the
// roster is closed.
func (r *Roster) followNodes() {
	_ = r.config.Cluster.Changed.Until(wait.On(r.ctx), func() bool { // fails only when r.ctx ends
		r.updateAttachments()
		return false
	})
}

// updateAttachments leaves one attachment for each attached node.
func (r *Roster) updateAttachments() {
	// The IDs are read before the links. In the other order, a node that
	// reconnects in between would pair its new ID with its closed link for good.
	ids := map[*broker.Node]uint64{}
	for _, n := range r.config.Cluster.Nodes() {
		ids[n] = n.Attachment()
	}
	links := r.sub.Links()

	var ended, opened []*attachment
	r.mu.Lock()
	for n, at := range r.attachments {
		if n.Attachment() != at.id {
			ended = append(ended, at)
			delete(r.attachments, n)
			r.table.dropNode(n)
			r.synced.Store(new(slices.DeleteFunc(slices.Clone(*r.synced.Load()), func(other *attachment) bool { return other == at })))
		}
	}
	for n, id := range ids {
		// If the node has changed since it was read, followNodes calls again.
		if id != 0 && id == n.Attachment() && links[n] != nil && r.attachments[n] == nil {
			r.attachments[n] = &attachment{node: n, id: id, link: links[n], opened: time.Now()}
			opened = append(opened, r.attachments[n])
		}
	}
	var notes []outgoing
	if len(ended) > 0 {
		// The peers are to avoid the node, and to repeat the calls that it may have lost.
		r.table.updateBreaks(r.config.Token, r.table.members[r.config.Token].breaks+1)
		r.view.Store(nil)
		r.detached = time.Now()
	}
	// Every peer gets each note, so as few as possible are sent. Otherwise a colony that
	// loses connections because it is overloaded would never recover.
	self := r.profileLocked()
	callersMustHear := len(ended) > 0 && slices.ContainsFunc(self.Subs, func(s wire.Sub) bool { return s.Shared })
	for n := range ids {
		broken := slices.ContainsFunc(ended, func(at *attachment) bool { return at.node == n })
		switch {
		case links[n] == nil: // a note would make the peers think that this instance is there
		case callersMustHear && r.attachments[n] != nil:
			callersMustHear = false
			fallthrough
		case broken && len(self.Subs) > 0, self.Cache && len(ended)+len(opened) > 0: // a cache's replicas compare their nodes
			notes = append(notes, r.composeLocked(n, r.topic, wire.Note{}))
		}
	}
	r.mu.Unlock()

	r.send(notes...)
	for _, at := range ended {
		at.cancel()
	}
	for _, at := range opened {
		ctx, cancel := context.WithCancel(r.ctx)
		at.cancel = cancel
		r.running.Go(func() { r.syncAttachment(ctx, at) })
	}
	r.changed.Broadcast()
}

// syncAttachment repeats the handshake on a new attachment until it succeeds, and
// then marks the attachment as synced unless it has ended meanwhile.
func (r *Roster) syncAttachment(ctx context.Context, at *attachment) {
	for r.handshake(ctx, at.node) != nil {
		if !wait.Sleep(ctx, resendInterval, nil) {
			return
		}
	}
	var away time.Duration
	r.mu.Lock()
	if ctx.Err() == nil && r.attachments[at.node] == at {
		if len(*r.synced.Load()) == 0 && slices.ContainsFunc(r.profileLocked().Subs, func(s wire.Sub) bool { return !s.Shared }) {
			away = time.Since(r.detached)
		}
		r.synced.Store(new(append(slices.Clone(*r.synced.Load()), at)))
	}
	r.mu.Unlock()
	r.changed.Broadcast()
	if away > absenceTimeout {
		r.config.Logger.Warn("colony: this instance was out of reach; multicast events are not repeated by senders that started or stopped meanwhile",
			"address", at.node.String(), "for", away.Round(time.Second))
	}
}

// handshake sends this instance's profile to the peers on a node, and waits for
// their answers, which carry their profiles.
func (r *Roster) handshake(ctx context.Context, n *broker.Node) error {
	tokens, err := n.Owners(ctx, r.topic)
	if err != nil {
		return err
	}
	r.mu.Lock()
	rd, notes := r.startRoundLocked(n, tokens)
	r.mu.Unlock()
	r.send(notes...)

	// send does not wait for nsqd, so publish an empty bundle to our own inbox
	// behind the note. nsqd answers in order: its answer shows that it has dealt
	// with the note, and that this instance may publish to inboxes.
	_, err = n.Publish(wait.On(ctx), names.Inbox(r.config.Token), broker.Message{Body: wire.Seal(r.header.Begin(nil))})
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if err = cmp.Or(err, n.Refusal(r.topic)); err != nil {
		cancel() // makes finishRound discard the round at once
	}
	r.finishRound(ctx, rd)
	return err
}
