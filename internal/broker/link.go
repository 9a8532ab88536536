package broker

import (
	"bytes"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/wait"
)

const (
	// lazyFinish is how long a FIN may wait for others to share its write.
	lazyFinish = 10 * time.Millisecond
	// straggle is the time allowed for a message that nsqd had picked already
	// when it answered CLOSE_WAIT, which it does from another goroutine.
	straggle = 20 * time.Millisecond
)

var errHungUp = errors.New("unsubscribed")

// A Link is one connection of a Subscription. A reconnection makes a new one.
// It is the nsq.MessageDelegate of the messages that it delivers, and none of
// its methods blocks.
type Link struct {
	*conn
	Node *Node

	feed      *Feed
	limits    *limits
	wakeup    wait.Wakeup
	drained   chan struct{} // closed when no more messages are to be expected
	fresh     atomic.Int64  // messages received for the first time
	saturated atomic.Bool   // RDY was used up since the last look

	mu        sync.Mutex
	out       *bytes.Buffer
	inFlight  map[nsq.MessageID]*[]byte // with its pooled buffer, if any
	unsent    int                       // FINs in out, which nsqd still counts as in flight
	ready     int
	lazy      *time.Timer
	touching  *time.Timer // nil unless it is running
	closing   bool
	hangingUp bool
}

func newLink(c *conn, n *Node, limits *limits, feed *Feed) *Link {
	l := &Link{
		conn: c, Node: n, feed: feed, limits: limits,
		wakeup: wait.NewWakeup(), drained: make(chan struct{}),
		out: new(bytes.Buffer), inFlight: map[nsq.MessageID]*[]byte{},
	}
	l.lazy = time.AfterFunc(lazyFinish, l.wakeup.Send)
	l.SetReady(feed.Ready)
	return l
}

// Alive reports whether the link is open and nsqd has been heard lately.
func (l *Link) Alive(now time.Time) bool { return l.life.Err() == nil && l.grace(now) > 0 }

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

// Recycle finishes a message whose body nobody will look at again.
func (l *Link) Recycle(m *nsq.Message) {
	if m.HasResponded() {
		return
	}
	l.mu.Lock()
	pooled := l.inFlight[m.ID]
	l.mu.Unlock()
	m.Finish()
	freeFrame(pooled)
}

// OnFinish implements nsq.MessageDelegate.
func (l *Link) OnFinish(m *nsq.Message) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.release(m.ID) {
		return
	}
	put(l.out, nsq.Finish(m.ID))
	l.unsent++
	switch {
	case 2*(len(l.inFlight)+l.unsent) > l.ready: // nsqd may soon need the room
		l.wakeup.Send()
	case l.unsent == 1:
		l.lazy.Reset(lazyFinish)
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

// touch renews the timeout of what is in flight, for as long as there is any.
func (l *Link) touch() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.inFlight) == 0 || l.life.Err() != nil {
		l.touching = nil
		return
	}
	for id := range l.inFlight {
		l.send(nsq.Touch(id))
	}
	l.touching.Reset(l.limits.messageTimeout / 4)
}

func (l *Link) startClose() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closing {
		l.closing = true
		l.send(nsq.StartClose())
	}
}

// hangUp closes the link once all is written. Closing alone would leave its
// messages to wait for their timeout.
func (l *Link) hangUp() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for id := range l.inFlight {
		l.send(nsq.Requeue(id, 0))
	}
	clear(l.inFlight)
	l.hangingUp = true
	l.wakeup.Send()
}

// serve delivers messages until the connection ends, and returns why it did.
func (l *Link) serve() error {
	var helpers sync.WaitGroup
	defer helpers.Wait()
	helpers.Go(l.write)
	if l.feed.Dropped != nil {
		helpers.Go(l.countDrops)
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
			l.deliver(m)
		case kind == nsq.FrameTypeError:
			// E_FIN_FAILED and its kin mean that a message had timed out, and
			// will come again. After any other error nsqd hangs up.
			if !bytes.Contains(data, []byte("_FAILED ")) {
				return l.end(refusal(data))
			}
		case bytes.Equal(data, heartbeat):
			l.mu.Lock()
			l.send(nsq.Nop())
			l.mu.Unlock()
		case l.feed.Essential: // CLOSE_WAIT, and what comes after the instance's goodbye is of no use
			drained()
		default:
			time.AfterFunc(straggle, drained)
		}
	}
}

func (l *Link) deliver(m *nsq.Message) {
	m.Delegate = l
	if m.Attempts == 1 {
		l.fresh.Add(1)
	}
	l.mu.Lock()
	if _, again := l.inFlight[m.ID]; again {
		// It timed out, but we are still at it, and our FIN will count again.
		l.mu.Unlock()
		return
	}
	l.inFlight[m.ID] = l.pooled
	if len(l.inFlight)+l.unsent >= l.ready {
		l.saturated.Store(true)
		if l.unsent > 0 {
			l.wakeup.Send()
		}
	}
	if l.touching == nil {
		l.touching = time.AfterFunc(l.limits.messageTimeout/4, l.touch)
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
		last := l.hangingUp
		l.mu.Unlock()
		if _, err := buf.WriteTo(l.w); err != nil {
			l.fail(err)
		} else if last {
			l.fail(errHungUp)
		}
	}
}
