package outbox

import (
	"errors"
	"fmt"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wire"
)

// ErrNoResponders means that no live instance would get a message.
var ErrNoResponders = errors.New("no live instance handles it")

// Unsent is how an observer learns that an operation failed before its message was queued.
type Unsent struct{ Err error }

func (u Unsent) Error() string { return u.Err.Error() }
func (u Unsent) Unwrap() error { return u.Err }

// A Dest is where envelopes go. Those for one Dest may share a bundle.
type Dest struct {
	Kind        wire.Kind
	ContentType string       // empty for replies
	Service     string       // if not empty, only this service is to get it
	Instance    uint64       // if not 0, only the instance with this token
	Via         *broker.Node // the node to prefer, or nil
	SameNode    bool         // see roster.Audience
}

func (d Dest) scope() wire.Scope {
	switch {
	case d.Instance != 0 && d.Kind != wire.Calls: // calls for one replica still belong to its service
		return wire.ToInstance
	case d.Service != "":
		return wire.ToService
	}
	return wire.ToAll
}

// An Address is a destination as the sender of a message names it.
type Address struct {
	ContentType string
	Service, ID string // each narrows the address, unless it is empty
}

// Instance returns the instance that an address with an ID names. It fails if
// that instance is not live, or does not handle the content type.
func (a Address) Instance(v *roster.View) (*roster.Member, error) {
	to := v.Instance(a.Service, a.ID)
	if to == nil {
		return nil, fmt.Errorf("%w: %q has no instance %q", ErrNoResponders, a.Service, a.ID)
	}
	if _, ok := to.Sub(a.ContentType); !ok {
		return nil, fmt.Errorf("%w: %s has no handler for it", ErrNoResponders, names.Describe(a.Service, a.ID))
	}
	return to, nil
}
