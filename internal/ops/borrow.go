package ops

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wait"
)

const (
	// borrowReady is nsqd's default --max-rdy-count. A lower one takes its place.
	borrowReady = 2500
	// borrowQuiet is how long nothing must come before nsqd is asked why.
	borrowQuiet = 150 * time.Millisecond
)

// A letter is a borrowed NSQ message. Unless it is finished, it goes back.
type letter struct{ *nsq.Message }

// borrow gives visit, in batches, each letter that was in a queue when the
// client first looked. It returns how many it could not get, because another
// reader had them.
func (c *Client) borrow(ctx context.Context, q *Queue, visit func([]letter) error) (missed int, err error) {
	for _, n := range c.cluster.Nodes() {
		if q.nodes[n] == 0 {
			continue
		}
		l := loan{queue: q, node: n, box: newMailbox(), patience: c.timeout, seen: map[nsq.MessageID]bool{}}
		if l.began, err = c.began(ctx, n); err != nil {
			return missed, err
		}
		if err := l.run(ctx, visit); err != nil {
			return missed, err
		}
		missed += max(q.nodes[n]-len(l.seen), 0)
	}
	return missed, nil
}

// A loan goes through one node's part of a queue. NSQ has no cursor, so the
// only way past a letter is to keep it in flight; when one connection can hold
// no more, another is opened.
type loan struct {
	queue    *Queue
	node     *broker.Node
	began    int64 // later letters are passed over, or a replay might never end
	patience time.Duration
	box      *mailbox

	taps []*broker.Tap
	room int // what the taps can hold, less what they do
	seen map[nsq.MessageID]bool
}

func (l *loan) run(ctx context.Context, visit func([]letter) error) error {
	defer l.giveBack()
	for heard, drained := time.Now(), false; len(l.seen) < l.queue.nodes[l.node]; {
		if err := l.makeRoom(); err != nil {
			return err
		}
		if !wait.Sleep(ctx, borrowQuiet, l.box.wakeup) {
			return ctx.Err()
		}
		if messages := l.box.take(); len(messages) > 0 {
			if err := l.offer(messages, visit); err != nil {
				return err
			}
			heard, drained = time.Now(), false
			continue
		}
		if time.Since(heard) < borrowQuiet {
			continue // the wakeup was for messages that are taken already
		}

		waiting, stranded, err := l.outstanding(ctx)
		switch late := time.Since(heard) > l.patience; {
		case err != nil:
			return err
		case waiting && late:
			return fmt.Errorf("nsqd %s has delivered no dead letter for %v; is the channel of %s paused?", l.node, l.patience, l.queue.Topic)
		case waiting, stranded && !late:
			drained = false
		case drained: // twice over, so that nothing is still on its way
			return nil
		default:
			drained = true
		}
	}
	return l.err()
}

// outstanding reports whether nsqd has letters that it has not sent, and whether
// some are in flight to a reader that has gone, and so will time out.
func (l *loan) outstanding(ctx context.Context) (waiting, stranded bool, err error) {
	channels, err := l.node.Channels(ctx, l.queue.Topic)
	i := slices.IndexFunc(channels, func(c broker.ChannelStats) bool { return c.Name == l.queue.Channel })
	if i < 0 {
		return false, false, err
	}
	held := 0
	for _, tap := range l.taps {
		inFlight, _ := tap.Load()
		held += inFlight
	}
	c := channels[i]
	return c.Depth > 0, c.Clients == len(l.taps) && c.InFlight > held, nil
}

func (l *loan) makeRoom() error {
	if err := l.err(); err != nil || l.room > 0 {
		return err
	}
	tap, err := l.node.Tap(broker.Feed{Topic: l.queue.Topic, Channel: l.queue.Channel, Ready: borrowReady, Receive: l.box.put})
	if err != nil {
		return err
	}
	_, ready := tap.Load()
	l.taps, l.room = append(l.taps, tap), ready
	return nil
}

func (l *loan) offer(messages []*nsq.Message, visit func([]letter) error) error {
	var letters []letter
	for _, m := range messages {
		if m.Timestamp < l.began && !l.seen[m.ID] {
			l.seen[m.ID] = true
			letters = append(letters, letter{m})
		}
	}
	if len(letters) > 0 {
		if err := visit(letters); err != nil {
			return err
		}
	}
	for _, m := range messages {
		if !m.HasResponded() {
			l.room--
		}
	}
	return nil
}

func (l *loan) err() error {
	for _, tap := range l.taps {
		if err := tap.Err(); err != nil {
			return err
		}
	}
	return nil
}

// giveBack closes the newest tap first. The others are full, and so cannot be
// sent what it returns.
func (l *loan) giveBack() {
	for _, tap := range slices.Backward(l.taps) {
		tap.Close()
	}
}
