// Package instance starts and stops what every member of a colony needs: its
// connections to NSQ, its roster, its outbox, its window and its inbox. The library
// and the command line both run on it.
package instance

import (
	"cmp"
	"context"
	"encoding/binary"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/google/uuid"

	"github.com/colonymq/colony/internal/backlog"
	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/window"
	"github.com/colonymq/colony/internal/wire"
)

const (
	// answerTimeout is how long a leaving instance waits for any one answer from
	// its peers or from nsqd.
	answerTimeout = 750 * time.Millisecond
	// inTransit is the time allowed for unicast requests that peers have sent just
	// before they heard that this instance is leaving.
	inTransit = 25 * time.Millisecond
)

// Identify returns the identity of a new instance. An empty id is generated.
func Identify(namespace, name, id string) names.Instance {
	random := uuid.New()
	token := binary.BigEndian.Uint64(random[:8]) ^ binary.BigEndian.Uint64(random[8:])
	return names.Instance{Space: names.Space(namespace), Token: token, Name: name, ID: cmp.Or(id, random.String()[:8])}
}

// MessageIDs makes IDs that are unique across instances and restarts.
type MessageIDs struct {
	prefix string
	last   atomic.Uint64
}

// NewMessageIDs returns the IDs of the instance with a token.
func NewMessageIDs(token uint64) *MessageIDs {
	return &MessageIDs{prefix: strconv.FormatUint(token, 32) + "-"}
}

// Next returns a new ID.
func (ids *MessageIDs) Next() string {
	return string(strconv.AppendUint(append(make([]byte, 0, 32), ids.prefix...), ids.last.Add(1), 32))
}

// An Instance is one member of a colony.
type Instance struct {
	Cluster *broker.Cluster
	Roster  *roster.Roster
	Outbox  *outbox.Outbox
	Window  *window.Window

	self      names.Instance
	config    broker.Config
	receivers Receivers
	inbox     *broker.Subscription
	reporter  *backlog.Reporter
	closed    atomic.Bool
}

// New checks the configuration. Nothing connects before Start. If copies is nil, the
// instance writes no standby copies.
func New(self names.Instance, config broker.Config, copies *outbox.Copies) (*Instance, error) {
	cluster, err := broker.New(config)
	if err != nil {
		return nil, err
	}
	in := &Instance{Cluster: cluster, self: self, config: config, reporter: backlog.NewReporter(cluster, config)}
	in.Roster = roster.New(roster.Config{
		Cluster: cluster, Space: self.Space, Token: self.Token, Name: self.Name, ID: self.ID, OneCopy: copies == nil, Logger: config.Logger,
		CacheUsed: func() {
			if cache := in.receivers.Cache; cache != nil {
				cache.Start()
			}
		},
		NodesHeard: func(from *wire.Header, note *wire.Note) {
			if cache := in.receivers.Cache; cache != nil {
				cache.HeardOf(from, note)
			}
		},
	})
	in.Window = window.New(window.Config{
		Self: self, Roster: in.Roster, MaxMessage: cluster.MaxMessage, Logger: config.Logger,
		Dropped: func(contentType string, n int) {
			if dropped := in.receivers.Dropped; dropped != nil {
				dropped(contentType, n)
			}
		},
	})
	in.Outbox = outbox.New(self, outbox.NSQ{Cluster: cluster, Roster: in.Roster, Copies: copies, Reporter: in.reporter}, in.Window)
	return in, nil
}

// Start connects in the background, and keeps trying until Close.
func (in *Instance) Start(receivers Receivers) {
	in.receivers = receivers
	// Nothing in the inbox waits for a handler, so its RDY count stays high.
	in.inbox = in.Cluster.Subscribe(broker.Feed{
		Topic: names.Inbox(in.self.Token), Channel: names.Own(in.self.Name, in.self.Token),
		Ready: 2048, Essential: true, Receive: in.receive,
	})
	in.Cluster.Start()
	in.reporter.Start()
}

// Leave makes the other instances stop counting on this one. If it has ever
// subscribed to anything, Leave also waits for what they have sent it.
func (in *Instance) Leave(l wait.Limit, subscribed bool) {
	ctx, cancel := l.Within(answerTimeout)
	defer cancel()
	_ = in.Roster.Update(ctx, func(p *wire.Profile) { p.Leaving = true }) // fails only if the profile grows
	if !subscribed {
		return
	}
	if len(in.Roster.View().Members) > 0 {
		wait.Sleep(ctx, inTransit, nil)
	}
	in.Window.Collect(l)
}

// Close publishes what is queued, and waits until ctx ends for the instances that
// are to acknowledge it. It then says goodbye and disconnects, for which it has
// until late ends. It fails if a live instance may lack a message.
func (in *Instance) Close(ctx, late context.Context) error {
	in.Outbox.Flush(wait.On(late))
	err := in.Window.Close(ctx)
	ctx, cancel := context.WithTimeout(late, answerTimeout)
	defer cancel()
	in.Roster.Close(wait.On(ctx))
	in.inbox.Close(wait.On(ctx))
	in.reporter.Close(ctx)
	in.Cluster.Close()
	in.reporter.Close(context.Background())
	in.Outbox.Close()
	in.closed.Store(true)
	return err
}
