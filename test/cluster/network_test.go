package cluster

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"strings"
	"sync"
	"syscall"

	"github.com/colonymq/colony/internal/testbed"
)

// records has the IPv4 addresses of each name that the tests' name server knows.
var records sync.Map // string → []string

// dialNameServer answers one DNS question from records, within this process.
func dialNameServer(context.Context, string, string) (net.Conn, error) {
	client, server := net.Pipe()
	go func() {
		defer server.Close()
		var size uint16
		if binary.Read(server, binary.BigEndian, &size) != nil {
			return
		}
		query := make([]byte, size)
		if _, err := io.ReadFull(server, query); err != nil {
			return
		}
		answer := answerDNS(query)
		_, _ = server.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(answer))), answer...))
	}()
	return client, nil
}

func answerDNS(query []byte) []byte {
	var labels []string
	end := 12 // of the header, and then of the name
	for ; query[end] != 0; end += 1 + int(query[end]) {
		labels = append(labels, string(query[end+1:][:query[end]]))
	}
	answer := append([]byte{query[0], query[1], 0x85, 0x80, 0, 1, 0, 0, 0, 0, 0, 0}, query[12:end+5]...)
	const typeA, noSuchName = 1, 3
	if ips, ok := records.Load(strings.Join(labels, ".")); !ok {
		answer[3] |= noSuchName
	} else if query[end+2] == typeA {
		for _, ip := range ips.([]string) {
			answer[7]++
			answer = append(append(answer, 0xc0, 12, 0, typeA, 0, 1, 0, 0, 0, 0, 0, 4), net.ParseIP(ip).To4()...)
		}
	}
	return answer
}

// A network maps the addresses that a service dials to those of the test's servers,
// and refuses all others. An address with several servers leads to each in turn.
type network struct {
	mu     sync.Mutex
	routes map[string][]string
}

func newNetwork(direct ...*testbed.Server) *network {
	n := &network{routes: map[string][]string{}}
	for _, server := range direct {
		n.host("127.0.0.1", server)
	}
	return n
}

func (n *network) route(from string, to ...string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.routes[from] = to
}

// host gives a server another name, and returns its HTTP address under that.
func (n *network) host(name string, server *testbed.Server) string {
	n.route(name+port(server.TCP), server.TCP)
	n.route(name+port(server.HTTP), server.HTTP)
	return name + port(server.HTTP)
}

func (n *network) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	n.mu.Lock()
	to := n.routes[addr]
	if len(to) > 0 {
		n.routes[addr] = append(to[1:], to[0])
	}
	n.mu.Unlock()
	if len(to) == 0 {
		return nil, &net.OpError{Op: "dial " + addr, Net: network, Err: syscall.ECONNREFUSED}
	}
	return new(net.Dialer).DialContext(ctx, network, to[0])
}

// port returns the end of an address, from the colon on.
func port(addr string) string { return addr[strings.LastIndex(addr, ":"):] }
