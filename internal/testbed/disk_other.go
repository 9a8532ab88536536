//go:build !linux

package testbed

// LimitFiles skips the test, since only Linux can limit another process's files.
func (s *Server) LimitFiles(uint64) { s.t.Skip("testbed: limiting a server's files needs Linux") }
