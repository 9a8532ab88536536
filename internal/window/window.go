// Package window gets bundles from one live instance to another exactly once,
// whatever becomes of the ephemeral queues and the connections between them. It
// serves multicast and direct messages, responses, and what replicas tell each other.
//
// The sender keeps each bundle until every instance that it was for has
// acknowledged it, and sends what stays unacknowledged again, to that instance's
// inbox. A receiver acknowledges what it holds in its process, drops repeats, and
// says when it has no room for more of a content type.
//
// The rules (sender and recipient) have no I/O, lock or clock of their own. Window
// applies them under its one lock, and does the I/O after unlocking.
package window

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// tick is how often a Window acknowledges, and looks for what is overdue.
const tick = 200 * time.Millisecond

// Roster is what a Window needs to know and to reach the other instances.
type Roster interface {
	View() *roster.View
	Err() error
	PollSoon()
	Post(token uint64, turn int, bodies ...[]byte)
}

// Config describes the instance that a Window belongs to.
type Config struct {
	Self       names.Instance
	Roster     Roster
	MaxMessage func() int
	Logger     *slog.Logger
	// Dropped counts messages for telemetry.
	Dropped func(contentType string, n int)
}

// A Window is one instance's end of all its acknowledged sequences.
type Window struct {
	Config
	changed wait.Signal  // fires when senders may go on, and at each answer to a Closing
	turn    atomic.Int32 // spreads the controls over the nodes

	mu        sync.Mutex
	sequences map[uint64]*Sequence // those that have a receiver
	recipient recipient
	closing   map[uint64]bool // the instances that have been told Flushed
	unflushed map[uint64]bool // those from which Collect has yet to hear it
	awaiting  bool            // Close waits for acknowledgements
	timer     *time.Timer     // nil unless it is running
	closed    bool
}

// New returns a Window. Close it when the instance stops.
func New(config Config) *Window {
	return &Window{Config: config, sequences: map[uint64]*Sequence{}, recipient: newRecipient(), closing: map[uint64]bool{}}
}

// schedule makes sure that a tick will come. The caller holds mu.
func (w *Window) schedule() {
	if w.timer == nil && !w.closed {
		w.timer = time.AfterFunc(tick, w.tick)
	}
}

// tick acknowledges what has arrived and sends again what is overdue.
func (w *Window) tick() {
	w.acknowledge(func(*receipt) bool { return true })
	w.resend()

	view := w.Roster.View()
	w.mu.Lock()
	defer w.mu.Unlock()
	for token := range w.closing {
		if !view.Knows(token) {
			delete(w.closing, token)
		}
	}
	if w.timer = nil; len(w.sequences)+len(w.recipient.receipts)+len(w.closing) > 0 {
		w.schedule()
	}
}

// Receive takes a bundle of controls from the instance's inbox.
func (w *Window) Receive(b wire.Bundle) error {
	for _, record := range b.Records {
		var c wire.Control
		if err := c.Decode(record); err != nil {
			return err
		}
		switch c.Verb {
		case wire.Received:
			w.acknowledged(b.Token, &c)
		case wire.Missed:
			w.missed(&b.Header, &c)
		case wire.Closing:
			w.answerClosing(b.Token)
		case wire.Flushed:
			w.flushed(b.Token)
		}
	}
	return nil
}

// post sends controls to an instance, in as few bundles as fit. They may be lost,
// and each is sent again if it matters.
func (w *Window) post(to uint64, controls ...wire.Control) {
	var bodies [][]byte
	b, size := wire.Bundle{Header: wire.Header{Kind: wire.Window, Token: w.Self.Token, Name: w.Self.Name, ID: w.Self.ID}}, 0
	room := w.MaxMessage() - wire.Headroom - len(b.Name) - len(b.ID)
	for _, c := range controls {
		record := c.Record()
		if size += len(record) + 4; size > room && len(b.Records) > 0 {
			bodies, b.Records, size = append(bodies, b.Encode()), nil, len(record)+4
		}
		b.Records = append(b.Records, record)
	}
	w.Roster.Post(to, w.nextTurn(), append(bodies, b.Encode())...)
}

func (w *Window) nextTurn() int { return int(uint16(w.turn.Add(1))) }

// describe names an instance for an error or a log.
func describe(view *roster.View, token uint64) string {
	if m := view.Recall(token); m != nil {
		return names.Describe(m.Name, m.ID)
	}
	return "an instance that has left"
}
