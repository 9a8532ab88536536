package testbed

import (
	"context"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// moment is how long a test watches for something that must not happen.
const moment = 50 * time.Millisecond

func TestCutClosesAndRefusesOnlyItsAddresses(t *testing.T) {
	link := NewLink(t)
	client, server, addr := connect(t, link)
	otherClient, otherServer, _ := connect(t, link)
	read := readAsync(client)

	link.Cut(addr)
	require.ErrorIs(t, <-read, syscall.ECONNRESET)
	expectEOF(t, server)
	_, err := link.Dial(t.Context(), "tcp", addr)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	send(t, otherClient, "fine")
	expect(t, otherServer, "fine")

	link.Heal()
	_, err = link.Dial(t.Context(), "tcp", addr)
	require.NoError(t, err)
}

func TestFreezeStallsUntilTheDeadlineAndLosesNothing(t *testing.T) {
	link := NewLink(t)
	client, server, addr := connect(t, link)
	read := readAsync(client)
	expectSilence(t, server) // also lets that read reach the socket

	link.Freeze()
	send(t, server, "held")
	require.Never(t, func() bool { return len(read) > 0 }, moment, time.Millisecond)
	require.NoError(t, client.SetDeadline(time.Now().Add(moment)))
	require.ErrorIs(t, <-read, os.ErrDeadlineExceeded)
	_, err := client.Write([]byte("never sent"))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	ctx, cancel := context.WithTimeout(t.Context(), moment)
	defer cancel()
	_, err = link.Dial(ctx, "tcp", addr)
	require.ErrorIs(t, err, context.DeadlineExceeded)

	require.NoError(t, client.SetDeadline(time.Time{}))
	go func() { _, _ = client.Write([]byte("late")) }()
	expectSilence(t, server)
	link.Heal()
	expect(t, server, "late")
	expect(t, client, "held")
}

func TestCloseWhileFrozenArrivesAtHeal(t *testing.T) {
	link := NewLink(t)
	client, server, addr := connect(t, link)
	read := readAsync(client)
	expectSilence(t, server)

	link.Freeze(addr)
	require.NoError(t, client.Close())
	require.ErrorIs(t, <-read, net.ErrClosed)
	expectSilence(t, server)
	link.Heal()
	expectEOF(t, server)
}

func connect(t *testing.T, link *Link) (client, server net.Conn, addr string) {
	t.Helper()
	l, err := net.Listen("tcp", anyPort)
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	client, err = link.Dial(t.Context(), "tcp", l.Addr().String())
	require.NoError(t, err)
	server, err = l.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = server.Close() })
	return client, server, l.Addr().String()
}

func readAsync(conn net.Conn) chan error {
	result := make(chan error, 1)
	go func() {
		_, err := conn.Read(make([]byte, 2))
		result <- err
	}()
	return result
}

func send(t *testing.T, conn net.Conn, text string) {
	t.Helper()
	_, err := io.WriteString(conn, text)
	require.NoError(t, err)
}

func expect(t *testing.T, conn net.Conn, text string) {
	t.Helper()
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(waitLimit)))
	got := make([]byte, len(text))
	_, err := io.ReadFull(conn, got)
	require.NoError(t, err)
	require.Equal(t, text, string(got))
}

func expectSilence(t *testing.T, conn net.Conn) {
	t.Helper()
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(moment)))
	require.ErrorIs(t, <-readAsync(conn), os.ErrDeadlineExceeded)
}

func expectEOF(t *testing.T, conn net.Conn) {
	t.Helper()
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(waitLimit)))
	require.ErrorIs(t, <-readAsync(conn), io.EOF)
}
