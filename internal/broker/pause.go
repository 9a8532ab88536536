package broker

import (
	"context"
	"errors"
)

// Pause pauses a channel, which it creates if need be. nsqd answers once that is on its disk.
func (n *Node) Pause(ctx context.Context, topic, channel string) error {
	err := n.api.change(ctx, "pause", topic, channel)
	if errors.Is(err, errNotFound) {
		if err = n.createChannel(ctx, topic, channel); err == nil {
			err = n.api.change(ctx, "pause", topic, channel)
		}
	}
	return n.wrapError(err)
}

// Unpause undoes Pause. A channel that does not exist is created only if create is set.
func (n *Node) Unpause(ctx context.Context, topic, channel string, create bool) error {
	switch err := n.api.change(ctx, "unpause", topic, channel); {
	case !errors.Is(err, errNotFound):
		return n.wrapError(err)
	case create:
		return n.wrapError(n.createChannel(ctx, topic, channel))
	}
	return nil
}

// DeleteChannel removes a channel from this node alone.
func (n *Node) DeleteChannel(ctx context.Context, topic, channel string) error {
	return n.wrapError(n.api.change(ctx, "delete", topic, channel))
}
