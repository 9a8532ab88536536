package colony_test

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonytest"
	"github.com/colonymq/colony/internal/testbed"
)

var errUnreachable = errors.New("no route to host")

// reaching gives a service a network on which only one address exists.
func reaching(only string) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		if addr != only {
			return nil, errUnreachable
		}
		return new(net.Dialer).DialContext(ctx, network, addr)
	}
}

func port(t *testing.T, addr string) string {
	_, port, err := net.SplitHostPort(addr)
	require.NoError(t, err)
	return port
}

func newService(t *testing.T, name, lookupd string) *colony.Service {
	s := colony.NewService(name, "", lookupd)
	t.Cleanup(func() { assert.NoError(t, s.Shutdown(context.Background())) })
	return s
}

func TestNewServiceConnectsWhenNSQComesUp(t *testing.T) {
	t.Parallel()
	c := testbed.NewCluster(t, 1)
	c.Node(0).Stop()
	c.LookupdServer().Stop()
	s, got := newService(t, "early", c.Lookupd()), newRecorder()
	background(func() error { return s.Consume("ants", got.read) })
	emitted := background(func() error { return s.Emit(message("ants", "ant")) })
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.ErrorContains(t, s.Health(), c.Lookupd())
	}, patience, 5*time.Millisecond)

	err := s.Publish(within(t, 50*time.Millisecond), message("ants", "impatient"))
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorContains(t, err, c.Lookupd())
	assert.ErrorContains(t, err, "refused")

	c.LookupdServer().Start()
	c.Node(0).Start()

	require.NoError(t, receive(t, emitted))
	assert.Equal(t, []string{"ant"}, payloads(got.await(t, 1)))
	assert.NoError(t, s.Health())
}

func TestOpenNamesTheDefaultAddressWhenItGivesUp(t *testing.T) {
	t.Parallel()
	_, err := colony.Open(t.Context(), colony.Config{Name: "lonely", Timeout: time.Second, Dial: reaching("")})

	assert.ErrorContains(t, err, "nsqlookupd 127.0.0.1:4161")
	assert.ErrorIs(t, err, errUnreachable)
}

func TestAnUnreachableBroadcastAddressIsExplained(t *testing.T) {
	c := newCluster(t, withNSQD(func(o *nsqd.Options) { o.BroadcastAddress = "container.invalid" }))
	config := c.Config("host")
	config.Dial = reaching(c.Lookupd())

	_, err := colony.Open(within(t, 2*time.Second), config)

	assert.ErrorContains(t, err, "container.invalid")
	assert.ErrorContains(t, err, "--broadcast-address")
}

func TestAWrongPortIsExplained(t *testing.T) {
	t.Parallel()
	c := testbed.NewCluster(t, 1)
	for name, tc := range map[string]struct{ lookupd, nsqd, want string }{
		"nsqd's HTTP port for nsqlookupd": {lookupd: c.Node(0).HTTP, want: "HTTP port of nsqlookupd"},
		"nsqd's TCP port for nsqlookupd":  {lookupd: c.Node(0).TCP, want: "HTTP port of nsqlookupd"},
		"nsqlookupd's TCP port":           {lookupd: c.LookupdServer().TCP, want: "HTTP port of nsqlookupd"},
		"nsqd's TCP port":                 {nsqd: c.Node(0).TCP, want: "HTTP port of nsqd"},
		"nsqlookupd's HTTP port for nsqd": {nsqd: c.Lookupd(), want: "HTTP port of nsqd"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, err := colony.Open(within(t, 3*time.Second), colony.Config{Name: "lost", Lookupd: []string{tc.lookupd}, NSQD: []string{tc.nsqd}})

			assert.ErrorContains(t, err, tc.lookupd+tc.nsqd)
			assert.ErrorContains(t, err, tc.want)
		})
	}
}

func TestAddressesWorkAsPeopleWriteThem(t *testing.T) {
	c := newCluster(t)
	record(t, c.Service("worker"), "echo")
	p := port(t, c.Lookupd())

	for _, address := range []string{"http://127.0.0.1:" + p + "/", "0.0.0.0:" + p, "0.0.0.0/" + p, ":" + p} {
		assert.Equal(t, address, string(call(t, newService(t, "client", address), message("echo", address)).Payload))
	}
}

func TestNSQDWorksWithoutNSQLookupd(t *testing.T) {
	c := newCluster(t)
	link := testbed.NewLink(t)
	link.Cut(c.Lookupd(), "127.0.0.1:4161")
	named := func(config *colony.Config) { config.Lookupd, config.NSQD, config.Dial = nil, c.NSQD(), link.Dial }
	got := record(t, c.Service("worker", named), "job")

	call(t, c.Service("client", named), message("job", "call"))
	for _, node := range c.NSQD() {
		testbed.Pub(t, node, "job", []byte(node))
	}

	assert.ElementsMatch(t, append(c.NSQD(), "call"), payloads(got.await(t, 3)))
}

func TestTheNodesOfSeveralNSQLookupdAreOneCluster(t *testing.T) {
	east, west, down := newCluster(t), colonytest.NewCluster(t), colonytest.NewCluster(t)
	link := testbed.NewLink(t)
	link.Cut(down.Lookupd())
	all := func(c *colony.Config) {
		c.Lookupd, c.Dial = []string{down.Lookupd(), east.Lookupd(), west.Lookupd(), east.Lookupd()}, link.Dial
	}
	got := record(t, east.Service("worker", all), "job")

	call(t, east.Service("client", all), message("job", "call"))
	nodes := append(east.NSQD(), west.NSQD()...)
	for _, node := range nodes {
		testbed.Pub(t, node, "job", []byte(node))
	}

	assert.ElementsMatch(t, append(nodes, "call"), payloads(got.await(t, 5)))
}

// This test is not parallel, and NSQ runs in other processes, so that every new
// goroutine is colony's.
func TestShutdownLeavesNoGoroutine(t *testing.T) {
	c := testbed.NewCluster(t, 2)
	before := goleak.IgnoreCurrent()
	client, worker := newService(t, "client", c.Lookupd()), newService(t, "worker", c.Lookupd())
	record(t, worker, "unicast")
	record(t, worker, "multicast", colony.Broadcast())
	consumed := consume(t, client, worker, "stream", responding(worker, "one"))
	call(t, client, message("unicast", ""))
	gather(t, client, message("multicast", ""))
	open := request(t, client, message("stream", ""))
	open.await(t, 1)
	require.NoError(t, worker.Cache().Set(t.Context(), "key", []byte("value"), time.Hour))

	require.NoError(t, client.Shutdown(t.Context()))
	require.NoError(t, worker.Shutdown(t.Context()))

	assert.NoError(t, receive(t, consumed))
	assert.Len(t, open.final(t), 1)
	goleak.VerifyNone(t, before)
}
