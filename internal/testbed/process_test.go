//go:build unix

package testbed

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestMain(m *testing.M) {
	Main(m, map[string]func([]string){
		"print": func(args []string) { fmt.Print(strings.Join(args, "\n")) },
		"echo":  echoRole,
		"parent": func([]string) {
			child := spawn(new(testing.T), "echo", nil)
			fmt.Println(child.WaitLine("at "))
			<-child.Done()
		},
	})
}

// echoRole echoes one connection, until SIGTERM.
func echoRole([]string) {
	term := make(chan os.Signal, 1)
	signal.Notify(term, syscall.SIGTERM)
	l, err := net.Listen("tcp", anyPort)
	exitOn(err)
	go func() {
		conn, err := l.Accept()
		exitOn(err)
		_, _ = io.Copy(conn, conn)
	}()
	fmt.Println("at", l.Addr())
	<-term
	fmt.Println("bye")
}

func dialEcho(t *testing.T, p *Process) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(p.WaitLine("at "), "at "))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	send(t, conn, "hello")
	expect(t, conn, "hello")
	return conn
}

func TestChildGetsItsArgumentsAndItsCompleteLinesAreKept(t *testing.T) {
	p := Spawn(t, "print", "--one", "two", "unfinished")
	require.NoError(t, p.Wait())
	require.Equal(t, []string{"--one", "two"}, p.Lines())
}

func TestChildSaysWhyItCannotStart(t *testing.T) {
	for cause, p := range map[string]*Process{
		`unknown role "nobody"`: Spawn(t, "nobody"),
		"no-such-flag":          Spawn(t, "nsqd", "--no-such-flag"),
	} {
		require.Error(t, p.Wait())
		require.Contains(t, p.Stderr(), cause)
	}
}

func TestKillGivesNoWarning(t *testing.T) {
	p := Spawn(t, "echo")
	p.WaitLine("at ")
	p.Kill()
	require.ErrorContains(t, p.Wait(), "killed")
	require.NotContains(t, p.Lines(), "bye")
}

func TestFrozenChildIsSilentUntilThawed(t *testing.T) {
	p := Spawn(t, "echo")
	conn := dialEcho(t, p)
	p.Freeze()
	// The signal takes a moment to reach every thread.
	require.Eventually(t, func() bool {
		_ = conn.SetDeadline(time.Now().Add(moment))
		_, _ = conn.Write([]byte("x"))
		_, err := conn.Read(make([]byte, 1))
		return os.IsTimeout(err)
	}, waitLimit, time.Millisecond)
	p.Thaw()
	expect(t, conn, "x")

	p.Freeze()
	require.NoError(t, p.Terminate())
	require.Contains(t, p.Lines(), "bye")
}

func TestChildDiesWithItsParent(t *testing.T) {
	parent := Spawn(t, "parent")
	conn := dialEcho(t, parent)
	parent.Kill()
	expectEOF(t, conn)
}
