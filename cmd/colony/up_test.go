//go:build unix

package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

// An upRun is one run of `colony up --data-dir`.
type upRun struct {
	t       *testing.T
	cmd     *exec.Cmd
	Lookupd string
	NSQD    []string
}

func startUp(t *testing.T, dir string, command ...string) *upRun {
	t.Helper()
	u := &upRun{t: t, cmd: exec.CommandContext(t.Context(), command[0], append(command[1:], "up", "--json", "--data-dir", dir,
		"--nsqd-tcp-port=0", "--nsqd-http-port=0", "--lookupd-tcp-port=0", "--lookupd-http-port=0", "--admin-port=0")...)}
	u.cmd.Stderr = t.Output()
	stdout, err := u.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, u.cmd.Start())
	t.Cleanup(func() { _ = u.cmd.Wait() }) // the end of the test's context has killed it
	require.NoError(t, json.NewDecoder(bufio.NewReader(stdout)).Decode(u))
	return u
}

func (u *upRun) end(signal syscall.Signal) error {
	require.NoError(u.t, u.cmd.Process.Signal(signal))
	return u.cmd.Wait()
}

// as runs f with an instance of a service, which it then shuts down.
func (u *upRun) as(name string, f func(*colony.Service)) {
	s, err := colony.Open(u.t.Context(), colony.Config{Name: name, Lookupd: []string{u.Lookupd}, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(u.t, err)
	defer func() { assert.NoError(u.t, s.Shutdown(context.Background())) }()
	f(s)
}

// handles requires that a service gets n different orders, none before its time.
func (u *upRun) handles(service string, n int) {
	var mu sync.Mutex
	got := map[string]bool{}
	u.as(service, func(s *colony.Service) {
		require.NoError(u.t, s.Handle("order", func(_ context.Context, m colony.Message) ([]byte, error) {
			assert.False(u.t, time.Now().Before(m.NotBefore))
			mu.Lock()
			defer mu.Unlock()
			got[string(m.Payload)] = true
			return nil, nil
		}))
		require.EventuallyWithT(u.t, func(t *assert.CollectT) {
			mu.Lock()
			defer mu.Unlock()
			assert.Equal(t, n, len(got), "orders at %s", service)
		}, patience, 20*time.Millisecond)
	})
}

func (u *upRun) publish(n int, notBefore time.Time) {
	u.as("shop", func(s *colony.Service) {
		orders := make([]colony.Message, n)
		for i := range orders {
			orders[i] = s.NewMessage("order", []byte(strconv.Itoa(i)))
			orders[i].NotBefore = notBefore
		}
		require.NoError(u.t, s.Publish(u.t.Context(), orders...))
	})
}

func TestUpKeepsItsBacklog(t *testing.T) {
	t.Parallel()
	program := filepath.Join(t.TempDir(), "colony")
	out, err := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-o", program, ".").CombinedOutput()
	require.NoError(t, err, "%s", out)

	t.Run("when it is killed", func(t *testing.T) {
		t.Parallel()
		dir, services := t.TempDir(), []string{"billing", "shipping"}
		first := startUp(t, dir, program)
		for _, service := range services {
			first.handles(service, 0)
		}
		first.publish(100_000, time.Time{})
		time.Sleep(5 * time.Second) // the promise is for what was accepted so long ago
		require.Error(t, first.end(syscall.SIGKILL))

		// Without their channels, the first service would take the events of both.
		second := startUp(t, dir, program)
		assert.Equal(t, first.NSQD, second.NSQD, "the node keeps its identity")
		for _, service := range services {
			second.handles(service, 100_000)
		}
	})

	t.Run("with delayed events, when its terminal closes", func(t *testing.T) {
		t.Parallel()
		dir := t.TempDir()
		first := startUp(t, dir, program)
		first.handles("billing", 0)
		first.publish(100_000, time.Now().Add(5*time.Second))
		require.NoError(t, first.cmd.Process.Signal(syscall.SIGHUP))
		require.NoError(t, first.end(syscall.SIGHUP))
		startUp(t, dir, program).handles("billing", 100_000)
	})

	t.Run("and goes on under nohup", func(t *testing.T) {
		t.Parallel()
		if _, err := exec.LookPath("nohup"); errors.Is(err, exec.ErrNotFound) {
			t.Skip("needs nohup")
		}
		u := startUp(t, t.TempDir(), "nohup", program)
		require.NoError(t, u.cmd.Process.Signal(syscall.SIGHUP))
		u.publish(1, time.Time{})
		u.handles("billing", 1)
		require.NoError(t, u.end(syscall.SIGTERM))
	})
}
