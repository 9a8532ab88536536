package upgrade

import (
	"archive/zip"
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	// release is the commit from which users upgrade.
	release = "1f08de1"
	root    = "../.."
	source  = "test/upgrade/testdata/worker"

	// patience bounds every wait. It is long because it only ends failing tests.
	patience = 40 * time.Second
)

// programs has the paths of the worker, built against each version.
type programs struct{ old, current string }

func build(t *testing.T) programs {
	if os.Getenv("COLONY_TEST_INSTALL") == "" {
		t.Skip("builds the first release; set COLONY_TEST_INSTALL=1, as .ci/run does")
	}
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("needs git, to get the first release")
	}
	if out, err := exec.CommandContext(t.Context(), "git", "-C", root, "cat-file", "-e", release+"^{commit}").CombinedOutput(); err != nil {
		t.Skipf("needs a clone whose history has the first release, commit %s: %s", release, out)
	}
	archive := run(t, root, "git", "archive", "--format=zip", release)
	files, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	require.NoError(t, err)
	tree, bin := t.TempDir(), t.TempDir()
	require.NoError(t, os.CopyFS(tree, files))
	require.NoError(t, os.CopyFS(filepath.Join(tree, source), os.DirFS(filepath.Join(root, source))))

	p := programs{old: filepath.Join(bin, "old.exe"), current: filepath.Join(bin, "current.exe")}
	for dir, program := range map[string]string{tree: p.old, root: p.current} {
		// With -trimpath, the build cache serves a tree in a new directory too.
		run(t, dir, "go", "build", "-trimpath", "-buildvcs=false", "-o", program, "./"+source)
	}
	return p
}

// run returns the standard output of a command that must succeed.
func run(t *testing.T, dir, name string, args ...string) []byte {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	stdout, err := cmd.Output()
	require.NoError(t, err, "%s\n%s", cmd, &stderr)
	return stdout
}

// A worker is a running instance of the program in testdata.
type worker struct {
	t        *testing.T
	id       string
	commands io.WriteCloser
	results  chan string // closed when the process has ended
	exit     error       // set before results is closed

	mu  sync.Mutex
	ran map[string]bool // by content type and payload
}

// start returns once the worker is live. It is killed when the test ends.
func start(t *testing.T, program, lookupd, name, id string) *worker {
	t.Helper()
	w := &worker{t: t, id: id, results: make(chan string, 1), ran: map[string]bool{}}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), program, lookupd, name, id)
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	w.commands, err = cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	go func() {
		defer close(w.results)
		w.read(stdout)
		w.exit = cmd.Wait()
	}()
	t.Cleanup(func() {
		for range w.results {
		}
		if t.Failed() {
			t.Logf("log of %s:\n%.3000s", id, &stderr)
		}
	})
	w.result("start")
	return w
}

func (w *worker) read(stdout io.Reader) {
	for lines := bufio.NewScanner(stdout); lines.Scan(); {
		if event, ok := strings.CutPrefix(lines.Text(), "ran "); ok {
			w.mu.Lock()
			w.ran[event] = true
			w.mu.Unlock()
		} else {
			w.results <- lines.Text()
		}
	}
}

// do returns the result of a command that must succeed.
func (w *worker) do(words ...any) string {
	w.t.Helper()
	command := fmt.Sprintln(words...)
	_, err := io.WriteString(w.commands, command)
	require.NoError(w.t, err)
	return w.result(strings.TrimSpace(command))
}

func (w *worker) result(of string) string {
	w.t.Helper()
	line := w.next(of)
	result, ok := strings.CutPrefix(line, "ok ")
	require.True(w.t, ok, "%s: %s: %s", w.id, of, line)
	return result
}

// next returns the next result, or "" once the process has ended.
func (w *worker) next(of string) (line string) {
	w.t.Helper()
	select {
	case line = <-w.results:
	case <-time.After(patience):
		w.t.Fatalf("%s: %s did not end within %v", w.id, of, patience)
	}
	return line
}

// stop shuts the worker down.
func (w *worker) stop() {
	w.t.Helper()
	require.NoError(w.t, w.commands.Close())
	require.Empty(w.t, w.next("shutdown"))
	require.NoError(w.t, w.exit, "the shutdown of %s", w.id)
}

func (w *worker) hasRun(event string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.ran[event]
}
