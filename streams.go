package colony

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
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
	s        *Service
	shards   [16]shard
	pool     sync.Pool // of *stream
	stop     context.CancelFunc
	sweeping sync.WaitGroup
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
	ss.sweeping.Go(func() {
		for wait.Sleep(ctx, sweepInterval, nil) {
			ss.sweep()
		}
	})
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
	return st, nil
}

// close makes later replies go unheard. The stream must not be used again.
func (st *stream) close() {
	all := st.shard.all
	st.shard.mu.Lock()
	delete(st.shard.open, st.id)
	st.shard.mu.Unlock()
	for _, it := range st.items[st.head:] {
		if it.step == wire.Pause {
			all.s.grant(st.sources[it.source].token, it.pause, wire.Stop, 0)
		}
	}
	clear(st.items)
	clear(st.sources)
	*st = stream{bell: st.bell, items: st.items[:0], sources: st.sources[:0]}
	all.pool.Put(st)
}

// next waits for the next response, and reports false at the end of the stream.
func (st *stream) next(l wait.Limit, into *item) (bool, error) {
	for {
		st.shard.mu.Lock()
		if st.head == len(st.items) {
			over, err := st.over, st.err
			st.shard.mu.Unlock()
			if over {
				return false, err
			}
			if err := l.For(st.bell); err != nil {
				return false, err
			}
			continue
		}
		*into, st.items[st.head] = st.items[st.head], item{}
		if st.head++; st.head == len(st.items) || st.head >= 2*window {
			st.items, st.head = st.items[:copy(st.items, st.items[st.head:])], 0
		}
		src := &st.sources[into.source]
		src.unread -= into.credit
		token, room := src.token, window-src.unread
		st.shard.mu.Unlock()

		if into.step != wire.Pause {
			return true, nil
		}
		st.shard.all.s.grant(token, into.pause, wire.Resume, room)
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
		st.fail(err)
	}
}

func (st *stream) fail(err error) {
	if !st.over {
		st.over, st.err = true, err
		st.bell.Ring()
	}
}

func (ss *streams) sweep() {
	r, now, waiting := ss.s.roster, time.Now(), false
	for i := range ss.shards {
		sh := &ss.shards[i]
		sh.mu.Lock()
		var v *roster.View
		if len(sh.open) > 0 {
			v = r.View() // under the lock, so that it is no older than any stream's
		}
		for _, st := range sh.open {
			if st.age++; st.age > 1 {
				st.sweep(v, r.SaidGoodbye, now)
				waiting = true
			}
		}
		sh.mu.Unlock()
	}
	if waiting {
		r.Hurry()
	}
}

// close ends every stream with ErrClosed, and refuses new ones.
func (ss *streams) close() {
	ss.stop()
	ss.sweeping.Wait()
	for i := range ss.shards {
		sh := &ss.shards[i]
		sh.mu.Lock()
		for _, st := range sh.open {
			st.fail(ErrClosed)
		}
		sh.open = nil
		sh.mu.Unlock()
	}
}
