package testbed

import (
	"os"

	"github.com/stretchr/testify/require"
)

// Wipe empties the disk of an nsqd that is down.
func (s *Server) Wipe() {
	s.t.Helper()
	require.False(s.t, s.Running(), "testbed: cannot wipe a running nsqd")
	require.NoError(s.t, os.RemoveAll(s.dir))
	require.NoError(s.t, os.Mkdir(s.dir, 0o700))
}
