// Package roster knows which instances are alive, what each consumes, and
// through which nsqd each can be reached.
//
// Every instance holds an ephemeral channel on one topic, on every nsqd. nsqd
// removes it when the process dies or misses two heartbeats, so the topic's
// channel list says who is there, and instances need not send heartbeats to
// each other. On each nsqd that it attaches to, an instance reads that list,
// sends its profile in a note and waits for everyone's answer: this is the
// handshake. Each later change is sent and answered in the same way. One such
// note with its answers is a round.
//
// The rules (table, round and choose) have no I/O, lock or clock of their own.
// Roster applies them under its one lock, and does the I/O after unlocking.
package roster

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// Lease is how long an instance waits for a silent peer. A peer that has not
	// heard from nsqd for that long has lost its lease, and repeats the handshake
	// before it publishes again.
	Lease     = 3 * time.Second
	heartbeat = time.Second
	// maxInFlight is the RDY count of the roster's subscription. It is small so
	// that, when hundreds of instances start at once, their notes wait in nsqd and
	// do not delay its heartbeats.
	maxInFlight = 4
)

// Config describes the instance that a Roster belongs to.
type Config struct {
	Cluster  *broker.Cluster
	Space    names.Space
	Token    uint64
	Name, ID string
	OneCopy  bool // as in wire.Profile
	Logger   *slog.Logger
	// CacheUsed is called when another replica says that it holds the cache.
	// It must not block.
	CacheUsed func()
	// NodesHeard is called with each note of a peer, which says what nsqd that peer
	// counts, before the note can end a handshake. It must not block.
	NodesHeard func(from *wire.Header, note *wire.Note)
}

// A Roster is one instance's knowledge of the colony.
type Roster struct {
	// PauseNews fires when another replica has announced a pause or a resume.
	PauseNews wait.Wakeup

	changed wait.Signal // fires when an attachment opens, syncs or ends
	config  Config
	topic   string
	header  wire.Header
	sub     *broker.Subscription
	pollNow wait.Wakeup
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	view     atomic.Pointer[View]          // nil when out of date
	synced   atomic.Pointer[[]*attachment] // those that finished the handshake; replaced under mu
	lastPoll atomic.Pointer[time.Time]

	// mu guards the fields below, and is never held together with another lock.
	// Of the broker, its holder calls only getters that read one atomic value.
	// Notes, logs, signals and callbacks wait until it is released.
	mu          sync.Mutex
	table       *table[*broker.Node]
	attachments map[*broker.Node]*attachment
	rounds      map[*round[*broker.Node]]struct{}
	seq         uint64
	detached    time.Time // when an attachment last ended
}

// New returns a Roster that follows the cluster once that is started.
func New(config Config) *Roster {
	r := &Roster{
		PauseNews:   wait.NewWakeup(),
		config:      config,
		topic:       config.Space.Roster(),
		header:      wire.Header{Kind: wire.Roster, Token: config.Token, Name: config.Name, ID: config.ID},
		pollNow:     wait.NewWakeup(),
		table:       newTable[*broker.Node](),
		attachments: map[*broker.Node]*attachment{},
		rounds:      map[*round[*broker.Node]]struct{}{},
	}
	r.ctx, r.stop = context.WithCancel(context.Background())
	r.synced.Store(new([]*attachment))
	r.lastPoll.Store(new(time.Now()))
	r.table.updateProfile(&r.header, wire.Profile{Born: time.Now().UnixNano(), Format: wire.Version, Version: 1, OneCopy: config.OneCopy}, time.Now())
	r.sub = config.Cluster.Subscribe(broker.Feed{
		Topic: r.topic, Channel: names.Own(config.Name, config.Token),
		Ready: maxInFlight, Heartbeat: heartbeat, Essential: true,
		Receive: func(link *broker.Link, m *nsq.Message) {
			if b, err := wire.Decode(m.Body); err == nil {
				r.Receive(link.Node, b)
			}
			m.Finish()
		},
	})
	r.running.Go(r.followNodes)
	r.running.Go(r.pollLoop)
	r.running.Go(r.reap)
	return r
}

// View returns the present state of the roster.
func (r *Roster) View() *View {
	if v := r.view.Load(); v != nil {
		return v
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.viewLocked()
}

func (r *Roster) viewLocked() *View {
	if r.view.Load() == nil {
		r.view.Store(r.table.view(r.config.Token))
	}
	return r.view.Load()
}

// SaidGoodbye is [View.SaidGoodbye] of the present view.
func (r *Roster) SaidGoodbye(token uint64) bool { return r.View().SaidGoodbye(token) }

// Update changes this instance's profile and sends it to every peer. It returns
// when all have answered, when none has for a Lease, or when ctx ends.
//
// change is given a copy of the profile, and must do nothing but modify it: if a
// concurrent Update finishes first, change is called again with the new profile.
func (r *Roster) Update(ctx context.Context, change func(*wire.Profile)) error {
	for {
		p := r.profile()
		p.Subs, p.Announces = slices.Clone(p.Subs), slices.Clone(p.Announces)
		change(&p)
		p.Version++
		if err := r.checkSize(p); err != nil {
			return err
		}
		if rd, notes := r.setProfile(p); rd != nil {
			r.send(notes...)
			r.finishRound(ctx, rd)
			return nil
		}
	}
}

// setProfile stores p and starts the round that announces it. It returns nil if
// another Update has already used p's Version.
func (r *Roster) setProfile(p wire.Profile) (*round[*broker.Node], []outgoing) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if p.Version <= r.profileLocked().Version {
		return nil, nil
	}
	r.table.updateProfile(&r.header, p, time.Now())
	r.view.Store(nil)
	peers := map[uint64]bool{}
	for token, m := range r.table.members {
		peers[token] = !m.Gone && len(r.attachments) > 0
	}
	return r.startRoundLocked(nil, peers)
}

// profile returns this instance's profile. The caller must not change its slices.
func (r *Roster) profile() wire.Profile {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.profileLocked()
}

func (r *Roster) profileLocked() wire.Profile { return r.table.members[r.config.Token].Profile }

// checkSize fails if a note with the profile would be too large for some nsqd.
func (r *Roster) checkSize(p wire.Profile) error {
	note := wire.Note{Profile: p, NodeIDs: make([]uint64, len(r.config.Cluster.Nodes()))}
	size, limit := len(note.Append(r.header.Begin(nil))), r.config.Cluster.MaxMessage()-40 // leaves room for the counters to grow
	if limit > 0 && size > limit {
		return fmt.Errorf("%w: the names of this instance and its content types take %d bytes, and nsqd's --max-msg-size allows %d",
			broker.ErrTooLarge, size, limit)
	}
	return nil
}

// Close stops the roster, and tells the peers that this instance has left. It does not if
// the limit has been reached already. A goodbye makes them expect nothing more, and the
// instance has then had no time to publish its last replies.
func (r *Roster) Close(l wait.Limit) {
	r.stop()
	r.running.Wait()
	r.mu.Lock()
	r.seq++
	goodbye := wire.Note{Profile: r.profileLocked(), Seq: r.seq}
	r.synced.Store(new([]*attachment))
	r.mu.Unlock()
	r.changed.Broadcast()

	goodbye.Leaving, goodbye.Gone = true, true
	goodbye.Version++
	body := wire.Seal(goodbye.Append(r.header.Begin(nil)))
	var publishes sync.WaitGroup
	for _, n := range r.config.Cluster.Nodes() {
		if n.Attachment() != 0 && !n.Stalled(time.Now()) && l.Err() == nil {
			// If the goodbye is lost, the peers treat this instance as crashed.
			publishes.Go(func() { _, _ = n.Publish(l, r.topic, broker.Message{Body: body}) })
		}
	}
	publishes.Wait()
	r.sub.Close(l)
}

// reap periodically deletes the topics and channels that dead instances left in
// NSQ. Only the oldest instance does so.
func (r *Roster) reap() {
	for reaper := (broker.Reaper{Cluster: r.config.Cluster}); wait.Sleep(r.ctx, broker.ReapInterval, nil); {
		if r.View().IsOldest(r.config.Token) {
			reaper.Reap(r.ctx)
		}
	}
}
