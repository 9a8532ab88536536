package faults

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/standby"
	"github.com/colonymq/colony/internal/testbed"
)

// count returns how many NSQ messages the topics that match have had on a node.
func count(t require.TestingT, node *testbed.Server, matches func(topic string) bool) (n int) {
	for _, topic := range testbed.Stats(t, node.HTTP) {
		if matches(topic.Name) {
			n += topic.Messages
		}
	}
	return n
}

func isJob(topic string) bool { return topic == "job" }

// senderVia returns a new instance that publishes jobs on a given node.
func (w *world) senderVia(node *testbed.Server, settings ...setting) *instance {
	w.t.Helper()
	for range 100 {
		s, before := w.open("sender", settings...), count(w.t, node, isJob)
		if s.publish(event("job", "probe")); count(w.t, node, isJob) > before {
			return s
		}
		s.stop()
	}
	w.t.Fatal("no sender has chosen the node")
	return nil
}

// A shop handles jobs by their number: of every ten, one fails once and one fails for good.
type shop struct {
	w             *world
	done, letters *tally
	sent          int
}

func newShop(w *world) *shop { return &shop{w: w, done: newTally(w.t), letters: newTally(w.t)} }

func (s *shop) open(gate colony.Func) *instance {
	app := s.w.open("app", unlogged)
	require.NoError(s.w.t, app.Handle("job", func(ctx context.Context, m colony.Message) ([]byte, error) {
		number, err := strconv.Atoi(string(m.Payload))
		if err != nil {
			return nil, nil //nolint:nilerr // it is a probe
		}
		switch _, err = gate(ctx, m); {
		case err != nil:
			return nil, err
		case number%10 == 1 && m.Attempt == 1:
			return nil, errFlaky
		case number%10 == 2:
			s.done.add(m)
			return nil, colony.Permanent(errFlaky)
		}
		s.done.add(m)
		return nil, nil
	}, colony.Concurrency(4), colony.Retry(10, 2*time.Second)))
	return app
}

// send publishes 300 more jobs, singly and in bundles. A tenth of them is delayed.
func (s *shop) send(sender *instance) {
	var now, later []colony.Message
	for range 300 {
		if m := event("job", fmt.Sprint(s.sent)); s.sent%10 == 3 {
			m.NotBefore = time.Now().Truncate(time.Second).Add(3 * time.Second)
			later = append(later, m)
		} else {
			now = append(now, m)
		}
		s.sent++
	}
	sender.publishSingly(now[:50]...)
	for group := range slices.Chunk(append(now[50:], later...), 50) {
		sender.publish(group...)
	}
}

// awaitLetters reads the dead letters until it has that of each job which fails for good.
func (s *shop) awaitLetters() {
	undertaker := s.w.open("undertaker")
	require.NoError(s.w.t, undertaker.Handle(colony.DeadLetters("app", "job"), s.letters.count(nil)))
	eventually(s.w.t, func(t *assert.CollectT) {
		missing, _ := s.letters.below(s.sent)
		assert.Equal(t, s.sent-s.sent/10, missing, "jobs without a dead letter")
	})
	s.w.awaitDrained(names.DeadChannel)
	undertaker.stop()
}

func TestNothingIsLostWithAnyOneNode(t *testing.T) {
	type fault struct{ service, node string }
	cases := map[string]fault{}
	for i, service := range []string{"up", "down", "behind"} {
		for j, node := range []string{"returns whole", "returns empty", "never returns"} {
			if i == j || !testing.Short() {
				cases["the service is "+service+" and the node "+node] = fault{service, node}
			}
		}
	}
	each(t, cases, func(t *testing.T, f fault) {
		var flags []string
		if f.node == "returns whole" {
			flags = []string{"--mem-queue-size=0", "--sync-timeout=100ms"}
		}
		w := newWorld(t, 3, flags...)
		s := newShop(w)
		for _, node := range w.Nodes() {
			stalled, resume := gated(t, echo)
			app := s.open(stalled)
			sender := w.senderVia(node)
			if f.service != "behind" {
				resume()
			}
			if f.service == "down" {
				app.stop()
			}
			s.send(sender)
			if f.node == "returns whole" {
				time.Sleep(500 * time.Millisecond) // nsqd garbles a disk queue that it has never synced
			}

			switch node.Kill(); f.node {
			case "returns empty":
				node.Wipe()
				fallthrough
			case "returns whole":
				node.Start()
			default:
				w.AddNode()
			}
			if resume(); f.service == "down" {
				app = s.open(echo)
			}
			s.done.await(s.sent)
			w.awaitDrained("app")
			s.awaitLetters()
			app.stop()
			sender.stop()
		}
	})
}

// One test has the waits that users get.
func TestABacklogOutlivesItsNodeWithTheUsualWaits(t *testing.T) {
	long(t)
	t.Parallel()
	w := newWorld(t, 2)
	w.waits = standby.WaitsOf(t.Context())
	s := newShop(w)
	s.open(echo).stop()
	s.send(w.senderVia(w.Node(0)))
	w.Node(0).Kill()

	start := time.Now()
	s.open(echo)
	time.Sleep(w.waits.Gone - time.Second)
	missing, _ := s.done.below(s.sent)
	assert.Equal(t, s.sent, missing, "jobs that still wait for their node to return")
	s.done.await(s.sent)
	assert.Less(t, time.Since(start), w.waits.Gone+redelivery+slack)
}

func TestASenderWithOneCopyWritesNoOther(t *testing.T) {
	t.Parallel()
	w, counts := newWorld(t, 2), new(counters)
	runs := w.open("app").tally("job", nil)
	w.open("sender", counted(counts), func(c *colony.Config) { c.Copies = 1 }).publishSingly(numbered("job", 10)...)

	runs.await(10)
	assert.Zero(t, count(t, w.Node(0), names.MayBeTwin)+count(t, w.Node(1), names.MayBeTwin))
	assert.Zero(t, counts.of(colony.SingleCopy))
}

func TestASingleCopyIsLoggedOnceAndCounted(t *testing.T) {
	t.Parallel()
	w, counts := newWorld(t, 2), new(counters)
	runs, sender := w.open("app").tally("job", nil), w.open("sender", counted(counts))
	w.open("audience").handle("news", nil, colony.Broadcast())
	jobs := numbered("job", 30)
	sender.publishSingly(jobs[:10]...)
	sender.publishSingly(numbered("news", 10)...)
	require.Zero(t, counts.of(colony.SingleCopy))

	w.Node(1).Stop()
	eventually(t, func(t *assert.CollectT) { assert.NotEmpty(t, sender.log.lines("unavailable")) })
	sender.publishSingly(jobs[10:20]...)
	sender.publishSingly(numbered("news", 10)...)
	assert.Equal(t, 10, counts.of(colony.SingleCopy))
	assert.Len(t, sender.log.lines("without a standby copy"), 1)

	w.Node(1).Start()
	eventually(t, func(t *assert.CollectT) { assert.NotEmpty(t, sender.log.lines("has recovered")) })
	sender.publishSingly(jobs[20:]...)
	assert.Equal(t, 10, counts.of(colony.SingleCopy))
	assert.Len(t, sender.log.lines("standby copies again"), 1)
	runs.await(len(jobs))
}

func TestCopiesBeginWhenASecondNodeJoins(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 1)
	w.open("app").handle("job", nil)
	sender := w.open("sender")
	sender.publish(event("job", "alone"))
	assert.False(t, slices.ContainsFunc(testbed.Stats(t, w.Node(0).HTTP), func(s testbed.TopicStats) bool { return names.MayBeTwin(s.Name) }))
	assert.Empty(t, sender.log.lines("standby"))

	w.AddNode()
	eventually(t, func(c *assert.CollectT) {
		sender.publish(event("job", "paired"))
		assert.Positive(c, count(c, w.Node(0), names.MayBeTwin)+count(c, w.Node(1), names.MayBeTwin))
	})
}

func TestAServiceWithoutPermissionForCopiesWorksAndSaysSo(t *testing.T) {
	t.Parallel()
	w := guardedWorld(t, leastPrivilege())
	w.AddNode()
	counts := new(counters)
	shop, admin := w.open("shop", withSecret("shop"), counted(counts)), w.open("admin", withSecret(secret))
	orders, mail := shop.tally("order", nil), admin.tally("mail", nil)

	admin.publishSingly(numbered("order", 20)...)
	shop.publishSingly(numbered("mail", 20)...)

	orders.await(20)
	mail.awaitOnce(20, shop, admin)
	assert.Equal(t, 20, counts.of(colony.SingleCopy))
	assert.Contains(t, strings.Join(shop.log.lines("without a standby copy"), ""), "E_UNAUTHORIZED")
	assert.NotEmpty(t, shop.log.lines("cannot read standby copies"))
}

func TestTheDocumentedPermissionsAreEnoughForCopies(t *testing.T) {
	t.Parallel()
	const standby = `\.standby\.colony-[0-9a-f]{16}$`
	grants := leastPrivilege()
	grants["read copies"] = maySubscribe(`^order(\.shop\.private)?`+standby, `^shop$`)
	grants["write copies of retries and dead letters"] = mayPublish(`^order\.shop\.(private|dead)` + standby)
	grants["write copies of mail"] = mayPublish(`^mail` + standby)
	w, logs := guardedWorld(t, grants), new(logbook)
	w.AddNode()

	require.NoError(t, runShop(within(t, patience), w, w.open("admin", withSecret(secret)), logs))
	assert.Empty(t, logs.lines("standby"))
	assert.Positive(t, count(t, w.Node(0), names.MayBeTwin)+count(t, w.Node(1), names.MayBeTwin))
}

func TestCopiesMustBeOneOrTwo(t *testing.T) {
	for _, copies := range []int{-1, 3} {
		_, err := colony.Open(t.Context(), colony.Config{Name: "app", Copies: copies})
		assert.ErrorContains(t, err, fmt.Sprint("Config.Copies is ", copies))
	}
}

func TestNothingIsLostOnANodeWhoseDiskIsFull(t *testing.T) {
	each(t, map[string]bool{"it stays full": false, "it has room again when the service starts": true}, func(t *testing.T, recovers bool) {
		const total = 300
		w := newWorld(t, 3, "--mem-queue-size=0", "--max-bytes-per-file=2000000")
		first := w.open("app")
		first.handle("job", nil)
		sender := w.senderVia(w.Node(0))
		first.stop()

		w.Node(0).LimitFiles(100_000)
		for i := range total {
			sender.publish(padded("job", i, 5000))
		}
		eventually(t, func(t *assert.CollectT) { assert.NotEmpty(t, sender.log.lines("cannot write to its disk")) })
		if recovers {
			w.Node(0).LimitFiles(0)
			eventually(t, func(t *assert.CollectT) { assert.NotEmpty(t, sender.log.lines("disk of an nsqd has recovered")) })
		}
		runs := newTally(t)
		require.NoError(t, w.open("app").Handle("job", func(_ context.Context, m colony.Message) ([]byte, error) {
			if string(m.Payload) != "probe" {
				runs.add(m)
			}
			return nil, nil
		}))
		runs.await(total)
	})
}
