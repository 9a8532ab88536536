package window

import (
	"context"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

var quiet = slog.New(slog.DiscardHandler)

// viewOfBoth returns a view that knows ant and bee.
func viewOfBoth(t *testing.T) *roster.View {
	lookupd := httptest.NewServer(http.NotFoundHandler())
	defer lookupd.Close()
	cluster, err := broker.New(broker.Config{Lookupd: []string{lookupd.Listener.Addr().String()}, Logger: quiet})
	require.NoError(t, err)
	r := roster.New(roster.Config{Cluster: cluster, Token: ant, Name: "ant", Logger: quiet, NodesHeard: func(*wire.Header, *wire.Note) {}})
	defer r.Close(wait.On(t.Context()))

	header := wire.Header{Kind: wire.Roster, Token: bee, Name: "bee"}
	note := wire.Note{Profile: wire.Profile{Format: wire.Version, Version: 1}}
	b, err := wire.Decode(wire.Seal(note.Append(header.Begin(nil))))
	require.NoError(t, err)
	r.Receive(nil, b)
	return r.View()
}

// A pair is the windows of ant and bee, and the Roster of both.
type pair struct {
	view           *roster.View
	windows        map[uint64]*Window
	sequence       Sequence // from ant to bee
	cut            atomic.Bool
	taken, dropped atomic.Int64
}

func (p *pair) View() *roster.View { return p.view }
func (p *pair) Err() error         { return nil }
func (p *pair) PollSoon()          {}

func (p *pair) Post(token uint64, _ int, bodies ...[]byte) {
	for _, body := range bodies {
		switch b, err := wire.Decode(body); {
		case p.cut.Load():
		case err == nil:
			_ = p.windows[token].Receive(b) // A failure shows as a missing answer.
		case p.windows[token].Admit(&wire.Header{Token: ant, Optional: wire.Optional{Numbers: list(rangeOf(0))}}, len(body), nil):
			p.taken.Add(1)
		}
	}
}

// keep has ant keep a bundle for bee, whose first copy is lost.
func (p *pair) keep() error {
	_, err := p.windows[ant].Keep(&p.sequence, rangeOf(0), []byte("event"))
	return err
}

func withPair(t *testing.T, f func(*testing.T, *pair)) {
	view := viewOfBoth(t)
	synctest.Test(t, func(t *testing.T) {
		p := &pair{view: view, windows: map[uint64]*Window{}}
		p.sequence = Sequence{ID: sequenceID, Kind: wire.Messages, Audience: &roster.Audience{ContentType: "ants", Instance: bee}}
		for _, token := range []uint64{ant, bee} {
			p.windows[token] = New(Config{
				Self: names.Instance{Token: token}, Roster: p, Logger: quiet, MaxMessage: func() int { return 1 << 20 },
				Dropped: func(_ string, n int) { p.dropped.Add(int64(n)) },
			})
		}
		f(t, p)
		for _, w := range p.windows {
			if !w.closed {
				assert.NoError(t, w.Close(t.Context()))
			}
		}
	})
}

func TestCloseWaitsUntilALostBundleIsRepaired(t *testing.T) {
	withPair(t, func(t *testing.T, p *pair) {
		require.NoError(t, p.keep())

		assert.NoError(t, p.windows[ant].Close(t.Context()))
		assert.EqualValues(t, 1, p.taken.Load())
		assert.Zero(t, p.dropped.Load())
	})
}

func TestCloseNamesTheReceiverThatItRanOutOfTimeFor(t *testing.T) {
	withPair(t, func(t *testing.T, p *pair) {
		p.cut.Store(true)
		require.NoError(t, p.keep())
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()

		err := p.windows[ant].Close(ctx)

		assert.ErrorIs(t, err, context.DeadlineExceeded)
		assert.ErrorContains(t, err, "bee")
		assert.EqualValues(t, perBundle, p.dropped.Load())
	})
}

func TestCloseGivesUpOnASilentReceiverWithinALease(t *testing.T) {
	withPair(t, func(t *testing.T, p *pair) {
		p.cut.Store(true)
		require.NoError(t, p.keep())
		start := time.Now()

		assert.ErrorIs(t, p.windows[ant].Close(t.Context()), errSilent)
		assert.LessOrEqual(t, time.Since(start), roster.Lease)
		assert.EqualValues(t, perBundle, p.dropped.Load())
	})
}

func TestCollectGetsWhatWasSentAndThenSendersAreRefused(t *testing.T) {
	withPair(t, func(t *testing.T, p *pair) {
		require.NoError(t, p.keep())
		start := time.Now()

		p.windows[bee].Collect(wait.On(t.Context()))

		assert.EqualValues(t, 1, p.taken.Load())
		assert.Less(t, time.Since(start), roster.Lease)
		assert.ErrorIs(t, p.keep(), roster.ErrGone)
	})
}

func TestCollectWaitsOneLeaseForSendersThatDoNotAnswer(t *testing.T) {
	withPair(t, func(t *testing.T, p *pair) {
		p.cut.Store(true)
		start := time.Now()

		p.windows[bee].Collect(wait.On(t.Context()))

		assert.Equal(t, roster.Lease, time.Since(start))
	})
}
