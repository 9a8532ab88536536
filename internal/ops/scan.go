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
	// scanReady is the RDY count of each connection, and nsqd's default
	// --max-rdy-count. If an nsqd has a lower limit, the connection uses that.
	scanReady = 2500
	// When no message has arrived for scanIdle, the scan asks nsqd whether any are left.
	scanIdle = 150 * time.Millisecond
)

// A deadLetter is an NSQ message that a scan holds in flight. Unless the visitor
// finishes it, it returns to its channel when the scan of its node ends.
type deadLetter struct{ *nsq.Message }

// scanNode calls visit with batches of the messages that a node had in a queue at the
// cutoff; see [Client.SetCutoff]. It returns how many it did not get because
// another consumer had them.
func (c *Client) scanNode(ctx context.Context, q *Queue, n *broker.Node, visit func([]deadLetter) error) (missed int, err error) {
	s := c.newScan(q, n)
	if s.count == 0 {
		return 0, nil
	}
	if s.cutoff, err = c.began(ctx, n); err != nil {
		return 0, err
	}
	if err := s.run(ctx, visit); err != nil {
		return 0, err
	}
	return s.missed(), nil
}

func (c *Client) newScan(q *Queue, n *broker.Node) *nodeScan {
	return &nodeScan{queue: q, node: n, count: q.nodes[n], received: newMailbox(), timeout: c.timeout, seen: map[nsq.MessageID]bool{}}
}

// A nodeScan reads one node's part of a queue. NSQ has no cursor, so the scan can
// get past a message only by keeping it in flight. When its connections have
// reached their RDY counts, it opens another.
type nodeScan struct {
	queue    *Queue
	node     *broker.Node
	count    int           // how many messages the node had before the cutoff
	cutoff   int64         // the scan skips messages from this time on, or a replay might never end
	timeout  time.Duration // how long the scan waits for a message that nsqd still has
	received *mailbox

	taps     []*broker.Tap
	capacity int // how many more messages the taps can hold in flight
	seen     map[nsq.MessageID]bool
}

// run calls visit until the scan has seen as many messages as were counted
// on the node, or until nsqd has no more to deliver.
func (s *nodeScan) run(ctx context.Context, visit func([]deadLetter) error) error {
	defer s.close()
	for lastMessage, drained := time.Now(), false; len(s.seen) < s.count; {
		if err := s.ensureCapacity(); err != nil {
			return err
		}
		if !wait.Sleep(ctx, scanIdle, s.received.wakeup) {
			return ctx.Err()
		}
		if messages := s.received.take(); len(messages) > 0 {
			if err := s.visitBatch(messages, visit); err != nil {
				return err
			}
			lastMessage, drained = time.Now(), false
			continue
		}
		if time.Since(lastMessage) < scanIdle {
			continue // The wakeup was for messages that an earlier round took.
		}

		waiting, abandoned, err := s.pending(ctx)
		switch timedOut := time.Since(lastMessage) > s.timeout; {
		case err != nil:
			return err
		case waiting && timedOut:
			return fmt.Errorf("nsqd %s has delivered no dead letter for %v; is the channel of %s paused?", s.node, s.timeout, s.queue.Topic)
		case waiting, abandoned && !timedOut:
			drained = false
		case drained: // nsqd had nothing left twice in a row, so no message is still on its way.
			return nil
		default:
			drained = true
		}
	}
	return s.err()
}

func (s *nodeScan) missed() int { return max(s.count-len(s.seen), 0) }

// pending reports whether nsqd has messages that it has not delivered, and whether
// some are in flight to a consumer that has disconnected. nsqd delivers those
// again when they time out.
func (s *nodeScan) pending(ctx context.Context) (waiting, abandoned bool, err error) {
	channels, err := s.node.Channels(ctx, s.queue.Topic)
	i := slices.IndexFunc(channels, func(c broker.ChannelStats) bool { return c.Name == s.queue.Channel })
	if i < 0 {
		return false, false, err
	}
	held := 0
	for _, tap := range s.taps {
		inFlight, _ := tap.Load()
		held += inFlight
	}
	c := channels[i]
	return c.Depth > 0, c.Clients == len(s.taps) && c.InFlight > held, nil
}

// ensureCapacity opens another connection if the open ones can hold no more.
func (s *nodeScan) ensureCapacity() error {
	if err := s.err(); err != nil || s.capacity > 0 {
		return err
	}
	tap, err := s.node.Tap(broker.Feed{Topic: s.queue.Topic, Channel: s.queue.Channel, Ready: scanReady, Receive: s.received.put})
	if err != nil {
		return err
	}
	_, ready := tap.Load()
	s.taps, s.capacity = append(s.taps, tap), ready
	return nil
}

// visitBatch calls visit with the messages that are older than the cutoff and that
// the scan has not seen before. Each message that stays in flight uses up capacity.
func (s *nodeScan) visitBatch(messages []*nsq.Message, visit func([]deadLetter) error) error {
	var letters []deadLetter
	for _, m := range messages {
		if m.Timestamp < s.cutoff && !s.seen[m.ID] {
			s.seen[m.ID] = true
			letters = append(letters, deadLetter{m})
		}
	}
	if len(letters) > 0 {
		if err := visit(letters); err != nil {
			return err
		}
	}
	for _, m := range messages {
		if !m.HasResponded() {
			s.capacity--
		}
	}
	return nil
}

func (s *nodeScan) err() error {
	for _, tap := range s.taps {
		if err := tap.Err(); err != nil {
			return err
		}
	}
	return nil
}

// close returns the unfinished messages to the channel. It closes the newest tap
// first: the older ones are full, so nsqd cannot send them what that tap returns.
func (s *nodeScan) close() {
	for _, tap := range slices.Backward(s.taps) {
		tap.Close()
	}
}
