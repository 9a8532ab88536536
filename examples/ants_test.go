//go:build unix

package examples

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonytest"
)

const patience, poll = 30 * time.Second, 10 * time.Millisecond

func TestTheAntPrograms(t *testing.T) {
	bin := t.TempDir()
	output, err := exec.Command("go", "build", "-o", bin, "./anthill", "./anteater", "./honeybadger").CombinedOutput()
	require.NoError(t, err, "%s", output)

	for _, order := range []string{
		"anthill anteater honeybadger", "anthill honeybadger anteater",
		"anteater anthill honeybadger", "anteater honeybadger anthill",
		"honeybadger anthill anteater", "honeybadger anteater anthill",
	} {
		t.Run(order, func(t *testing.T) {
			t.Parallel()
			cluster := colonytest.NewCluster(t)
			watcher := cluster.Service("watcher")
			programs := map[string]*program{}
			for name := range strings.FieldsSeq(order) {
				programs[name] = start(t, filepath.Join(bin, name), cluster.Lookupd())
				require.Eventually(t, func() bool { return working(watcher, name) }, patience, poll, name)
			}

			// The first ant gets through, even if nobody was there for it or its bee.
			programs["anteater"].await(t, `"honeybadger" says "bee for ant 1: ouch"`)
			for name := range strings.FieldsSeq(order) {
				programs[name].interrupt(t)
			}
			assert.Equal(t, 1, strings.Count(programs["anteater"].output(), `ate "ant 1"`))
			assert.Equal(t, 1, strings.Count(programs["honeybadger"].output(), `stung by "bee for ant 1"`))
		})
	}

	for _, name := range []string{"anthill", "anteater", "honeybadger"} {
		t.Run(name+" stops while it waits for NSQ", func(t *testing.T) {
			t.Parallel()
			silent, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
			require.NoError(t, err)
			defer silent.Close()
			p := start(t, filepath.Join(bin, name), silent.Addr().String())

			require.NoError(t, silent.SetDeadline(time.Now().Add(patience)))
			conn, err := silent.Accept()
			require.NoError(t, err)
			defer conn.Close()
			p.interrupt(t)
		})
	}
}

// working reports whether a service has started to emit or consume.
func working(watcher *colony.Service, name string) bool {
	for _, m := range watcher.Members() {
		if m.Name == name && (len(m.Consumes) > 0 || name == "anthill" && len(m.Announces) > 0) {
			return true
		}
	}
	return false
}

// A program is a process whose output goes to a file.
type program struct {
	*exec.Cmd
	log string
}

func start(t *testing.T, path, lookupd string) *program {
	p := &program{exec.CommandContext(t.Context(), path, "-lookupd", lookupd), filepath.Join(t.TempDir(), "log")}
	log, err := os.Create(p.log)
	require.NoError(t, err)
	defer log.Close()
	p.Stdout, p.Stderr = log, log
	require.NoError(t, p.Start())
	t.Cleanup(func() { _ = p.Wait() }) // after a failure, the test's context has killed it
	return p
}

func (p *program) output() string {
	output, _ := os.ReadFile(p.log) // the assertions on it fail if it cannot be read
	return string(output)
}

func (p *program) await(t *testing.T, text string) {
	require.EventuallyWithT(t, func(t *assert.CollectT) { assert.Contains(t, p.output(), text) }, patience, poll)
}

// interrupt sends Ctrl-C, and requires a clean exit.
func (p *program) interrupt(t *testing.T) {
	require.NoError(t, p.Process.Signal(os.Interrupt))
	defer time.AfterFunc(patience/2, func() { _ = p.Process.Kill() }).Stop()
	err := p.Wait()
	require.NoError(t, err, "%s: %s", p.Path, p.output())
	assert.NotContains(t, p.output(), "ERROR")
}
