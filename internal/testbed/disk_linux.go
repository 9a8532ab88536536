package testbed

import (
	"math"
	"syscall"
	"unsafe"

	"github.com/stretchr/testify/require"
)

// LimitFiles makes the server's writes fail where they would take a file past a
// size, as on a full disk. A size of 0 lifts the limit, and so does a restart.
func (s *Server) LimitFiles(size uint64) {
	s.t.Helper()
	limit := syscall.Rlimit{Cur: size, Max: math.MaxUint64}
	if size == 0 {
		limit.Cur = limit.Max
	}
	pid := s.process().cmd.Process.Pid
	_, _, errno := syscall.RawSyscall6(syscall.SYS_PRLIMIT64, uintptr(pid), syscall.RLIMIT_FSIZE, uintptr(unsafe.Pointer(&limit)), 0, 0, 0) //nolint:gosec // the call takes a pointer
	require.Zero(s.t, errno, "testbed: limit the files of %v: %v", s.process(), errno)
}
