package testbed

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Process is a child that runs one role.
type Process struct {
	t              testing.TB
	role           string
	cmd            *exec.Cmd
	stdout, stderr output
	frozen         atomic.Bool

	done chan struct{} // closed once the child has exited and its output is read
	err  error         // set before done is closed
}

// Spawn starts a child in one of the roles given to [Main]. When the test ends,
// the child is killed, and its standard error is logged if the test failed. A
// data race in the child fails the test.
func Spawn(t testing.TB, role string, args ...string) *Process {
	t.Helper()
	p := spawn(t, role, args)
	t.Cleanup(p.cleanUp)
	return p
}

func spawn(t testing.TB, role string, args []string) *Process {
	t.Helper()
	require.True(t, mainCalled, "testbed: call testbed.Main from this package's TestMain")
	require.NotEmpty(t, role, "testbed: a child needs a role")
	binary, err := os.Executable()
	require.NoError(t, err)
	if role == roleNSQD || role == roleLookupd {
		binary = cmp.Or(os.Getenv(serversEnv), binary)
	}

	p := &Process{t: t, role: role, cmd: exec.Command(binary, args...), done: make(chan struct{})}
	// By default the race detector delays every clean exit by a second.
	p.cmd.Env = append(os.Environ(), roleEnv+"="+role, "GORACE=atexit_sleep_ms=0 "+os.Getenv("GORACE"))
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	p.cmd.SysProcAttr = childAttributes()
	// cmd holds the pipe open until Wait returns, or until this process dies.
	_, err = p.cmd.StdinPipe()
	require.NoError(t, err)
	spawning.Lock()
	err = p.cmd.Start()
	spawning.Unlock()
	require.NoError(t, err, "testbed: start %s", role)
	go func() {
		p.err = p.cmd.Wait()
		close(p.done)
	}()
	return p
}

// String names the role and the process ID.
func (p *Process) String() string { return fmt.Sprintf("%s (pid %d)", p.role, p.cmd.Process.Pid) }

// Kill sends SIGKILL and returns once the child is gone.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // fails only if it is gone already
	<-p.done
}

// Terminate sends SIGTERM, thaws the child so that it can act on it, and waits
// as [Process.Wait] does.
func (p *Process) Terminate() error {
	p.t.Helper()
	_ = p.cmd.Process.Signal(syscall.SIGTERM) // Wait reports what became of it
	p.Thaw()
	return p.Wait()
}

// Freeze stops the child with SIGSTOP. Its sockets stay open, and the kernel still
// accepts connections and data for it.
func (p *Process) Freeze() {
	p.t.Helper()
	if !p.frozen.Swap(true) {
		require.NoError(p.t, freeze(p.cmd.Process), "testbed: freeze %v", p)
	}
}

// Thaw sends SIGCONT to a frozen child.
func (p *Process) Thaw() {
	p.t.Helper()
	if p.frozen.Swap(false) && !p.exited() {
		require.NoError(p.t, thaw(p.cmd.Process), "testbed: thaw %v", p)
	}
}

// Wait waits for the child to exit. It returns nil for status 0, and otherwise
// an [exec.ExitError]. A child that runs on for 30 s fails the test.
func (p *Process) Wait() error {
	p.t.Helper()
	select {
	case <-p.done:
	case <-time.After(waitLimit):
		p.t.Fatalf("testbed: %v did not exit within %v", p, waitLimit)
	}
	return p.err
}

// Done is closed once the child has exited and all its output has been read.
func (p *Process) Done() <-chan struct{} { return p.done }

// Lines returns the complete lines on the child's standard output so far.
func (p *Process) Lines() []string { return p.stdout.since(0) }

// WaitLine returns the first line of standard output that starts with prefix,
// waiting for it if need be. It fails the test if the child exits without one,
// or after 30 s.
func (p *Process) WaitLine(prefix string) string {
	p.t.Helper()
	deadline := time.Now().Add(waitLimit)
	for seen := 0; ; time.Sleep(2 * time.Millisecond) {
		exited := p.exited() // read first, so that the lines below are then the last
		lines := p.stdout.since(seen)
		seen += len(lines)
		if i := slices.IndexFunc(lines, func(l string) bool { return strings.HasPrefix(l, prefix) }); i >= 0 {
			return lines[i]
		}
		if exited {
			p.t.Fatalf("testbed: %v ended (%v) without printing %q", p, p.cmd.ProcessState, prefix)
		}
		if time.Now().After(deadline) {
			p.t.Fatalf("testbed: %v did not print %q within %v", p, prefix, waitLimit)
		}
	}
}

// Stderr returns the complete lines on the child's standard error so far.
func (p *Process) Stderr() string { return strings.Join(p.stderr.since(0), "\n") }

func (p *Process) exited() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

func (p *Process) isServer() bool { return p.role == roleNSQD || p.role == roleLookupd }

// maxLogged keeps a server that repeats a complaint from burying the failure.
const maxLogged = 40

func (p *Process) cleanUp() {
	p.Kill()
	stderr := p.Stderr()
	// nsqd has races of its own, such as on reconnecting to nsqlookupd.
	if !p.isServer() && strings.Contains(stderr, "WARNING: DATA RACE") {
		p.t.Errorf("testbed: data race in %v", p)
	}
	if p.t.Failed() && stderr != "" {
		if lines := p.stderr.since(0); len(lines) > maxLogged && p.isServer() {
			stderr = fmt.Sprintf("%s\n(and %d more lines)", strings.Join(lines[:maxLogged], "\n"), len(lines)-maxLogged)
		}
		p.t.Logf("standard error of %v:\n%s", p, stderr)
	}
}
