package cache

import (
	"context"
	"fmt"
	"log"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

// runReplica is a replica in a child process. It keeps reading the key "k", so
// that it looks the moment it is thawed, and prints each value with the time at
// which the read began. It never answers "price".
func runReplica(args []string) {
	ctx := context.Background()
	s, err := colony.Open(ctx, colony.Config{Name: "shop", ID: "child", Lookupd: args})
	if err == nil {
		err = s.Handle("price", func(ctx context.Context, _ colony.Message) ([]byte, error) {
			fmt.Println("computing")
			<-ctx.Done()
			return nil, ctx.Err()
		})
	}
	for ; err == nil; time.Sleep(time.Millisecond) {
		var value []byte
		var ok bool
		began := time.Now()
		if value, ok, err = s.Cache().Get(ctx, "k"); ok {
			fmt.Println("read", string(value), began.UnixNano())
		}
	}
	log.Fatal(err)
}

// child starts a replica, and waits until it has read the value of "k".
func (w world) child(value string) *testbed.Process {
	p := testbed.Spawn(w.t, "replica", w.Lookupd())
	p.WaitLine("read " + value)
	return p
}

// delaysWritesOnce makes several writes just after another replica has stopped.
// The last overwrites "k".
func delaysWritesOnce(t *testing.T, replicas []*colony.Service) (returned time.Time) {
	began := time.Now()
	for _, s := range replicas {
		set(t, s, "other", "v") // a signal takes a moment, so any of these may be the one
		set(t, s, "other", "w")
	}
	set(t, replicas[0], "k", "new")
	assert.Less(t, time.Since(began), lease+slack)
	return time.Now()
}

func TestKillingAllButOneKeepsTheCache(t *testing.T) {
	w := newWorld(t)
	founder := w.replica()
	fill(t, founder, 1000)
	set(t, founder, "k", "old")
	children := []*testbed.Process{w.child("old"), w.child("old")}
	stop(t, founder)
	survivor := w.replica() // its copy can only come from a child
	for _, p := range children {
		p.Kill()
	}
	delaysWritesOnce(t, []*colony.Service{survivor})
	assert.Equal(t, 1000, held(t, survivor, 1000))
	assert.Equal(t, 1000, held(t, w.replica(), 1000))
}

func TestPausedReplicaWakesToNoStaleValue(t *testing.T) {
	w := newWorld(t)
	replicas := []*colony.Service{w.replica(), w.replica()}
	set(t, replicas[0], "k", "old")
	child := w.child("old")
	child.Freeze()
	overwritten := delaysWritesOnce(t, replicas)
	child.Thaw()
	child.WaitLine("read new")
	for _, line := range child.Lines() {
		var began int64
		if _, err := fmt.Sscanf(line, "read old %d", &began); err == nil {
			require.Less(t, began, overwritten.UnixNano(), "a stale read")
		}
	}
}

func TestQueryIsComputedAgainWhenItsReplicaIsKilled(t *testing.T) {
	w := newWorld(t)
	s := shop{w, []*colony.Service{w.replica(), w.replica()}, w.service("client")}
	g := newGate()
	for _, replica := range s.replicas {
		handle(t, replica, "price", g.handler)
	}
	set(t, s.replicas[0], "k", "v")
	child := w.child("v")
	m := query("k")
	m.ToName, m.ToID = "shop", "child"
	doomed := s.start(t.Context(), m)
	child.WaitLine("computing")

	waiting := []<-chan answer{s.start(t.Context(), s.at(0, m)), s.start(t.Context(), s.at(1, m))}
	child.Kill()
	g.result <- "v"
	assert.ElementsMatch(t, []answer{{payload: "v"}, {payload: "v", hit: true}}, []answer{receive(t, waiting[0]), receive(t, waiting[1])})
	assert.ErrorIs(t, receive(t, doomed).err, colony.ErrResponderLost)
}
