// Package roster knows which instances are alive, what each consumes, and
// through which nsqd each can be reached.
//
// Every instance holds an ephemeral channel on one topic, on every nsqd. nsqd
// removes it when the process dies or misses two heartbeats, so the topic's
// channel list says who is there, and instances need not send heartbeats to
// each other. On each nsqd that it attaches to, an instance reads that list,
// introduces itself and waits for everyone's answer. Each later change is
// announced and answered in the same way.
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
	// Lease is the longest wait for a silent peer. By then the peer has missed
	// enough heartbeats to distrust its roster, and syncs before it sends.
	Lease     = 3 * time.Second
	heartbeat = time.Second
	maxSkew   = time.Second
	// maxInFlight is the RDY count. It is small so that, when hundreds start at once,
	// the work waits in nsqd and does not crowd out the heartbeats.
	maxInFlight = 4
)

// Config describes the instance that a Roster belongs to.
type Config struct {
	Cluster  *broker.Cluster
	Space    names.Space
	Token    uint64
	Name, ID string
	Logger   *slog.Logger
	// CacheUsed is called when another replica says that it holds the cache.
	// It must not block.
	CacheUsed func()
	// ClusterSizeHeard is called with the number of nsqd that a peer knows of.
	// It must not block.
	ClusterSizeHeard func(int)
}

// A Roster is one instance's knowledge of the colony.
type Roster struct {
	changed wait.Signal // fires when a path opens, syncs or closes
	config  Config
	topic   string
	header  wire.Header
	sub     *broker.Subscription
	pollNow wait.Wakeup
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	view     atomic.Pointer[View]          // nil when out of date
	synced   atomic.Pointer[[]*attachment] // replaced under mu
	lastPoll atomic.Pointer[time.Time]

	mu          sync.Mutex
	table       *table[*broker.Node]
	attachments map[*broker.Node]*attachment
	rounds      map[*round]struct{}
	seq         uint64
}

// New returns a Roster that follows the cluster once that is started.
func New(config Config) *Roster {
	r := &Roster{
		config:      config,
		topic:       config.Space.Roster(),
		header:      wire.Header{Kind: wire.Roster, Token: config.Token, Name: config.Name, ID: config.ID},
		pollNow:     wait.NewWakeup(),
		table:       newTable[*broker.Node](),
		attachments: map[*broker.Node]*attachment{},
		rounds:      map[*round]struct{}{},
	}
	r.ctx, r.stop = context.WithCancel(context.Background())
	r.synced.Store(new([]*attachment))
	r.lastPoll.Store(new(time.Now()))
	r.table.updateProfile(&r.header, wire.Profile{Born: time.Now().UnixNano(), Version: 1}, time.Now())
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
		r.view.Store(r.table.view())
	}
	return r.view.Load()
}

// SaidGoodbye reports whether an instance has lately left in good order.
func (r *Roster) SaidGoodbye(token uint64) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, left := r.table.tombstones[token]
	return left
}

// Update changes this instance's profile and tells everyone. It returns when
// each has answered or has been silent for a Lease, or when ctx ends.
func (r *Roster) Update(ctx context.Context, change func(*wire.Profile)) error {
	r.mu.Lock()
	p := r.self().Profile
	p.Subs, p.Announces = slices.Clone(p.Subs), slices.Clone(p.Announces)
	change(&p)
	p.Version++
	if err := r.checkSize(p); err != nil {
		r.mu.Unlock()
		return err
	}
	r.table.updateProfile(&r.header, p, time.Now())
	r.view.Store(nil)
	waiting := map[uint64]bool{}
	for token, m := range r.table.members {
		waiting[token] = !m.Gone && len(r.attachments) > 0
	}
	round := r.ask(nil, waiting)
	r.mu.Unlock()
	r.await(ctx, round)
	return nil
}

func (r *Roster) checkSize(p wire.Profile) error {
	note := wire.Note{Profile: p}
	size, limit := len(note.Append(r.header.Begin(nil))), r.config.Cluster.MaxMessage()-32 // room for its counters
	if limit > 0 && size > limit {
		return fmt.Errorf("%w: the names of this instance and its content types take %d bytes, and nsqd's --max-msg-size allows %d",
			broker.ErrTooLarge, size, limit)
	}
	return nil
}

// Close says goodbye and stops.
func (r *Roster) Close(l wait.Limit) {
	r.stop()
	r.running.Wait()
	r.mu.Lock()
	p := r.self().Profile
	p.Leaving, p.Gone = true, true
	p.Version++
	r.seq++
	body := wire.Seal((&wire.Note{Profile: p, Seq: r.seq}).Append(r.header.Begin(nil)))
	r.synced.Store(new([]*attachment))
	r.mu.Unlock()
	r.changed.Broadcast()

	var publishes sync.WaitGroup
	for _, n := range r.config.Cluster.Nodes() {
		if n.Attachment() != 0 && !n.Stalled(time.Now()) {
			publishes.Go(func() { _, _ = n.Publish(l, r.topic, broker.Message{Body: body}) }) // unheard, it looks like a crash
		}
	}
	publishes.Wait()
	r.sub.Close(l)
}

// Receive takes a roster bundle that came through a node.
func (r *Roster) Receive(node *broker.Node, b wire.Bundle) {
	var note wire.Note
	if b.Kind != wire.Roster || b.Token == r.config.Token || len(b.Records) != 1 || note.Decode(b.Records[0]) != nil {
		return
	}
	r.config.ClusterSizeHeard(note.Nodes)
	now := time.Now()
	r.mu.Lock()
	if r.table.updateProfile(&b.Header, note.Profile, now) {
		r.view.Store(nil)
	}
	r.table.updatePresence(b.Token, node, &note, now)
	r.answered(b.Token, node, &note, now)
	// A change comes through every node under one Seq, and needs one answer.
	if m := r.table.members[b.Token]; note.Ask && m != nil && m.answered != note.Seq && r.ctx.Err() == nil {
		m.answered = note.Seq
		r.tell(node, names.Inbox(b.Token), wire.Note{Answers: note.Seq})
	}
	r.mu.Unlock()

	switch {
	case note.Alarm:
		r.pollNow.Send()
	case note.Gone:
		time.AfterFunc(removalDelay, func() { r.expire(false) })
	case note.Cache && b.Name == r.config.Name:
		r.config.CacheUsed()
	}
}

// tell sends this instance's profile to a topic on one node. The caller holds mu.
func (r *Roster) tell(node *broker.Node, topic string, note wire.Note) {
	if note.Seq == 0 {
		r.seq++
		note.Seq = r.seq
	}
	note.Profile, note.Ready, note.Clock = r.self().Profile, node.Attachment() != 0, time.Now().UnixNano()
	note.Nodes = r.config.Cluster.Size()
	node.Post(topic, wire.Seal(note.Append(r.header.Begin(nil))))
}

func (r *Roster) self() *Member { return r.table.members[r.config.Token].Member }

// reap has the oldest instance clear away what dead ones left in NSQ.
func (r *Roster) reap() {
	for reaper := (broker.Reaper{Cluster: r.config.Cluster}); wait.Sleep(r.ctx, broker.ReapInterval, nil); {
		if r.View().IsOldest(r.config.Token) {
			reaper.Reap(r.ctx)
		}
	}
}
