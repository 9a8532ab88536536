package window

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

const (
	senderToken, sequenceID = 100, 7
	// Each bundle of a history has this many envelopes.
	perBundle = 3
	forever   = 1 << 30
)

// Every body is a piece of zeros that starts at its bundle's index. Its capacity
// therefore identifies it, and megabytes cost nothing.
var zeros = make([]byte, 40<<20)

func bodyOf(index, size int) []byte { return zeros[index : index+size] }
func indexOf(body []byte) int       { return len(zeros) - cap(body) }

func rangeOf(index int) numbers.Range {
	return numbers.Range{First: uint64(1 + index*perBundle), End: uint64(1 + (index+1)*perBundle)}
}

// A history is one sender and some peers on a bad network. It advances by ticks,
// and calls sender and recipient as Window does.
type history struct {
	t    *testing.T
	seed uint64
	rng  *rand.Rand
	step int

	sender  sender
	offsets []int // for each bundle and the next, the size of all before it
	peers   []*peer
	network [4][]packet // by the step of arrival

	loss, repetition float64
	maxBody          int
	seen             map[string]int // how often each situation arose, in all histories
}

// A peer is a receiving instance. Its times are steps.
type peer struct {
	token     uint64
	recipient recipient
	credit    Credit

	wakes    int // until then it does nothing, and what is sent to it is lost
	dropsOut int // from then until it wakes, it is not in the roster
	goodbye  bool
	drains   int // until then its handler finishes nothing
	troubled bool

	expectation
}

// A packet is a body or a Missed on its way to a peer, or a Received on its way back.
type packet struct {
	peer    *peer
	body    []byte
	control *wire.Control
}

func (h *history) now() time.Time { return epoch.Add(time.Duration(h.step) * tick) }

func (h *history) check(ok bool, rule string) {
	if !ok {
		require.Fail(h.t, rule, "seed %d, step %d", h.seed, h.step)
	}
}

func (h *history) presence(token uint64) presence {
	switch p := h.peers[token-1]; {
	case h.step < p.dropsOut || h.step >= p.wakes:
		return live
	case p.goodbye:
		return left
	}
	return absent
}

func (h *history) join() {
	h.peers = append(h.peers, &peer{token: uint64(len(h.peers) + 1), recipient: newRecipient()})
}

// disturb starts a fault in one peer, or adds a peer.
func (h *history) disturb() {
	p, kind := h.peers[h.rng.IntN(len(h.peers))], h.rng.IntN(9)
	switch {
	case kind == 0:
		h.join()
	case kind <= 2: // Its handler stalls, and other senders use up most of its credit.
		p.drains = h.step + h.rng.IntN(40)
		p.credit.Use(h.rng.IntN(2 * MaxHeld))
	case h.step <= p.wakes:
	case kind == 3: // It freezes, and stays in the roster.
		p.wakes, p.dropsOut, p.troubled = h.step+h.rng.IntN(50), forever, true
	case kind == 4: // It dies or says goodbye.
		p.wakes, p.dropsOut, p.troubled = forever, h.step+h.rng.IntN(25), true
		p.goodbye = h.rng.IntN(2) == 0
	default: // It is absent, briefly or for about as long as anything is kept.
		p.dropsOut, p.troubled = h.step+h.rng.IntN(20), true
		p.wakes = p.dropsOut + h.rng.IntN(20) + h.rng.IntN(4)/3*(int(maxAbsence/tick)-10)
	}
}

// transmit loses, repeats and delays packets.
func (h *history) transmit(p packet) {
	for more := h.rng.Float64() >= h.loss; more; more = h.rng.Float64() < h.repetition {
		at := (h.step + 1 + h.rng.IntN(len(h.network)-1)) % len(h.network)
		h.network[at] = append(h.network[at], p)
	}
}

func (h *history) publish() {
	index := len(h.offsets) - 1
	body := bodyOf(index, 1+h.rng.IntN(h.maxBody))
	h.offsets = append(h.offsets, h.offsets[index]+len(body)+overhead)
	var to []target
	for _, p := range h.peers {
		if presence := h.presence(p.token); presence != left {
			to = append(to, target{p.token, presence})
			h.expectSent(p, index)
			h.transmit(packet{peer: p, body: body})
		}
	}
	h.sender.keep(rangeOf(index), body, to, h.now())
	h.checkKept()
}

func (h *history) deliver(pk packet) {
	switch p, c := pk.peer, pk.control; {
	case c != nil && c.Verb == wire.Received:
		h.sender.acknowledge(p.token, c.Numbers[0].Set, c.Busy, h.now())
		h.expectAcknowledged(p, c)
	case h.step < p.wakes:
	case c != nil:
		h.expectMissed(p, c.Numbers[0].Set, p.recipient.hold(c.Numbers[0]))
		p.recipient.arrived(senderToken, c.Numbers[0], 0, nil)
	case p.credit.Overdrawn():
		h.seen["refusal"]++
		p.recipient.arrived(senderToken, list(rangeOf(indexOf(pk.body))), 0, &p.credit)
	default:
		l := list(rangeOf(indexOf(pk.body)))
		if p.recipient.hold(l) > 0 {
			h.check(!p.got.Overlaps(l.Set) && !p.missed.Overlaps(l.Set), "a bundle is taken at most once")
			p.got.Add(l.Set...)
			p.credit.Use(len(pk.body))
		} else {
			h.seen["repeat"]++
		}
		if p.recipient.arrived(senderToken, l, len(pk.body), &p.credit) {
			h.acknowledge(p)
		}
	}
}

func (h *history) acknowledge(p *peer) {
	if len(p.recipient.receipts) > 0 {
		for _, c := range p.recipient.acknowledgements(everything)[senderToken] {
			h.transmit(packet{peer: p, control: &c})
		}
	}
}

// advance lets one tick pass, in which the sender tries to publish some bundles.
func (h *history) advance(bundles int) {
	h.step++
	for _, p := range h.peers {
		h.expectPresence(p)
	}
	for ; bundles > 0 && h.sender.blocker() == 0; bundles-- {
		h.publish()
	}
	arriving := &h.network[h.step%len(h.network)]
	h.rng.Shuffle(len(*arriving), func(i, j int) { (*arriving)[i], (*arriving)[j] = (*arriving)[j], (*arriving)[i] })
	for _, pk := range *arriving {
		h.deliver(pk)
	}
	*arriving = (*arriving)[:0]
	for _, p := range h.peers {
		if h.step >= p.wakes {
			if h.step >= p.drains {
				p.credit.used.Store(0)
			}
			h.acknowledge(p)
		}
	}
	h.resend()
	h.checkKept()
	h.checkBlocking()
}

func (h *history) resend() {
	resends, _ := h.sender.tick(h.now(), h.presence, true)
	// Neither the order of a map nor the jitter may matter, or a seed would not repeat.
	slices.SortFunc(resends, func(a, b resend) int { return cmp.Compare(a.to, b.to) })
	for _, r := range resends {
		p, rc := h.peers[r.to-1], h.sender.receivers[r.to]
		rc.resendAt = h.now().Add(min(tick<<min(rc.resends, 8), maxResendPause))
		for _, body := range r.bodies {
			h.check(p.unacknowledged.Contains(rangeOf(indexOf(body)).First), "only what is unacknowledged is sent again")
			h.transmit(packet{peer: p, body: body})
		}
		if len(r.missed) > 0 {
			for _, c := range inPieces(wire.Control{Verb: wire.Missed}, sequenceID, r.missed) {
				h.transmit(packet{peer: p, control: &c})
			}
		}
	}
}

// settled reports whether every fault is over and nothing remains to be done.
func (h *history) settled() bool {
	return !slices.ContainsFunc(h.network[:], func(due []packet) bool { return len(due) > 0 }) &&
		!slices.ContainsFunc(h.peers, func(p *peer) bool {
			if p.wakes == forever {
				return h.step < p.dropsOut
			}
			return h.step < p.wakes || len(p.recipient.receipts) > 0 || h.sender.receivers[p.token] != nil
		})
}

func (h *history) run() {
	h.loss, h.repetition = 0.1*float64(h.rng.IntN(4)), 0.1*float64(h.rng.IntN(3))
	h.maxBody = []int{100, 1 << 20, 6 << 20, 6 << 20}[h.rng.IntN(4)]
	for range 1 + h.rng.IntN(2) {
		h.join()
	}
	for range 10 + h.rng.IntN(50) {
		if h.rng.IntN(10) == 0 {
			h.disturb()
		}
		h.advance(h.rng.IntN(3))
	}
	for !h.settled() {
		h.check(h.step < 1000, "the history comes to rest")
		returning := slices.ContainsFunc(h.peers, func(p *peer) bool { return p.wakes == h.step+1 })
		if returning {
			h.advance(2)
		} else {
			h.advance(0)
		}
	}
	h.checkEnd()
}

func TestTheGuaranteesHoldThroughRandomHistories(t *testing.T) {
	histories, seen := uint64(10000), map[string]int{}
	if testing.Short() {
		histories = 1000
	}
	for seed := range histories {
		h := history{t: t, seed: seed, rng: rand.New(rand.NewPCG(seed, 0)), offsets: []int{0}, seen: seen}
		h.run()
	}
	t.Log(seen)
	for _, situation := range []string{"repeat", "refusal", "full", "behind", "silence", "overflow", "expiry", "missed", "repair"} {
		require.NotZero(t, seen[situation], "no history had this: %s", situation)
	}
}
