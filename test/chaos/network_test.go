//go:build unix

package chaos

import (
	"context"
	"math/rand/v2"
	"net"
	"testing"

	"github.com/colonymq/colony/internal/testbed"
)

// A linkFault is the state of one instance's network. The low bits choose
// servers: bit 0 is nsqlookupd, and the nsqd follow. Zero is a working network.
type linkFault uint32

const (
	lookupd    linkFault = 1
	allServers linkFault = 1<<(1+nodes) - 1
	frozen               = allServers + 1 // and not cut
)

const (
	linkCount = 4
	allLinks  = 1<<linkCount - 1
)

// A reset closes the connections to some servers on some links, and refuses no
// new one afterwards. Zero is none.
type reset uint32

func newReset(servers linkFault, links int) reset { return reset(links)<<(1+nodes) | reset(servers) }

// A network deals one instance's connections to several links, so that a reset
// can break some connections to a server and spare the others.
type network struct {
	servers [][]string
	links   [linkCount]*testbed.Link
}

func newNetwork(servers [][]string) *network {
	n := &network{servers: servers}
	for i := range n.links {
		n.links[i] = testbed.NewLink(untilExit{})
	}
	return n
}

func (n *network) dial(ctx context.Context, protocol, addr string) (net.Conn, error) {
	return n.links[rand.IntN(linkCount)].Dial(ctx, protocol, addr)
}

func (n *network) apply(f linkFault) {
	for _, link := range n.links {
		n.applyTo(link, f)
	}
}

// reset also ends a linkFault, so no run has both.
func (n *network) reset(r reset) {
	for i, link := range n.links {
		if r>>(1+nodes)&(1<<i) != 0 {
			n.applyTo(link, linkFault(r)&allServers)
			link.Heal()
		}
	}
}

func (n *network) applyTo(link *testbed.Link, f linkFault) {
	link.Heal()
	sever := link.Cut
	if f&frozen != 0 {
		sever = link.Freeze
	}
	for i, addrs := range n.servers {
		if f&(1<<i) != 0 {
			sever(addrs...)
		}
	}
}

// untilExit stands in for the test in a child, whose exit cleans up.
type untilExit struct{ testing.TB }

func (untilExit) Cleanup(func()) {}
