package roster

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
)

// hasLease reports whether some synced attachment is alive. While one is, the
// table holds every change that another instance has finished announcing.
func (r *Roster) hasLease(now time.Time) bool {
	return slices.ContainsFunc(*r.synced.Load(), func(at *attachment) bool { return at.alive(now) })
}

// Err returns nil if the roster holds a lease, and otherwise the reason.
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

// Await returns once the roster holds a lease. It fails when the limit is reached,
// or at once if the reason for having no lease is final.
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

// Join is Await for a new instance. After the first node has synced, it waits up
// to a second for the others. It fails if an address in Config.NSQD is a mistake, or
// if the profile is too large for nsqd.
func (r *Roster) Join(l wait.Limit) error {
	if err := r.Await(l, time.Now()); err != nil {
		return err
	}
	ctx, cancel := l.Within(time.Second)
	defer cancel()
	r.config.Cluster.AwaitPeers(ctx)
	_ = r.changed.Until(wait.On(ctx), func() bool { // a timeout is fine, since one node has synced
		return !slices.ContainsFunc(r.config.Cluster.Nodes(), func(n *broker.Node) bool {
			return n.Err() == nil && !slices.ContainsFunc(*r.synced.Load(), func(at *attachment) bool { return at.node == n })
		})
	})
	return cmp.Or(r.config.Cluster.Mistake(), r.checkSize(r.profile()))
}
