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

// hasLease reports whether the roster holds a lease: nothing that another
// instance has finished announcing can be missing from it.
func (r *Roster) hasLease(now time.Time) bool {
	return slices.ContainsFunc(*r.synced.Load(), func(at *attachment) bool { return at.alive(now) })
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
			return n.Err() == nil && !slices.ContainsFunc(*r.synced.Load(), func(at *attachment) bool { return at.node == n })
		})
	})
	return r.checkSize(r.profile())
}
