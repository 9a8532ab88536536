// Package ledger keeps the replicas of a service from running an envelope twice.
//
// A replica holds the numbers of the envelopes that it has received, and records
// those that it has finished. The replicas tell each other what they have finished.
// A delivery that may be a second copy is doubtful, and must claim its numbers from
// every live replica: what is finished is dropped, what another holds waits, and
// the rest runs. Other deliveries cost no message.
//
// The record is bounded. Forgetting can repeat an envelope, and never loses one.
//
// The rules (book and claim) have no I/O, lock or clock of their own. Ledger applies
// them under its one lock, and does the I/O after unlocking.
package ledger

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// tick is how often a Ledger looks at its claims.
	tick = 50 * time.Millisecond
	// The pause between two reports is reportPerSibling times the number of siblings,
	// so that a replica sends them at a steady rate however many there are.
	reportPerSibling, minReport = 25 * time.Millisecond, 250 * time.Millisecond
	// rangeSize is the most that a range takes in a control, with its sequence.
	rangeSize = 32
)

// Roster is what a Ledger needs to know of the other replicas.
type Roster interface {
	View() *roster.View
	PollSoon()
}

// Outbox is what a Ledger needs to reach them.
type Outbox interface {
	Notify(kind wire.Kind, instance uint64, e *wire.Envelope)
}

// Config describes the replica that a Ledger belongs to.
type Config struct {
	Self       names.Instance
	Roster     Roster
	MaxMessage func() int
	Outbox     Outbox
}

// A Claimant is a doubtful delivery. Its methods must not block.
type Claimant interface {
	// Waiting says that another copy is running. It may come after Won.
	Waiting()
	// Won ends the claim. The replica now holds the numbers, which are those of the
	// claim that no replica has finished.
	Won(numbers.Set)
}

// A Ledger is one replica's record of its service's envelopes.
type Ledger struct {
	Config

	mu        sync.Mutex
	book      *book[Claimant]
	view      uint64 // the Serial of the view from which the book has its siblings
	receiving bool   // the replica has had a unicast subscription
	greetAt   time.Time
	reportAt  time.Time
	timer     *time.Timer // nil unless it is running
	closed    bool
}

// New returns an empty Ledger. Close it when the instance stops.
func New(config Config) *Ledger {
	return &Ledger{Config: config, book: newBook[Claimant](config.Self.Token)}
}

// lock locks mu, and brings the book's siblings up to date.
func (l *Ledger) lock() {
	view, maxMessage := l.Roster.View(), l.MaxMessage()
	l.mu.Lock()
	if view.Serial <= l.view {
		return
	}
	var tokens []uint64
	for _, m := range view.Siblings(l.Self.Name, l.Self.Token) {
		if !m.Outdated() {
			tokens = append(tokens, m.Token)
		}
	}
	l.view, l.book.room = view.Serial, min(max((maxMessage-2*wire.Headroom)/rangeSize, 1), maxContested)
	unsynced := l.book.unsynced
	if l.book.setSiblings(tokens); l.book.unsynced > unsynced {
		l.greetAt = time.Time{}
	}
}

// unlock releases mu, and then does what the book has asked for.
func (l *Ledger) unlock() {
	b := l.book
	greeting := l.receiving && b.unsynced > 0
	if greeting && time.Now().After(l.greetAt) {
		l.greetAt = time.Now().Add(askAgainAfter)
		b.greet()
	}
	if l.timer == nil && !l.closed && (greeting || len(b.claims)+len(b.unreported) > 0) {
		l.timer = time.AfterFunc(tick, l.tick)
	}
	todo := b.effects
	b.effects = effects[Claimant]{}
	l.mu.Unlock()

	for _, m := range todo.messages {
		l.Outbox.Notify(wire.Ledger, m.to, &wire.Envelope{Payload: m.Record()})
	}
	for _, o := range todo.outcomes {
		if o.waiting {
			o.to.Waiting()
		} else {
			o.to.Won(o.won)
		}
	}
}

func (l *Ledger) tick() {
	now := time.Now()
	l.lock()
	l.timer = nil
	l.book.advanceAll(now)
	if now.After(l.reportAt) {
		l.reportAt = now.Add(max(minReport, time.Duration(len(l.book.siblings))*reportPerSibling))
		l.book.report()
	}
	asking := len(l.book.byRound) > 0
	l.unlock()
	if asking {
		l.Roster.PollSoon() // a sibling may have died
	}
}

// Prepare says that deliveries are about to begin.
func (l *Ledger) Prepare() {
	l.lock()
	defer l.unlock()
	l.receiving = true
}

// Take holds the numbers of a delivery that is not doubtful in itself. It reports
// false if they need a Claim after all.
func (l *Ledger) Take(list numbers.List) bool {
	l.lock()
	defer l.unlock()
	return l.book.take(list)
}

// IsFinished reports whether some replica is known to have finished all the numbers.
func (l *Ledger) IsFinished(list numbers.List) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.book.finished.Of(list.Sequence).Covers(list.Set)
}

// Claim starts to claim the numbers of a doubtful delivery. It may call the
// claimant before it returns.
func (l *Ledger) Claim(c Claimant, list numbers.List) {
	l.lock()
	defer l.unlock()
	l.book.claim(c, list, time.Now())
}

// Unopposed returns the numbers of a claim that wait only because a replica holds
// others of the same claim.
func (l *Ledger) Unopposed(c Claimant) numbers.Set {
	l.lock()
	defer l.unlock()
	return l.book.unopposed(c)
}

// Withdraw ends a claim, and returns its numbers that are not finished. It reports
// false if the claimant has been or is being told that it has won.
func (l *Ledger) Withdraw(c Claimant) (unfinished numbers.Set, ok bool) {
	l.lock()
	defer l.unlock()
	return l.book.withdraw(c)
}

// Finish records that held numbers need never run again.
func (l *Ledger) Finish(list numbers.List) {
	l.lock()
	defer l.unlock()
	l.book.finish(list)
}

// FinishQuietly is Finish for what nsqd would not deliver again after a crash. It costs
// no message.
func (l *Ledger) FinishQuietly(list numbers.List) {
	l.lock()
	defer l.unlock()
	l.book.finishQuietly(list)
}

// Release gives up held numbers, which some replica has yet to run.
func (l *Ledger) Release(list numbers.List) {
	l.lock()
	defer l.unlock()
	l.book.release(list)
}

// Receive takes a bundle of controls from another replica.
func (l *Ledger) Receive(b wire.Bundle) error {
	now := time.Now()
	l.lock()
	defer l.unlock()
	for _, record := range b.Records {
		var e wire.Envelope
		var c wire.Control
		if err := e.Decode(record); err != nil {
			return err
		}
		if err := c.Decode(e.Payload); err != nil {
			return err
		}
		l.book.receive(b.Token, &c, now)
	}
	return nil
}

// Export returns bundles for Receive with all that is known to be finished. It returns
// none while another replica stays, since that one knows.
func (l *Ledger) Export() (bodies [][]byte) {
	if slices.ContainsFunc(l.Roster.View().Siblings(l.Self.Name, l.Self.Token), func(m *roster.Member) bool { return !m.Leaving }) {
		return nil
	}
	l.lock()
	defer l.unlock()
	for _, lists := range l.book.pack(l.book.finished.All()) {
		e := wire.Envelope{Payload: (&wire.Control{Verb: wire.Finished, Numbers: lists}).Record()}
		bodies = append(bodies, wire.Bundle{Header: wire.Header{Kind: wire.Ledger, Token: l.Self.Token}, Records: [][]byte{e.Record()}}.Encode())
	}
	return bodies
}

// Close tells the siblings all that this replica knows to be finished. The Ledger still
// answers them afterwards.
func (l *Ledger) Close() {
	l.lock()
	defer l.unlock()
	l.book.reportAll(slices.Collect(maps.Keys(l.book.siblings))...)
	if l.closed, l.receiving = true, false; l.timer != nil {
		l.timer.Stop()
	}
}
