package testbed

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Server is an nsqd or nsqlookupd that keeps its addresses and its data across
// restarts. One goroutine at a time may control the servers of a cluster.
type Server struct {
	// The addresses, as host:port. Only an nsqd with a certificate serves HTTPS.
	TCP, HTTP, HTTPS string

	t        testing.TB
	role     string
	flags    []string
	guard    net.Listener
	dir      string     // of an nsqd
	lookupds []*Server  // of an nsqd
	runs     []*Process // the last is the current one; the others are kept for their logs
}

func newServer(t testing.TB, role string) *Server {
	t.Helper()
	ports, err := reservePorts()
	require.NoError(t, err)
	return &Server{
		TCP: ports.tcp, HTTP: ports.http, HTTPS: ports.https,
		t: t, role: role, guard: ports.guard,
		flags: []string{"--tcp-address=" + ports.tcp, "--http-address=" + ports.http},
	}
}

// Addrs returns all the server's addresses, for [Link.Cut] and [Link.Freeze].
func (s *Server) Addrs() []string { return []string{s.TCP, s.HTTP, s.HTTPS} }

// Running reports whether the server has a process, frozen or not.
func (s *Server) Running() bool { return len(s.runs) > 0 && !s.process().exited() }

// Start starts a server that is down, and returns once it listens. An nsqd is
// also listed by then, unless nsqlookupd is down or frozen.
func (s *Server) Start() {
	s.t.Helper()
	require.False(s.t, s.Running(), "testbed: the %s at %s is already running", s.role, s.HTTP)
	if s.dir != "" {
		require.NoError(s.t, os.MkdirAll(s.dir, 0o750))
	}
	s.runs = append(s.runs, spawn(s.t, s.role, s.flags))
	s.process().WaitLine(listening)
	for _, l := range s.lookupds {
		if l.Running() && !l.process().frozen.Load() {
			s.awaitListed(l)
		}
	}
}

// Stop ends the server cleanly: an nsqd writes its durable messages to disk.
func (s *Server) Stop() {
	s.t.Helper()
	if !s.Running() {
		return
	}
	const raceStatus = 66 // a clean exit, after the detector saw one of nsqd's own races
	err := s.process().Terminate()
	if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != raceStatus {
		require.NoError(s.t, err, "testbed: stop %v", s.process())
	}
}

// Kill ends the server with SIGKILL: an nsqd loses what it held in memory.
func (s *Server) Kill() { s.process().Kill() }

// Restart is Stop, if the server is running, and then Start.
func (s *Server) Restart() {
	s.t.Helper()
	s.Stop()
	s.Start()
}

// Freeze suspends the server; see [Process.Freeze].
func (s *Server) Freeze() { s.process().Freeze() }

// Thaw resumes a frozen server.
func (s *Server) Thaw() { s.process().Thaw() }

func (s *Server) process() *Process { return s.runs[len(s.runs)-1] }

// awaitListed looks for the node's TCP port, because a test may have it
// broadcast another host.
func (s *Server) awaitListed(lookupd *Server) {
	s.t.Helper()
	_, port, _ := net.SplitHostPort(s.TCP)
	for _, f := range s.flags {
		if p, ok := strings.CutPrefix(f, "--broadcast-tcp-port="); ok {
			port = p
		}
	}
	require.EventuallyWithT(s.t, func(t *assert.CollectT) {
		var list struct {
			Producers []struct {
				TCPPort int `json:"tcp_port"`
			}
		}
		getJSON(t, lookupd.HTTP, "/nodes", &list)
		var ports []string
		for _, p := range list.Producers {
			ports = append(ports, strconv.Itoa(p.TCPPort))
		}
		assert.Contains(t, ports, port)
	}, waitLimit, 5*time.Millisecond, "testbed: nsqlookupd does not list %v", s.process())
}

func (s *Server) cleanUp() {
	for _, p := range s.runs {
		p.cleanUp()
	}
	_ = s.guard.Close()
}
