// Package testbed gives tests real failures: NSQ servers and services in child
// processes that can be killed or frozen, and network links that can be cut.
//
// A child is the test binary run again in a role, so a package that uses [Spawn]
// or [NewCluster] must call [Main] from its TestMain. Everything listens on
// loopback and is cleaned up with the test that made it.
//
// What starts or awaits a process fails the test with Fatal, and so belongs on
// the test's goroutine. The HTTP helpers take a [require.TestingT], and also work
// inside [require.EventuallyWithT].
package testbed

import (
	"fmt"
	"io"
	"os"
	"testing"
	"time"
)

const (
	roleEnv = "COLONY_TESTBED_ROLE"
	// serversEnv may name another test binary, to run nsqd and nsqlookupd. One without
	// the race detector makes a run with it much faster.
	serversEnv = "COLONY_TESTBED_SERVERS"

	// waitLimit bounds every wait. It is long because it only ends failing tests.
	waitLimit = 30 * time.Second
)

// mainCalled guards Spawn: without Main, a child would run the tests again and
// spawn children of its own.
var mainCalled bool

// Main runs the tests or, in a child, the role that [Spawn] named. The roles
// "nsqd" and "nsqlookupd" are built in. A child exits with status 0 when its role
// returns, and at once when its parent dies; its standard input is reserved for
// that.
//
// In the parent Main returns after the tests, and their result becomes the exit
// status when TestMain returns.
func Main(m *testing.M, roles map[string]func(args []string)) {
	mainCalled = true
	name := os.Getenv(roleEnv)
	if name == "" {
		m.Run()
		return
	}
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()

	switch role := roles[name]; {
	case name == roleNSQD:
		exitOn(runNSQD(os.Args[1:]))
	case name == roleLookupd:
		exitOn(runLookupd(os.Args[1:]))
	case role != nil:
		role(os.Args[1:])
	default:
		exitOn(fmt.Errorf("unknown role %q: pass it to Main", name))
	}
	os.Exit(0)
}

func exitOn(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "testbed:", err)
		os.Exit(1)
	}
}
