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

func freeze(p *os.Process) error { return p.Signal(syscall.SIGSTOP) }

func thaw(p *os.Process) error { return p.Signal(syscall.SIGCONT) }
