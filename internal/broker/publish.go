package broker

import (
	"bytes"
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/wait"
)

const (
	// Stall is how long a publish may go unanswered before other nodes are
	// preferred.
	Stall = 100 * time.Millisecond
	// publishTimeout is how long a publish may go unanswered before its connection
	// is closed, which fails the publish so that its sender can repeat it.
	publishTimeout = 4 * time.Second
	// maxUnwritten bounds what Post may leave waiting for a stuck socket.
	maxUnwritten = 16 << 20
)

// A Message is the body of one NSQ message, and how long nsqd is to hold it.
type Message struct {
	Body  []byte
	Delay time.Duration
	// Envelopes is how many the body has, if that is known. It is not sent.
	Envelopes int
}

// A publisher pipelines publishes on one connection. nsqd answers them in order.
type publisher struct {
	*conn
	node   *Node
	limits *limits
	// waitingSince is when the wait for nsqd's next answer began, as a duration
	// since opened. It is 0 while no publish is pending.
	waitingSince atomic.Int64

	mu         sync.Mutex
	out, spare *outgoing
	writing    bool
	written    sync.Cond // on mu: writing has become false
	pending    []command
	err        error
}

func newPublisher(c *conn, n *Node, limits *limits) *publisher {
	p := &publisher{conn: c, node: n, limits: limits, out: new(outgoing), spare: new(outgoing)}
	p.written.L = &p.mu
	return p
}

// A command is a publish that nsqd has yet to answer.
type command struct {
	topic   string
	receipt *Receipt // nil if nobody waits
}

// A Receipt collects nsqd's answers to the messages of one Send.
type Receipt struct {
	node *Node
	sent int
	left atomic.Int32
	err  error
	done chan struct{}
}

// Publish sends messages to a topic and waits for nsqd's answers. It returns
// how many, from the first on, were surely accepted. If the limit ends the
// wait, the bodies must not be changed afterwards.
func (n *Node) Publish(l wait.Limit, topic string, messages ...Message) (accepted int, err error) {
	if n.mayBlock(topic) {
		_ = n.precreate(l, topic) // or else the publish creates it
	}
	r, flush := n.send(topic, messages)
	if flush != nil {
		flush.flush()
	}
	return r.Wait(l)
}

// Send is Publish without any waiting, not even for the socket.
func (n *Node) Send(topic string, messages ...Message) *Receipt {
	r, flush := n.send(topic, messages)
	if flush != nil {
		go flush.flush() // ends with the write, which closing the connection interrupts
	}
	return r
}

// send queues messages, and returns the publisher that the caller is to flush, or nil.
func (n *Node) send(topic string, messages []Message) (r *Receipt, flush *publisher) {
	r = &Receipt{node: n, sent: len(messages), done: make(chan struct{})}
	r.left.Store(int32(len(messages)))
	if len(messages) == 0 {
		close(r.done)
		return r, nil
	}
	p, mustFlush, err := n.enqueue(topic, messages, r)
	if err != nil {
		r.err = err
		close(r.done)
	}
	if !mustFlush {
		return r, nil
	}
	return r, p
}

// Done reports whether Wait would return at once.
func (r *Receipt) Done() bool {
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

// Wait returns what [Node.Publish] does.
func (r *Receipt) Wait(l wait.Limit) (accepted int, err error) {
	if err = l.For(r.done); err == nil {
		err = r.err
	}
	if err != nil {
		err = fmt.Errorf("nsqd %s: %w", r.node, err)
	}
	return r.sent - int(r.left.Load()), err
}

// Post sends a message without waiting for anything. It may be lost: the
// caller repeats what matters, and must not change the body.
func (n *Node) Post(topic string, body []byte) {
	if !n.mayBlock(topic) || n.postsSkipCreation() {
		n.post(topic, body)
		return
	}
	go func() { // ends with the request, which forgetting the node interrupts
		n.precreateInTurn(topic)
		n.post(topic, body)
	}()
}

func (n *Node) post(topic string, body []byte) {
	if p, mustFlush, _ := n.enqueue(topic, []Message{{Body: body}}, nil); mustFlush {
		go p.flush() // ends with the write, which closing the connection interrupts
	}
}

func (n *Node) enqueue(topic string, messages []Message, r *Receipt) (p *publisher, mustFlush bool, err error) {
	if p = n.publisher.Load(); p == nil {
		return nil, false, errDown
	}
	for _, m := range messages {
		// nsqd would close the connection, and so fail every other pending publish.
		if len(m.Body) > p.limits.maxMessage {
			return nil, false, fmt.Errorf("%w: %d bytes, and --max-msg-size is %d", ErrTooLarge, len(m.Body), p.limits.maxMessage)
		}
	}
	if refused := n.refusals.get(topic); refused.err != nil && time.Since(refused.at) < refusalPause {
		return nil, false, refused.err
	}
	name, buffer := p.limits.name(topic), p.limits.outputBuffer(topic)

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.err != nil || r == nil && p.out.size > maxUnwritten {
		return nil, false, errDown
	}
	if len(p.pending) == 0 {
		p.waitingSince.Store(int64(time.Since(p.opened)))
	}
	for _, m := range messages {
		if m.Delay > 0 {
			// nsqd counts whole milliseconds; round up, so as not to be early.
			m.Delay = min(m.Delay, p.limits.maxDelay-time.Millisecond) + time.Millisecond
		}
		p.out.publish(name, m, paddedSize(len(m.Body), buffer))
		p.pending = append(p.pending, command{topic, r})
	}
	return p, p.claimFlush(), nil
}

// claimFlush reports whether the caller, who holds mu, is to call flush. While
// one goroutine writes, the others leave their commands to it.
func (p *publisher) claimFlush() bool {
	idle := !p.writing
	p.writing = true
	return idle
}

// flush writes the queued commands until none is left. It releases mu during
// each write, so that other goroutines can queue more.
func (p *publisher) flush() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.out.size > 0 {
		out := p.out
		p.out, p.spare = p.spare, out
		p.mu.Unlock()
		// An error is left to the reader, which may still find nsqd's reason.
		_ = out.flush(p.w)
		p.mu.Lock()
	}
	p.writing = false
	p.written.Broadcast()
}

// listen matches answers to commands until the connection ends.
func (p *publisher) listen() error {
	for {
		kind, data, err := p.read()
		switch {
		case err != nil:
			return p.abort(p.end(err), nil)
		case kind == nsq.FrameTypeError:
			if isDiskFailure(data) {
				p.node.diskFailed(p.life, string(data))
			}
			// nsqd hangs up after any error about a publish. Only the first
			// command is at fault; it has not looked at the others.
			return p.abort(p.end(errRefused), refusal(data))
		case bytes.Equal(data, heartbeat):
			p.nop()
		default:
			p.accepted()
		}
	}
}

func (p *publisher) nop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.out.nop()
	if p.claimFlush() {
		go p.flush()
	}
}

// accepted handles nsqd's OK, which answers the oldest pending publish.
func (p *publisher) accepted() {
	p.mu.Lock()
	if len(p.pending) == 0 {
		p.mu.Unlock()
		return
	}
	c := p.pending[0]
	if len(p.pending) == 1 {
		p.pending = p.pending[:0]
		p.waitingSince.Store(0)
	} else {
		p.pending = p.pending[1:]
		p.waitingSince.Store(p.lastFrame.Load())
	}
	p.mu.Unlock()

	p.node.refusals.set(c.topic, nil)
	if r := c.receipt; r != nil && r.left.Add(-1) == 0 {
		close(r.done)
	}
}

// abort fails every pending publish with err. If first is not nil, the oldest
// one fails with that instead.
func (p *publisher) abort(err, first error) error {
	p.mu.Lock()
	// A sender may reuse its body once its publish has failed, so any write that
	// is still reading a body must finish first. Wait releases mu.
	for p.err = err; p.writing; {
		p.written.Wait()
	}
	failed := p.pending
	p.pending = nil
	p.mu.Unlock()

	if len(failed) > 0 && IsFinal(first) && p.node.refusals.set(failed[0].topic, first) {
		p.node.outage.logger().Warn("colony: nsqd refuses to let this instance publish", "topic", failed[0].topic, "error", first)
	}
	for i, c := range failed {
		r := c.receipt
		if r == nil || r.err != nil {
			continue
		}
		r.err = err
		if i == 0 && first != nil {
			r.err = first
		}
		close(r.done)
	}
	return err
}

// overdue returns how long the publisher has been waiting for nsqd's next
// answer.
func (p *publisher) overdue(now time.Time) time.Duration {
	if since := p.waitingSince.Load(); since != 0 {
		return now.Sub(p.opened) - time.Duration(since)
	}
	return 0
}

// enforceTimeout closes the connection when a publish has gone unanswered for
// publishTimeout.
func (p *publisher) enforceTimeout(ctx context.Context) {
	for wait.Sleep(ctx, publishTimeout/4, nil) {
		if p.overdue(time.Now()) > publishTimeout {
			p.fail(fmt.Errorf("no answer to a publish for %v", publishTimeout))
		}
	}
}
