package chaos

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

var (
	instances = flag.Int("scale.instances", 20, "how many instances share the cluster")
	atOnce    = flag.Int("scale.together", 0, "how many start or stop at the same time; 0 is all")
	idle      = flag.Duration("scale.idle", 4*time.Second, "how long the idle colony is measured")
)

// The instances live in this process, whose CPU time is theirs only while no
// other test runs.
func TestScaleInstancesAgreeAndAnswer(t *testing.T) {
	require.Positive(t, *instances, "-scale.instances")
	require.GreaterOrEqual(t, *atOnce, 0, "-scale.together")
	require.Positive(t, *idle, "-scale.idle")
	cluster := testbed.NewCluster(t, nodes)
	m := newMeter(t, cluster)
	ctx, cancel := context.WithTimeout(t.Context(), *idle+3*settling)
	defer cancel()

	// Five replicas to a service, in the order of Members.
	members := make([]colony.Member, *instances)
	for i := range members {
		members[i] = colony.Member{Name: fmt.Sprintf("service-%04d", i/5), ID: fmt.Sprintf("%05d", i), Consumes: []string{rollCallType}}
	}
	all := make([]*colony.Service, len(members))
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelWarn}))
	start := func(i int) (err error) {
		all[i], err = colony.Open(ctx, colony.Config{
			Name: members[i].Name, ID: members[i].ID, Lookupd: []string{cluster.Lookupd()}, Dial: m.dial, Logger: logger,
		})
		if err != nil {
			return err
		}
		return all[i].Handle(rollCallType, func(context.Context, colony.Message) ([]byte, error) {
			return []byte(members[i].ID), nil
		}, colony.Broadcast())
	}
	stop := func(i int) error {
		if all[i] == nil {
			return nil
		}
		return all[i].Shutdown(context.Background())
	}
	t.Cleanup(func() { assert.NoError(t, together(len(all), stop)) })
	agree := func() {
		require.EventuallyWithT(t, func(t *assert.CollectT) {
			for _, s := range all {
				require.NoError(t, s.Health())
				require.Equal(t, members, s.Members(), "as %s sees them", s.ID)
			}
		}, settling, 50*time.Millisecond)
	}
	gather := func() {
		var want, got []string
		for _, member := range members {
			want = append(want, member.ID)
		}
		for response, err := range all[0].Gather(ctx, colony.Message{ContentType: rollCallType}) {
			require.NoError(t, err)
			got = append(got, string(response.Payload))
		}
		require.ElementsMatch(t, want, got)
	}

	t.Logf("%d instances on %d nsqd", len(all), nodes)
	t.Log("start:", m.measure(func() { require.NoError(t, together(len(all), start)) }))
	t.Log("agree on Members:", m.measure(agree))
	t.Log("first Gather:", m.measure(gather))
	t.Log("after the start:", m.measure(func() { time.Sleep(*idle / 4) }))
	t.Log("idle:", m.measure(func() { time.Sleep(*idle) }).perSecond())
	agree()
	t.Log("second Gather:", m.measure(gather))
	t.Log("restart of one:", m.measure(func() { require.NoError(t, errors.Join(stop(0), start(0))) }))
	agree()
	gather()
	t.Log("stop: in", m.measure(func() { require.NoError(t, together(len(all), stop)) }).time.Round(time.Millisecond)) // the counts go with the topics
}

// together runs f(0) to f(n-1) at the same time, as far as -scale.together allows.
func together(n int, f func(int) error) error {
	errs := make([]error, n)
	slots := make(chan struct{}, cmp.Or(*atOnce, n))
	var running sync.WaitGroup
	for i := range n {
		slots <- struct{}{}
		running.Go(func() {
			errs[i] = f(i)
			<-slots
		})
	}
	running.Wait()
	return errors.Join(errs...)
}
