package testbed

import (
	"fmt"
	"math/rand/v2"
	"net"
	"strconv"
	"sync"
)

// The range lies below the ports that Linux (from 32768), macOS and Windows (from
// 49152) hand out, so no outgoing connection or listener on port 0 can take the
// port of a server while it is down.
const (
	firstPort = 20000
	lastPort  = 31999
	blockSize = 4 // the guard, then TCP, HTTP and HTTPS
)

// spawning keeps a child from starting while a port is being tried. Until it runs its
// program, a child holds all the parent's sockets open.
var spawning sync.Mutex

// portBlock reserves one server's ports against every other test, in this process
// or another: whoever listens on the first port of a block owns the rest. The
// kernel releases that lock however its holder dies.
type portBlock struct {
	guard            net.Listener
	tcp, http, https string
}

func reservePorts() (portBlock, error) {
	var err error
	for range 100 {
		var block portBlock
		if block, err = reserveBlock(firstPort + blockSize*rand.N((lastPort-firstPort+1)/blockSize)); err == nil {
			return block, nil
		}
	}
	return portBlock{}, fmt.Errorf("testbed: no free ports from %d to %d: %w", firstPort, lastPort, err)
}

func reserveBlock(base int) (portBlock, error) {
	addr := func(i int) string { return net.JoinHostPort(loopback, strconv.Itoa(base+i)) }
	guard, err := net.Listen("tcp", addr(0))
	if err != nil {
		return portBlock{}, err
	}
	// Other programs know nothing of the guard.
	spawning.Lock()
	defer spawning.Unlock()
	for i := 1; i < blockSize; i++ {
		l, err := net.Listen("tcp", addr(i))
		if err != nil {
			_ = guard.Close()
			return portBlock{}, err
		}
		_ = l.Close()
	}
	return portBlock{guard, addr(1), addr(2), addr(3)}, nil
}
