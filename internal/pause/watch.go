package pause

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// Together these are under the two seconds within which a pause takes effect.
	pollInterval, readTimeout = time.Second, 750 * time.Millisecond
	// While nothing is paused, only one poll in quietPolls reads the markers too.
	quietPolls = 10
)

// Config describes the instance that a Watcher belongs to.
type Config struct {
	Self    names.Instance
	Cluster *broker.Cluster
	Roster  *roster.Roster
	Logger  *slog.Logger
}

// A Watcher tells an instance's subscriptions whether they are paused.
//
// For each content type one replica leads: it polls the nodes, brings them up to date,
// and puts the epoch in its profile. The other replicas and all callers read it there.
// So a service costs each nsqd about one request a second, however many replicas it has.
type Watcher struct {
	Config
	store              *Store
	pollNow, announced wait.Wakeup
	ctx                context.Context
	stop               context.CancelFunc
	start              func() // starts the goroutines, once
	running            sync.WaitGroup

	mu      sync.Mutex
	watches []*Watch

	// These belong to the polling goroutine.
	polls int
	quiet []broker.Run // the nodes of the last full poll, if that found nothing to do
}

// A Watch follows the pauses of one subscription.
type Watch struct {
	watcher     *Watcher
	contentType string
	target      target
	onChange    func(paused bool)

	mu    sync.Mutex // orders the calls of onChange
	epoch atomic.Uint64
}

// NewWatcher returns a Watcher without watches. Close it after them.
func NewWatcher(config Config) *Watcher {
	w := &Watcher{
		Config: config, store: NewStore(config.Cluster, config.Self.Space, config.Self.Name),
		pollNow: wait.NewWakeup(), announced: wait.NewWakeup(),
	}
	w.ctx, w.stop = context.WithCancel(context.Background())
	w.start = sync.OnceFunc(func() {
		w.running.Go(w.lead)
		w.running.Go(w.follow)
	})
	return w
}

// Close waits for the goroutines.
func (w *Watcher) Close() {
	w.stop()
	w.running.Wait()
}

// Watch calls onChange whenever a content type is paused or resumed. If the type is paused
// now, the first call comes before Watch returns. onChange must not block.
func (w *Watcher) Watch(l wait.Limit, contentType string, shared bool, onChange func(paused bool)) *Watch {
	k := &Watch{watcher: w, contentType: contentType, target: w.store.target(contentType, shared), onChange: onChange}
	// A handler must not start only because every node is slow to say that it is paused.
	rs := w.read([]target{k.target}, true, readTimeout)
	for tries := 1; len(rs) == 0 && l.Err() == nil && wait.Sleep(w.ctx, pollInterval/10, nil); tries++ {
		rs = w.read([]target{k.target}, true, wait.Backoff(readTimeout, 4*readTimeout, tries))
	}
	k.advance(rs.latest(k.target, w.Roster.View().Epoch(w.Self.Name, contentType)))
	w.mu.Lock()
	w.watches = append(w.watches, k)
	w.mu.Unlock()
	if w.start(); k.Epoch().Paused() {
		w.pollNow.Send()
	}
	return k
}

// Epoch returns the latest epoch that the Watch knows.
func (k *Watch) Epoch() wire.Epoch { return wire.Epoch(k.epoch.Load()) }

// Close ends the Watch. onChange may still be called once more.
func (k *Watch) Close() {
	w := k.watcher
	w.mu.Lock()
	defer w.mu.Unlock()
	w.watches = slices.DeleteFunc(w.watches, func(other *Watch) bool { return other == k })
}

// advance takes an epoch, and reports whether that has paused or resumed the subscription.
func (k *Watch) advance(e wire.Epoch) (flipped bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	before := k.Epoch()
	if e <= before {
		return false
	}
	if k.epoch.Store(uint64(e)); e.Paused() == before.Paused() {
		return false
	}
	if k.onChange(e.Paused()); e.Paused() {
		k.watcher.Logger.Warn("colony: a handler is paused; colony resume ends that", "content_type", k.contentType)
	} else {
		k.watcher.Logger.Info("colony: a handler has been resumed", "content_type", k.contentType)
	}
	return true
}

func (w *Watcher) list() []*Watch {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.watches)
}

// read returns the readings of the nodes that answer in time. Leaving a node out is safe,
// because a later poll brings it up to date.
func (w *Watcher) read(targets []target, markers bool, timeout time.Duration) readings {
	// A deadline would mark a slow node as stalled, and so turn publishers away from it.
	ctx, cancel := context.WithCancel(w.ctx)
	defer cancel()
	defer time.AfterFunc(timeout, cancel).Stop()
	now := time.Now()
	nodes := slices.DeleteFunc(slices.Clone(w.Cluster.Nodes()), func(n *broker.Node) bool { return n.Lag(now) > timeout })
	rs, _ := w.store.read(ctx, nodes, targets, markers)
	return rs
}

// lead polls for the content types that this replica leads, until the Watcher is closed.
func (w *Watcher) lead() {
	for next := time.Now().Add(wait.Jitter(pollInterval / 2)); wait.Sleep(w.ctx, time.Until(next), w.pollNow); {
		next = time.Now().Add(pollInterval)
		view := w.Roster.View()
		led := slices.DeleteFunc(w.list(), func(k *Watch) bool { return !view.Leads(w.Self, k.contentType) })
		if len(led) > 0 {
			w.poll(led)
		}
		w.announced.Send()
	}
}

func (w *Watcher) poll(led []*Watch) {
	targets := make([]target, len(led))
	for i, k := range led {
		targets[i] = k.target
	}
	// Without flags, or while paused, only the markers may show a change.
	w.polls++
	needsMarkers := func(k *Watch) bool { return k.Epoch().Paused() || len(k.target.topics) == 0 }
	if w.polls%quietPolls != 0 && w.quiet != nil && !slices.ContainsFunc(led, needsMarkers) {
		if rs := w.read(targets, false, readTimeout); slices.Equal(rs.runs(), w.quiet) && !rs.anyPaused(targets) {
			return
		}
	}
	rs, view := w.read(targets, true, readTimeout), w.Roster.View()
	changes := []change{{wholeService, rs.latest(wholeService, 0)}}
	for _, k := range led {
		k.advance(rs.latest(k.target, max(k.Epoch(), view.Epoch(w.Self.Name, k.contentType))))
		changes = append(changes, change{k.target, k.Epoch()})
	}
	w.announced.Send()
	w.quiet = nil
	if needed, _ := w.store.write(w.ctx, rs, changes); !needed { // after a failure, the next poll tries again
		w.quiet = rs.runs()
	}
}

func (rs readings) runs() (runs []broker.Run) {
	for _, r := range rs {
		runs = append(runs, r.node.Run())
	}
	return runs
}

func (rs readings) anyPaused(targets []target) bool {
	return slices.ContainsFunc(rs, func(r reading) bool {
		return slices.ContainsFunc(targets, func(t target) bool { return slices.Contains(r.state(t).flags, paused) })
	})
}

// follow takes the epochs that other replicas have announced, and announces this one's,
// until the Watcher is closed.
func (w *Watcher) follow() {
	for {
		select {
		case <-w.Roster.PauseNews:
		case <-w.announced:
		case <-w.ctx.Done():
			return
		}
		view, news := w.Roster.View(), map[string]wire.Epoch{}
		for _, k := range w.list() {
			leads := view.Leads(w.Self, k.contentType)
			if k.advance(view.Epoch(w.Self.Name, k.contentType)) && leads {
				w.pollNow.Send()
			}
			// A pause that is over must not stay in a profile, or it would count again
			// when the leader has gone.
			if sub, ok := view.Recall(w.Self.Token).Sub(k.contentType); ok && sub.Pause != k.Epoch() && (leads || sub.Pause.Paused()) {
				news[k.contentType] = k.Epoch()
			}
		}
		if len(news) > 0 {
			w.announce(news)
		}
	}
}

// announce puts epochs in this instance's profile. It waits for the peers only briefly, so
// that a silent one delays no later news, and the round goes on meanwhile.
func (w *Watcher) announce(epochs map[string]wire.Epoch) {
	done := make(chan struct{})
	w.running.Go(func() {
		defer close(done)
		_ = w.Roster.Update(w.ctx, func(p *wire.Profile) { // if the profile is too large, the next poll tries again
			for i, sub := range p.Subs {
				p.Subs[i].Pause = max(sub.Pause, epochs[sub.ContentType])
			}
		})
	})
	wait.Sleep(w.ctx, pollInterval/10, done)
}
