package colony

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// sweepInterval is how often open streams are checked for lost responders.
const sweepInterval = 250 * time.Millisecond

// streams routes replies to the open requests of a service.
type streams struct {
	s      *Service
	shards [16]shard
	pool   sync.Pool // of *stream

	unwatched atomic.Bool // the next stream to open must ring opened
	opened    wait.Bell
	stop      context.CancelFunc
	sweeping  sync.WaitGroup
}

type shard struct {
	all  *streams
	mu   sync.Mutex
	open map[uint64]*stream // nil once closed
}

func (ss *streams) start(s *Service) {
	ss.s = s
	for i := range ss.shards {
		ss.shards[i].all, ss.shards[i].open = ss, map[uint64]*stream{}
	}
	var ctx context.Context
	ctx, ss.stop = context.WithCancel(context.Background())
	ss.opened = wait.NewBell()
	ss.sweeping.Go(func() { ss.watch(ctx) })
}

func (ss *streams) shard(id uint64) *shard { return &ss.shards[id%uint64(len(ss.shards))] }

// open starts a stream for the responses to m. The caller must close it.
func (ss *streams) open(m *Message, messageID string, patient bool) (*stream, error) {
	st, _ := ss.pool.Get().(*stream)
	if st == nil {
		st = &stream{bell: wait.NewBell()}
	}
	st.id, st.contentType, st.messageID, st.patient = ss.s.asks.Add(1), m.ContentType, messageID, patient
	st.shard = ss.shard(st.id)
	if err := st.expect(ss.s.roster.View(), m); err != nil {
		return nil, err
	}
	st.shard.mu.Lock()
	defer st.shard.mu.Unlock()
	if st.shard.open == nil {
		return nil, ErrClosed
	}
	st.shard.open[st.id] = st
	if ss.unwatched.Load() {
		ss.opened.Ring()
	}
	if patient {
		st.channel = channel{responses: make(chan Message, min(max(len(st.sources), 1), 16)), notBefore: m.NotBefore}
		st.push()
	}
	return st, nil
}

// close makes later replies go unheard. The stream must not be used again.
func (st *stream) close() {
	sh := st.shard
	sh.mu.Lock()
	defer sh.mu.Unlock()
	delete(sh.open, st.id)
	if st.discard(); st.channel.relaying != nil {
		close(st.channel.relaying) // relay still has the stream, so it is not reused
		return
	}
	if st.patient {
		st.push()
	}
	clear(st.sources)
	*st = stream{bell: st.bell, items: st.items, sources: st.sources[:0]}
	sh.all.pool.Put(st)
}

// next waits for the next response, and reports false at the end of the stream.
func (st *stream) next(l wait.Limit, into *item) (bool, error) {
	for {
		st.shard.mu.Lock()
		for st.head < len(st.items) {
			if st.pop(into); into.step != wire.Pause {
				st.shard.mu.Unlock()
				return true, nil
			}
		}
		over, err := st.over, st.err
		st.shard.mu.Unlock()
		if over {
			return false, err
		}
		if err := l.For(st.bell); err != nil {
			return false, err
		}
	}
}

// deliver passes a reply to its stream. It never waits: credit bounds what a
// stream can hold.
func (ss *streams) deliver(h *wire.Header, responseTopic string, via *broker.Node, e *wire.Envelope) {
	s := ss.s
	it := item{step: e.Step, worth: answer, credit: cost(e)}
	it.fill(h, e)
	it.Topic, it.ResponseTopic, it.Attempt, it.CacheHit = s.labels.inbox, responseTopic, 1, e.CacheHit
	switch {
	case e.Step == wire.Pause:
		it.pause, it.credit = e.Ask, 0
	case e.Step == wire.Failed:
		it.worth, it.Err = failure, fmt.Errorf("%s: %w", who(h.Name, h.ID), &Error{e.Code, e.Text})
	case e.Step == wire.Last && len(e.Payload) == 0 && e.ContentType == "":
		it.worth = emptyReturn
	case e.Ask != 0:
		it.asked = new(reply)
		it.asked.init(s, h, via, e.Ask, false, true)
	}

	sh := ss.shard(e.Answer)
	sh.mu.Lock()
	wanted, room := false, 0
	if st := sh.open[e.Answer]; st != nil {
		if it.source = st.sourceOf(h, e); it.source >= 0 {
			it.ContentType, it.MessageID = cmp.Or(e.ContentType, st.contentType), cmp.Or(e.ID, st.messageID)
			if wanted = true; !st.add(e.Seq, &it) {
				room = window - st.sources[it.source].unread
			}
		}
	}
	sh.mu.Unlock()

	// A Pause is answered when the reader gets to it. If the responder asks
	// again before that, it gets what room a slow reader has made so far.
	if e.Step == wire.Pause && !wanted {
		s.grant(h.Token, e.Ask, wire.Stop, 0)
	} else if e.Step == wire.Pause && room > 0 {
		s.grant(h.Token, e.Ask, wire.Resume, room)
	}
}

// grant answers a responder's Pause. If that fails, the responder asks again.
func (s *Service) grant(responder, pause uint64, step wire.Step, credit int) {
	e := wire.Envelope{Answer: pause, Step: step, Seq: uint64(max(credit, 0))}
	_, _ = s.outbox.Add(wait.Never(time.Second), outbox.Dest{Kind: wire.Replies, Instance: responder}, &e, outbox.Notice{})
}

// Published ends a stream whose request could not be published.
func (ss *streams) Published(id uint64, err error) {
	if err == nil {
		return
	}
	if errors.Is(err, roster.ErrGone) {
		err = fmt.Errorf("%w: %w", ErrResponderLost, err)
	}
	sh := ss.shard(id)
	sh.mu.Lock()
	defer sh.mu.Unlock()
	if st := sh.open[id]; st != nil {
		st.end(err)
	}
}

// watch sweeps the streams for as long as any is open.
func (ss *streams) watch(ctx context.Context) {
	for wait.Sleep(ctx, min(sweepInterval, ss.s.timeout.Duration/8), nil) {
		if ss.unwatched.Store(true); ss.sweep() == 0 && wait.On(ctx).For(ss.opened) != nil {
			return
		}
		ss.unwatched.Store(false)
	}
}

// sweep ends what will never finish, and returns how many streams are open.
func (ss *streams) sweep() (open int) {
	r, now := ss.s.roster, time.Now()
	for i := range ss.shards {
		sh := &ss.shards[i]
		sh.mu.Lock()
		open += len(sh.open)
		for _, st := range sh.open {
			if st.swept && !st.over {
				st.sweep(r.View(), r.SaidGoodbye, now) // under the lock, the view is no older than the stream's
				r.Hurry()
			}
			if st.swept = true; st.patient && !st.over {
				st.checkSilence(ss.s.timeout.Duration, now)
			}
		}
		sh.mu.Unlock()
	}
	return open
}

// close ends every stream with ErrClosed, and refuses new ones.
func (ss *streams) close() {
	ss.stop()
	ss.sweeping.Wait()
	for i := range ss.shards {
		sh := &ss.shards[i]
		sh.mu.Lock()
		for _, st := range sh.open {
			st.end(ErrClosed)
		}
		sh.open = nil
		sh.mu.Unlock()
	}
}
