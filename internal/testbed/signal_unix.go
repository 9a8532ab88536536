//go:build unix

package testbed

import (
	"os"
	"syscall"
)

// childAttributes puts a child in its own process group. A frozen child cannot
// see its standard input close, but when the parent's death orphans a group with
// a stopped member, the kernel sends it SIGHUP and SIGCONT.
func childAttributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setpgid: true} }

// freeze returns once all threads have stopped. On a busy machine they run on for a while
// after the signal.
func freeze(p *os.Process) error {
	err := p.Signal(syscall.SIGSTOP)
	if err == nil {
		_, err = syscall.Wait4(p.Pid, nil, syscall.WUNTRACED, nil)
	}
	return err
}

func thaw(p *os.Process) error { return p.Signal(syscall.SIGCONT) }
