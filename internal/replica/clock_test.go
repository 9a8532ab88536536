package replica

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/nsqio/go-nsq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/embedded"
	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/testbed"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

const name = "shop"

// open wires a Store as a service does, on a host whose clock is off by skew.
func open(t *testing.T, lookupd string, skew time.Duration) *Store {
	token, log := rand.Uint64(), slog.New(slog.NewTextHandler(t.Output(), nil))
	cluster, err := broker.New(broker.Config{Lookupd: []string{lookupd}, Logger: log})
	require.NoError(t, err)
	var s *Store
	members := roster.New(roster.Config{
		Cluster: cluster, Token: token, Name: name, ID: skew.String(), Logger: log,
		CacheUsed: func() { s.Start() }, NodesHeard: func(from *wire.Header, note *wire.Note) { s.HeardOf(from, note) },
	})
	s = New(Config{
		Cluster: cluster, Roster: members, Topic: names.Space("").Cache(name), Token: token, Name: name,
		MaxBytes: 1 << 20, Timeout: &wait.Timeout{Duration: 30 * time.Second}, Logger: log,
	})
	s.clock.offset += int64(skew)
	cluster.Subscribe(broker.Feed{
		Topic: names.Inbox(token), Channel: names.Own(name, token), Ready: 100, Essential: true,
		Receive: func(link *broker.Link, m *nsq.Message) {
			if b, err := wire.Decode(m.Body); assert.NoError(t, err) {
				members.Receive(link.Node, b) // each ignores the other's kind
				s.Receive(link.Node, b)
			}
			m.Finish()
		},
	})
	cluster.Start()
	t.Cleanup(func() {
		l := s.config.Timeout.Limit(context.Background(), time.Now())
		s.Close(wait.Instant(0), l)
		members.Close(l)
		cluster.Close()
	})
	require.NoError(t, members.Join(s.config.Timeout.Limit(t.Context(), time.Now())))
	return s
}

func startNSQ(t *testing.T) *embedded.Cluster {
	nsqd, err := embedded.Start(embedded.Config{Nodes: 2})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, nsqd.Close()) })
	return nsqd
}

func TestSlowClockDoesNotReviveAWriteLeftInNSQ(t *testing.T) {
	t.Parallel()
	nsqd := startNSQ(t)
	now := time.Now().UnixNano()
	e := wire.Entry{Key: wire.Key{Name: "k"}, Stamp: wire.Stamp{Time: now, Token: 1}, Value: []byte("old")}
	body := seal(e.Append((&wire.Header{Kind: wire.Cache, Token: 1}).Begin(nil)), &wire.Frame{Session: 1, Seq: 9, Clock: now, Synced: true})
	for _, node := range nsqd.NSQD() {
		testbed.Pub(t, node, names.Space("").Cache(name), body) // a topic without channels keeps it
	}
	_, ok, err := open(t, nsqd.Lookupd(), -time.Minute).Get(t.Context(), e.Key)
	require.NoError(t, err)
	assert.False(t, ok)
}

func TestWrongClocksChangeNeitherOrderNorTTL(t *testing.T) {
	t.Parallel()
	for _, skews := range [][]time.Duration{{-time.Minute, 0, time.Minute}, {time.Minute, 0, -time.Minute}} {
		t.Run(fmt.Sprint("joining in the order ", skews), func(t *testing.T) {
			t.Parallel()
			nsqd := startNSQ(t)
			var stores []*Store
			holders := func(key wire.Key, want string) (n int) {
				for _, s := range stores {
					value, ok, err := s.Get(t.Context(), key)
					if require.NoError(t, err); ok {
						require.Equal(t, want, string(value))
						n++
					}
				}
				return n
			}

			key, lasting := wire.Key{Name: "k"}, wire.Key{Name: "lasting"}
			for i, skew := range skews {
				stores = append(stores, open(t, nsqd.Lookupd(), skew))
				for j := range 2 * len(stores) { // the joiner writes first
					value := fmt.Sprint(i, j)
					require.NoError(t, stores[(i+j)%len(stores)].Set(t.Context(), key, []byte(value), 0))
					require.Equal(t, len(stores), holders(key, value))
				}
				if i == 0 { // with a TTL that is shorter than the skew
					require.NoError(t, stores[0].Set(t.Context(), lasting, []byte("v"), 45*time.Second))
				}
				require.Equal(t, len(stores), holders(lasting, "v"))
			}

			const ttl, margin = 2 * time.Second, 300 * time.Millisecond
			began := time.Now()
			for i, s := range stores {
				require.NoError(t, s.Delete(t.Context(), key))
				require.Zero(t, holders(key, ""))
				require.NoError(t, stores[(i+1)%3].Set(t.Context(), key, []byte("v"), 0))
				require.NoError(t, s.Set(t.Context(), wire.Key{Name: fmt.Sprint(i)}, []byte("v"), ttl))
			}
			returned := time.Now()
			for live := 9; live > 0; time.Sleep(10 * time.Millisecond) {
				asked := time.Since(returned)
				live = holders(wire.Key{Name: "0"}, "v") + holders(wire.Key{Name: "1"}, "v") + holders(wire.Key{Name: "2"}, "v")
				require.False(t, live < 9 && time.Since(began) < ttl-margin, "an entry expired early")
				require.False(t, live > 0 && asked > ttl+margin, "an entry expired late")
			}
		})
	}
}
