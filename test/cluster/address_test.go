package cluster

import (
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

func loneNodes(t *testing.T) (a, b *testbed.Server) {
	c := testbed.NewCluster(t, 0)
	return c.AddLoneNode(), c.AddLoneNode()
}

func TestTwoSpellingsOfOneNSQDAreOneNode(t *testing.T) {
	t.Parallel()
	node := testbed.NewCluster(t, 0).AddLoneNode()
	n := newNetwork(node)
	config := colony.Config{NSQD: []string{node.HTTP, n.host("alias.test", node)}, Dial: n.dial}
	worker := open(t, "worker", config)
	worker.work()
	client := open(t, "client", config)
	client.call(patience)
	assert.Equal(t, 1, jobs(t, node).Channels[0].Clients)

	// Whichever spelling is left takes over.
	for _, lost := range []string{"127.0.0.1", "alias.test"} {
		n.host("127.0.0.1", node)
		n.host("alias.test", node)
		n.route(lost + port(node.TCP))
		node.Restart()
		eventually(t, func(c *assert.CollectT) {
			_, err := client.Call(within(t, patience/10), job("call"))
			assert.NoError(c, err)
		})
	}
}

func TestTwoNSQDThatDescribeThemselvesAlikeAreRefused(t *testing.T) {
	t.Parallel()
	if runtime.GOOS != "linux" {
		t.Skip("it needs a second loopback address")
	}
	c := testbed.NewCluster(t, 0)
	a := c.AddLoneNode()
	other := "127.0.0.2" + port(a.HTTP)
	c.AddLoneNode("--tcp-address=127.0.0.2"+port(a.TCP), "--http-address="+other)

	_, err := tryOpen(t, "worker", colony.Config{NSQD: []string{a.HTTP, other}})

	assert.ErrorContains(t, err, a.HTTP)
	assert.ErrorContains(t, err, other)
	assert.ErrorContains(t, err, "--broadcast-address")
}

func TestTwoNSQDThatNSQLookupdListsAtOneAddressAreReported(t *testing.T) {
	t.Parallel()
	c := testbed.NewCluster(t, 1)
	a := c.Node(0)
	c.AddNode("--broadcast-tcp-port="+port(a.TCP)[1:], "--broadcast-http-port="+port(a.HTTP)[1:])

	open(t, "worker", through(c)).log.await(t, "both claim the address "+a.HTTP, 1)
}

func TestALoadBalancerIsRefused(t *testing.T) {
	t.Parallel()
	a, b := loneNodes(t)
	n := newNetwork(a)
	n.route("balancer.test:4151", a.HTTP, b.HTTP)
	n.route("balancer.test"+port(a.TCP), a.TCP, b.TCP)
	n.route("balancer.test"+port(b.TCP), b.TCP, a.TCP)
	records.Store("nsqd.test", []string{"127.0.9.1", "127.0.9.2"})
	n.route("nsqd.test:4151", a.HTTP)
	n.host("nsqd.test", a)
	n.route("127.0.9.1:4151", a.HTTP)
	n.route("127.0.9.2:4151", b.HTTP)

	for _, list := range [][]string{{"balancer.test"}, {"balancer.test", a.HTTP}, {"nsqd.test"}} {
		_, err := tryOpen(t, "worker", colony.Config{NSQD: list, Dial: n.dial})
		assert.ErrorContains(t, err, list[0]+":4151")
		assert.ErrorContains(t, err, "load balancer")
	}
}

func TestMappedPortsThatNSQDDoesNotKnowAreRefused(t *testing.T) {
	t.Parallel()
	a, b := loneNodes(t)
	for name, tcp := range map[string][]string{"nowhere": nil, "the other nsqd": {a.TCP}} {
		n := newNetwork()
		n.route("docker.test:14151", b.HTTP)
		n.route("docker.test"+port(b.TCP), tcp...)

		_, err := tryOpen(t, "worker", colony.Config{NSQD: []string{n.host("docker.test", a), "docker.test:14151"}, Dial: n.dial})

		assert.ErrorContains(t, err, "docker.test:14151", "the inner TCP port leads to %s", name)
		assert.ErrorContains(t, err, "--broadcast-tcp-port")
	}
}

func TestMappedPortsThatNSQDBroadcastsWork(t *testing.T) {
	t.Parallel()
	c, n := testbed.NewCluster(t, 0), newNetwork()
	config := colony.Config{Dial: n.dial}
	for _, outer := range []string{"1415", "2415"} {
		node := c.AddLoneNode("--broadcast-address=docker.test", "--broadcast-tcp-port="+outer+"0", "--broadcast-http-port="+outer+"1")
		n.route("docker.test:"+outer+"0", node.TCP)
		n.route("docker.test:"+outer+"1", node.HTTP)
		config.NSQD = append(config.NSQD, "docker.test:"+outer+"1")
	}
	got := open(t, "worker", config).work()

	for _, node := range c.NSQD() {
		testbed.Pub(t, node, "job", []byte(node))
		got.await(t, node, 1)
	}
}

func TestDisjointListsOfOneClusterFindEachOther(t *testing.T) {
	t.Parallel()
	c := testbed.NewCluster(t, 2)
	worker := open(t, "worker", naming(c.Node(0)))
	got := worker.work()
	client := open(t, "client", naming(c.Node(1)))

	client.publish(job("event"))

	got.await(t, "event", 1)
	client.call(patience)
	worker.log.await(t, "Config.NSQD omits an nsqd that other instances use", 1)
}

func TestAServiceWithAPartialListGetsWhatWaitsOnTheOtherNodes(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"Config.NSQD", "Config.Lookupd"} {
		t.Run("the publisher has "+name, func(t *testing.T) {
			t.Parallel()
			c := testbed.NewCluster(t, 0)
			add := c.AddLoneNode
			if name == "Config.Lookupd" {
				add = c.AddNode
			}
			a, b := add(), add()
			config := naming(a, b)
			if name == "Config.Lookupd" {
				config = through(c)
			}
			worker := open(t, "worker", naming(a))
			worker.work()
			worker.stop()

			link := testbed.NewLink(t)
			config.Dial = link.Dial
			client := open(t, "client", config)
			client.publish(job("first"))
			link.Cut(a.Addrs()...)
			client.publish(job("second"))
			client.stop()

			got := open(t, "worker", naming(a)).work()
			got.await(t, "first", 1)
			got.await(t, "second", 1)
		})
	}
}

func TestAnOmittedNodeThatIsOutOfReachIsReported(t *testing.T) {
	t.Parallel()
	a, b := loneNodes(t)
	open(t, "client", naming(a, b)).stop()

	worker := open(t, "worker", colony.Config{NSQD: []string{a.HTTP}, Dial: newNetwork(a).dial})

	worker.log.await(t, "an nsqd that this one cannot reach", 1)
	assert.Len(t, worker.log.with(strings.Replace(b.HTTP, ":", "_", 1)), 1)
}

func TestAReplacedNodeIsReportedOnlyOnce(t *testing.T) {
	t.Parallel()
	c := testbed.NewCluster(t, 0)
	kept, old, replacement := c.AddLoneNode(), c.AddLoneNode(), c.AddLoneNode()
	n := newNetwork(kept)
	config := colony.Config{NSQD: []string{kept.HTTP, n.host("box.test", old)}, Dial: n.dial}
	open(t, "worker", config).stop()
	n.host("box.test", replacement)
	n.route(config.NSQD[1], replacement.HTTP)

	open(t, "worker", config).log.await(t, "an nsqd that this one cannot reach", 1)

	eventually(t, func(c *assert.CollectT) {
		later := open(t, "worker", config)
		later.stop()
		assert.Empty(c, later.log.with("cannot reach"))
	})
}

func TestAStoppedServiceGetsEventsOnceItsOnlyNodeIsBack(t *testing.T) {
	t.Parallel()
	a, b := loneNodes(t)
	worker := open(t, "worker", naming(a))
	worker.work()
	worker.stop()
	testbed.CreateChannel(t, b.HTTP, "job", "another")
	link, config := testbed.NewLink(t), naming(a, b)
	config.Dial = link.Dial
	link.Cut(a.Addrs()...)
	client := open(t, "client", config)
	client.publish(job("early"))

	link.Heal()
	client.log.await(t, "nsqd has recovered", 1)
	client.publish(job("on either"))
	link.Cut(a.Addrs()...)
	client.publish(job("on the other"))

	got := open(t, "worker", naming(a, b)).work()
	got.await(t, "on either", 1)
	got.await(t, "on the other", 1)
}

func TestHTTPSMeansPort443(t *testing.T) {
	t.Parallel()
	_, err := colony.Open(within(t, patience/20), colony.Config{Name: "s", Lookupd: []string{"https://proxy.test"}, Dial: newNetwork().dial})
	require.ErrorContains(t, err, "dial proxy.test:443")
}
