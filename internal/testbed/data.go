package testbed

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"

	"github.com/stretchr/testify/require"
)

// Wipe empties the disk of an nsqd that is down.
func (s *Server) Wipe() {
	s.t.Helper()
	require.False(s.t, s.Running(), "testbed: cannot wipe a running nsqd")
	require.NoError(s.t, os.RemoveAll(s.dir))
	require.NoError(s.t, os.Mkdir(s.dir, 0o700))
}

// RepeatQueued makes an nsqd that is down read the one message in a channel's queue n times,
// as it may after a kill.
func (s *Server) RepeatQueued(topic, channel string, n int) {
	s.t.Helper()
	require.False(s.t, s.Running(), "testbed: cannot change the disk of a running nsqd")
	queue := filepath.Join(s.dir, topic+":"+channel+".diskqueue.")
	message, err := os.ReadFile(queue + "000000.dat")
	require.NoError(s.t, err)
	require.NoError(s.t, os.WriteFile(queue+"000000.dat", bytes.Repeat(message, n), 0o600))
	require.NoError(s.t, os.WriteFile(queue+"meta.dat", fmt.Appendf(nil, "%d\n0,0\n0,%d\n", n, n*len(message)), 0o600))
}
