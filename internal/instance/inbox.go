package instance

import (
	"errors"
	"fmt"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wire"
)

// Cache is what an Instance needs of its service's cache.
type Cache interface {
	Start()
	HeardOf(from *wire.Header, note *wire.Note)
	Receive(via *broker.Node, b wire.Bundle)
}

// Receivers take what arrives in the inbox, and must not block. A message for
// which the receiver is nil is an error. The node is nil for a message that did
// not come from NSQ.
type Receivers struct {
	Replies func(via *broker.Node, b wire.Bundle) error
	Direct  func(via *broker.Node, b wire.Bundle, size int) // it is to call Window.Admit
	Calls   func(via *broker.Node, b wire.Bundle, frame []byte) error
	Ledger  func(b wire.Bundle) error
	Plain   func(via *broker.Node, m *nsq.Message)
	Cache   Cache
	// Dropped, if not nil, counts the messages that did not reach their receiver.
	Dropped func(contentType string, n int)
}

func (in *Instance) receive(link *broker.Link, m *nsq.Message) {
	replies := wire.IsKind(m.Body, wire.Replies) // after Dispatch, the buffer may be another's
	switch err := in.Dispatch(m); {
	case err == nil && replies:
		link.Recycle(m) // the responses have been copied out
	case err != nil:
		in.config.Logger.Warn("colony: dropped a message on the response topic", "error", err)
		fallthrough
	default:
		m.Finish()
	}
}

// Dispatch passes one message of the inbox to its receiver.
func (in *Instance) Dispatch(m *nsq.Message) error {
	if m == nil {
		return errors.New("the message is nil")
	}
	var via *broker.Node
	link, _ := m.Delegate.(*broker.Link)
	if link != nil {
		via = link.Node
	}
	r := &in.receivers
	switch plain := !wire.IsBundle(m.Body); {
	case plain && r.Plain != nil:
		r.Plain(via, m)
		return nil
	case plain:
		return errors.New("a plain NSQ message names neither a request nor a content type")
	case in.closed.Load():
		return broker.ErrClosed
	}

	b, err := wire.Decode(m.Body)
	switch {
	case err != nil:
		return err
	case b.Kind == wire.Messages && r.Direct != nil:
		r.Direct(via, b, len(m.Body))
	case b.Kind == wire.Calls && r.Calls != nil && link != nil:
		return r.Calls(via, b, link.Detach(m))
	case b.Kind == wire.Window:
		return in.Window.Receive(b)
	case !in.Window.Admit(&b.Header, len(m.Body), nil): // a repeat
	case b.Kind == wire.Replies && r.Replies != nil:
		return r.Replies(via, b)
	case b.Kind == wire.Ledger:
		if r.Ledger != nil { // an instance without one holds nothing
			return r.Ledger(b)
		}
	case b.Kind == wire.Roster && via != nil:
		in.Roster.Receive(via, b)
	case b.Kind == wire.Cache && via != nil && r.Cache != nil:
		r.Cache.Receive(via, b)
	default:
		return fmt.Errorf("unexpected bundle of kind %d", b.Kind)
	}
	return nil
}
