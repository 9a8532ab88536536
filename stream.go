package colony

import (
	"context"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A stream collects the responses to one request at a time, for one reader.
type stream struct {
	all    *streams
	wakeup wait.Wakeup // wakes the reader of a Call or Gather

	mu sync.Mutex
	id uint64
	exchange
	// Room for the usual case, next to the rest.
	firstSource [1]source
	firstItem   [1]item
}

// An exchange is what a stream knows of its present request.
type exchange struct {
	open      bool
	over      bool   // nothing more will be added
	swept     bool   // it has lived through a sweep
	ofRequest bool   // not of a Call or Gather, and so without a deadline
	head      int    // the first unread item
	items     []item // in the order in which they are to be read
	sources   []source
	channel   *channel // of a Request
	err       error    // what the reader gets after the items

	contentType, messageID string
	deadline               time.Time
}

// add puts a reply in its place. It reports false for one that came before.
func (st *stream) add(seq uint64, it *item) bool {
	src := &st.sources[it.source]
	switch {
	case seq < src.next:
		return false
	case seq > src.next:
		if src.early == nil {
			src.early = map[uint64]item{}
		}
		src.early[seq] = *it
		return true
	}
	st.accept(src, it)
	for later, ok := src.early[src.next]; ok; later, ok = src.early[src.next] {
		delete(src.early, src.next)
		st.accept(src, &later)
	}
	st.wake()
	return true
}

func (st *stream) accept(src *source, it *item) {
	src.next++
	src.gapSince = 0
	src.unread += int(it.credit)
	if it.step != wire.Done {
		st.items = append(st.items, *it)
	}
	if it.step != wire.Pause && (it.step != wire.More || src.endless && !st.ofRequest) {
		st.finish(src)
	}
}

// end adds nothing more, and has err follow what is unread.
func (st *stream) end(err error) {
	if !st.over {
		st.over, st.err = true, err
		st.wake()
	}
}

func (st *stream) wake() {
	if st.ofRequest {
		st.push()
	} else {
		st.wakeup.Send()
	}
}

// pop takes the next unread item. Getting to a Pause, which is worthless, gives
// its sender new credit.
func (st *stream) pop(into *Message) worth {
	it := st.items[st.head]
	st.items[st.head] = item{}
	st.head++
	if st.head == len(st.items) || st.head >= 2*window {
		st.items, st.head = st.items[:copy(st.items, st.items[st.head:])], 0
	}
	src := &st.sources[it.source]
	src.unread -= int(it.credit)
	if it.step == wire.Pause {
		st.all.s.grant(src.token, it.rare.pause, wire.Resume, window-src.unread)
	} else {
		st.message(&it, into)
	}
	return it.worth
}

// discard drops what is unread, and tells paused responders to stop.
func (st *stream) discard() {
	for i := st.head; i < len(st.items); i++ {
		if it := &st.items[i]; it.step == wire.Pause {
			st.all.s.grant(it.from.Token, it.rare.pause, wire.Stop, 0)
		}
	}
	clear(st.items)
	st.items, st.head, st.over = st.items[:0], 0, true
}

// sweep ends what has run out of time, or will never finish.
func (st *stream) sweep(now time.Time) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if !st.open || st.over {
		return
	}
	if st.swept {
		st.checkSources(st.all.s.roster, now)
	}
	st.swept = true
	if st.ofRequest {
		st.checkSilence(st.all.s.timeout.Duration, now)
	} else if !st.deadline.IsZero() && now.After(st.deadline) {
		st.end(context.DeadlineExceeded)
	}
}

// next waits for the next response, and reports false at the end of the stream.
func (st *stream) next(ctx context.Context, into *Message) (w worth, more bool, err error) {
	for {
		st.mu.Lock()
		for st.head < len(st.items) {
			if w = st.pop(into); w != worthless {
				st.mu.Unlock()
				return w, true, nil
			}
		}
		over, err := st.over, st.err
		st.mu.Unlock()
		if over {
			return worthless, false, err
		}
		if err := wait.On(ctx).For(st.wakeup); err != nil {
			return worthless, false, err
		}
	}
}
