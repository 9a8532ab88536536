package broker

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
)

const (
	// balancerProbes is how many further connections to an address in Config.NSQD must
	// reach the same nsqd. A balancer that chooses at random between two passes that
	// once in 256 times, and must then still pass checkRoute.
	balancerProbes = 8

	mappedPorts = "if its ports are mapped, start it with --broadcast-tcp-port and --broadcast-http-port set to the outer ones"
)

var errAlias = errors.New("another address leads to the same nsqd")

// Mistake returns the reason if an address in Config.NSQD has proved not to lead to
// exactly one nsqd. The other nodes may work, but some messages would not arrive.
func (c *Cluster) Mistake() error {
	for _, n := range c.Nodes() {
		if err := n.Err(); errors.As(err, new(mistake)) && slices.Contains(c.static, n.api.address) {
			return err
		}
	}
	return nil
}

// identify reads the node's /info, with the time on its clock. Unless nsqlookupd gave
// the address, it makes sure that only one nsqd answers there.
func (n *Node) identify() (nodeInfo, time.Time, error) {
	info, date, err := getDated[nodeInfo](n.ctx, n.api, "/info", nil)
	if err != nil || n.tcpPort != 0 {
		return info, date, err
	}
	probes := slices.Repeat([]*api{n.api}, balancerProbes)
	servers, _ := n.cluster.resolve(n.api.address) // Config.Dial may know a name that DNS does not
	for _, server := range servers {
		probes = append(probes, &api{address: n.api.address, client: n.cluster.newHTTPClient(server), hasTLS: n.api.hasTLS})
	}
	for _, probe := range probes {
		other, err := get[nodeInfo](n.ctx, probe, "/info", nil)
		if err == nil && runOf(other, 0, 0).Node != runOf(info, 0, 0).Node {
			return info, date, mistake{fmt.Errorf("several nsqd answer there (%s and %s), as behind a load balancer; "+
				"name each nsqd in Config.NSQD, or use Config.Lookupd", info.address(), other.address())}
		}
		if err != nil && probe == n.api {
			return info, date, err
		}
	}
	return info, date, nil
}

// identityAt returns the Run.Node of the nsqd at an address.
func identityAt(ctx context.Context, a *api) (uint64, error) {
	info, err := get[nodeInfo](ctx, a, "/info", nil)
	if err != nil {
		return 0, err
	}
	tcpPort, _ := get[int](ctx, a, "/config/broadcast_tcp_port", nil) // an old nsqd has neither
	httpPort, _ := get[int](ctx, a, "/config/broadcast_http_port", nil)
	return runOf(info, tcpPort, httpPort).Node, nil
}

// checkRoute makes sure that the nsqd at the node's HTTP address is the one that has
// just confirmed a subscription to this instance's own channel.
func (n *Node) checkRoute(c *conn, limits *limits, topic, channel string) error {
	if stats, err := n.statsOf(c, topic, channel); err != nil || stats != nil {
		return err
	}
	// A connection that has broken meanwhile is missing too, but does not answer.
	if _, err := c.roundTrip(nsq.StartClose()); err != nil {
		return err
	}
	return mistake{fmt.Errorf("the TCP address %s leads to another nsqd; a load balancer cannot stand for several, and %s", limits.tcp, mappedPorts)}
}

// install makes p the node's publishing connection, unless another node is connected
// to the same nsqd. In that case this node is an alias: install closes p, waits for
// the other connection to end, and returns errAlias.
func (n *Node) install(p *publisher) error {
	c := n.cluster
	var first *publisher
	c.update(func() {
		same := slices.DeleteFunc(slices.Clone(c.all), func(other *Node) bool { return other == n || other.id != p.limits.run.Node })
		for _, other := range same {
			if first = other.publisher.Load(); first != nil {
				return
			}
		}
		for _, other := range same {
			other.alias = !other.lookalike
		}
		n.id, n.alias, n.newlyListed = p.limits.run.Node, false, false
		n.publisher.Store(p)
	})
	if first == nil {
		return nil
	}
	p.fail(errAlias)
	err := n.checkSame(first)
	c.update(func() {
		n.id, n.lookalike = p.limits.run.Node, errors.As(err, new(mistake))
		n.alias = err == nil || n.alias && !n.lookalike
	})
	if err != nil {
		return err
	}
	n.outage.set(nil)
	_ = c.Changed.Until(wait.On(n.ctx), func() bool { return first.node.publisher.Load() != first }) // run checks n.ctx
	return errAlias
}

// checkSame makes sure that a node which describes itself as another does is that
// nsqd: a topic that is created through one must be found through the other.
func (n *Node) checkSame(first *publisher) error {
	ctx, cancel := context.WithTimeout(first.life, httpTimeout)
	defer cancel()
	topic := names.Own("same-nsqd", rand.Uint64()) // a Reaper removes it if this process dies
	defer func() { _ = first.node.api.change(ctx, "delete", topic, "") }()
	if err := first.node.createTopic(ctx, topic); err != nil {
		return err
	}
	here, err := n.Stats(ctx, topic, "")
	if err != nil || len(here) > 0 {
		return err
	}
	if there, _ := first.node.Stats(ctx, topic, ""); len(there) == 0 {
		return errDown // the other node has restarted meanwhile
	}
	return mistake{fmt.Errorf("it is not the nsqd at %s, but has the same host name, broadcast address and ports; give each its own --broadcast-address", first.node)}
}
