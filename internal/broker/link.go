package broker

import (
	"bytes"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/pool"
	"github.com/colonymq/colony/internal/wait"
)

const (
	// finishDelay is how long a FIN may wait for others to share its write.
	finishDelay = 10 * time.Millisecond
	// lateMessageWait is how long a link still expects messages after CLOSE_WAIT.
	// nsqd sends that answer from one goroutine while another may be about to
	// deliver a message.
	lateMessageWait = 20 * time.Millisecond
)

var errUnsubscribed = errors.New("unsubscribed")

// A Link is one connection of a Subscription. A reconnection makes a new one.
// It is the nsq.MessageDelegate of the messages that it delivers, and none of
// its methods blocks.
type Link struct {
	*conn
	Node *Node

	feed            *Feed
	limits          *limits
	wakeup          wait.Wakeup
	drained         chan struct{} // closed when no more messages are to be expected
	firstDeliveries atomic.Int64  // messages received for the first time
	saturated       atomic.Bool   // RDY has been used up since countDrops last checked

	mu            sync.Mutex
	out           *bytes.Buffer
	inFlight      map[nsq.MessageID][]byte // with its frame
	unsent        int                      // FINs in out, which nsqd still counts as in flight
	ready         int
	finishTimer   *time.Timer
	touchTimer    *time.Timer // nil unless it is running
	unmatched     int         // see noteUnmatched
	auditing      bool
	closing       bool
	disconnecting bool
}

func newLink(c *conn, n *Node, limits *limits, feed *Feed) *Link {
	l := &Link{
		conn: c, Node: n, feed: feed, limits: limits,
		wakeup: wait.NewWakeup(), drained: make(chan struct{}),
		out: new(bytes.Buffer), inFlight: map[nsq.MessageID][]byte{},
	}
	l.finishTimer = time.AfterFunc(finishDelay, l.wakeup.Send)
	l.SetReady(feed.Ready)
	return l
}

// Alive reports whether the link is open and nsqd has been heard lately.
func (l *Link) Alive(now time.Time) bool { return l.life.Err() == nil && l.untilTimeout(now) > 0 }

// MaxHold is the longest that nsqd lets a message stay in flight.
func (l *Link) MaxHold() time.Duration { return l.limits.maxHold }

// Load returns the number of messages in flight, and the RDY count.
func (l *Link) Load() (inFlight, ready int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.inFlight) + l.unsent, l.ready
}

// SetReady tells nsqd how many messages may be in flight.
func (l *Link) SetReady(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if n = min(n, l.maxReady); n != l.ready && !l.closing {
		l.ready = n
		l.send(nsq.Ready(n))
	}
}

// Recycle finishes a message and reuses its buffer. Nothing may read the body
// afterwards.
func (l *Link) Recycle(m *nsq.Message) { pool.Put(l.Detach(m)) }

// Detach finishes a message, and returns the buffer that its body is in, for the
// caller to give to [pool.Put]. It returns nil if the message was settled before.
func (l *Link) Detach(m *nsq.Message) (frame []byte) {
	if m.HasResponded() {
		return nil
	}
	l.mu.Lock()
	frame = l.inFlight[m.ID]
	l.mu.Unlock()
	m.Finish()
	return frame
}

// OnFinish implements nsq.MessageDelegate.
func (l *Link) OnFinish(m *nsq.Message) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.release(m.ID) {
		return
	}
	l.out.Write(append(append(append(l.out.AvailableBuffer(), "FIN "...), m.ID[:]...), '\n')) // nsq.Finish would allocate
	l.unsent++
	switch {
	case 2*(len(l.inFlight)+l.unsent) > l.ready: // nsqd may soon need the room
		l.wakeup.Send()
	case l.unsent == 1:
		l.finishTimer.Reset(finishDelay)
	}
}

// OnRequeue implements nsq.MessageDelegate.
func (l *Link) OnRequeue(m *nsq.Message, delay time.Duration, _ bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.release(m.ID) {
		l.send(nsq.Requeue(m.ID, max(delay, 0)))
	}
}

// OnTouch implements nsq.MessageDelegate. The link touches all its messages
// anyway.
func (l *Link) OnTouch(*nsq.Message) {}

func (l *Link) release(id nsq.MessageID) bool {
	before := len(l.inFlight)
	delete(l.inFlight, id)
	return len(l.inFlight) < before
}

// send queues a command for writing at once. The caller holds mu.
func (l *Link) send(cmd *nsq.Command) {
	if l.life.Err() == nil {
		put(l.out, cmd)
		l.wakeup.Send()
	}
}

// touch renews the timeout of the messages in flight, and schedules itself again
// until there are none.
func (l *Link) touch() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.inFlight) == 0 || l.life.Err() != nil {
		l.touchTimer = nil
		return
	}
	for id := range l.inFlight {
		l.send(nsq.Touch(id))
	}
	l.touchTimer.Reset(l.limits.messageTimeout / 4)
}

func (l *Link) startClose() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closing {
		l.closing = true
		l.send(nsq.StartClose())
	}
}

// disconnect requeues the messages in flight, and closes the link once that has
// been written. Otherwise nsqd would redeliver them only after their timeout.
func (l *Link) disconnect() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for id := range l.inFlight {
		l.send(nsq.Requeue(id, 0))
	}
	clear(l.inFlight)
	l.disconnecting = true
	l.wakeup.Send()
}

// serve delivers messages until the connection ends, and returns why it did.
func (l *Link) serve() error {
	var workers sync.WaitGroup
	defer workers.Wait()
	workers.Go(l.write)
	if l.feed.Dropped != nil {
		workers.Go(l.countDrops)
	}
	drained := sync.OnceFunc(func() { close(l.drained) })
	defer drained()

	for {
		kind, data, err := l.read()
		switch {
		case err != nil:
			return l.end(err)
		case kind == nsq.FrameTypeMessage:
			m, err := nsq.DecodeMessage(data)
			if err != nil {
				return l.end(err)
			}
			l.flushLeftover()
			l.deliver(m)
		case kind == nsq.FrameTypeError:
			// E_FIN_FAILED and its kin mean that a message had timed out, and
			// will come again. After any other error nsqd hangs up.
			if !bytes.Contains(data, []byte("_FAILED ")) {
				return l.end(refusal(data))
			}
			if !bytes.HasPrefix(data, []byte("E_TOUCH")) {
				l.mu.Lock()
				l.noteUnmatched()
				l.mu.Unlock()
			}
		case bytes.Equal(data, heartbeat):
			l.mu.Lock()
			l.send(nsq.Nop())
			l.mu.Unlock()
		case l.feed.Essential:
			// This is CLOSE_WAIT. An essential subscription closes only after the
			// instance has said goodbye, so a late message would be of no use.
			drained()
		default:
			time.AfterFunc(lateMessageWait, drained)
		}
	}
}

func (l *Link) deliver(m *nsq.Message) {
	m.Delegate = l
	if m.Attempts == 1 {
		l.firstDeliveries.Add(1)
	}
	l.mu.Lock()
	if _, again := l.inFlight[m.ID]; again {
		// nsqd has redelivered a message that timed out while the receiver still has
		// it. The receiver's FIN will apply to this delivery.
		l.noteUnmatched()
		l.mu.Unlock()
		return
	}
	l.inFlight[m.ID] = l.frame
	if len(l.inFlight)+l.unsent >= l.ready {
		l.saturated.Store(true)
		if l.unsent > 0 {
			l.wakeup.Send()
		}
	}
	if l.touchTimer == nil {
		l.touchTimer = time.AfterFunc(l.limits.messageTimeout/4, l.touch)
	}
	l.mu.Unlock()
	l.feed.Receive(l, m)
}

func (l *Link) write() {
	buf := new(bytes.Buffer)
	for {
		select {
		case <-l.wakeup:
		case <-l.life.Done():
			return
		}
		l.mu.Lock()
		buf, l.out = l.out, buf
		l.unsent = 0
		last := l.disconnecting
		l.mu.Unlock()
		if _, err := buf.WriteTo(l.w); err != nil {
			l.fail(err)
		} else if last {
			l.fail(errUnsubscribed)
		}
	}
}
