package main

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"
	"github.com/stretchr/testify/require"
)

const patience = 30 * time.Second

func TestMain(m *testing.M) { testscript.Main(m, map[string]func(){"colony": main}) }

// TestScripts runs the program as a process of its own, against real servers
// and services. Beside testscript's commands, a script has the methods of
// [world] that are named here.
func TestScripts(t *testing.T) {
	if testing.Short() {
		t.Skip("it starts hundreds of processes; internal/ops and internal/gateway test the same code")
	}
	t.Parallel()
	commands := map[string]func(*testscript.TestScript, bool, []string){}
	for name, command := range map[string]func(*world, []string){
		"exits": (*world).exits, "start": (*world).start, "interrupt": (*world).interrupt, "ended": (*world).ended,
		"await": (*world).await, "until": (*world).until, "capture": (*world).capture, "numbers": (*world).numbers,
		"answer": (*world).answer, "cluster": (*world).startCluster, "addnode": (*world).addNode, "serve": (*world).serve,
		"behave": (*world).behave, "announce": (*world).announce, "shutdown": (*world).shutdown, "get": (*world).get,
		"channels": (*world).channels, "pub": (*world).pub, "bury": (*world).bury, "crash": (*world).crash,
		"silent": (*world).silent, "read": (*world).read, "channel": (*world).channel,
		"post": (*world).post, "terminate": (*world).terminate, "unescape": (*world).unescape, "oneline": (*world).oneLine,
	} {
		commands[name] = func(ts *testscript.TestScript, neg bool, args []string) {
			if neg {
				ts.Fatalf("unsupported: ! %s", name)
			}
			w := ts.Value(worldKey{}).(*world)
			w.ts = ts
			command(w, args)
		}
	}
	testscript.Run(t, testscript.Params{Dir: "testdata", Cmds: commands, Setup: func(env *testscript.Env) error {
		// Until a script has a cluster, no command can fall back on the default ports.
		env.Setenv("COLONY_LOOKUPD", "no-cluster-yet:0")
		env.Setenv("GORACE", "atexit_sleep_ms=0")
		env.Values[worldKey{}] = newWorld(env.T().(testing.TB))
		return nil
	}})
}

type worldKey struct{}

// A process is a colony command that runs while the script goes on.
type process struct {
	*exec.Cmd
	stdin *os.File
	done  chan struct{}
}

// exits CODE ARG... runs colony, and expects that exit code.
func (w *world) exits(args []string) {
	code := 0
	err := w.ts.Exec("colony", args[1:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		code, err = exit.ExitCode(), nil
	}
	w.ts.Check(err)
	w.expectCode(code, args[0])
}

func (w *world) expectCode(got int, want string) {
	if strconv.Itoa(got) != want {
		w.ts.Fatalf("exit code %d, want %s", got, want)
	}
}

// start NAME ARG... starts colony, with its output in NAME.out and NAME.err.
func (w *world) start(args []string) {
	p := &process{Cmd: exec.Command("colony", args[1:]...), done: make(chan struct{})}
	p.Dir, p.Env = w.ts.MkAbs("."), []string{"COLONY_LOOKUPD=" + w.ts.Getenv("COLONY_LOOKUPD"), "GORACE=" + w.ts.Getenv("GORACE")}
	if token := w.ts.Getenv(tokenVariable); token != "" {
		p.Env = append(p.Env, tokenVariable+"="+token)
	}
	p.Stdout, p.Stderr = w.create(args[0]+".out"), w.create(args[0]+".err")
	stdin, typed, err := os.Pipe()
	w.ts.Check(err)
	defer stdin.Close()
	p.Stdin, p.stdin = stdin, typed
	w.ts.Check(p.Start())
	go func() { _ = p.Wait(); close(p.done) }()
	w.ts.Defer(func() { _ = p.Process.Kill(); <-p.done; typed.Close() })
	w.processes[args[0]] = p
}

// answer NAME TEXT gives a started process a line of input.
func (w *world) answer(args []string) {
	_, err := fmt.Fprintln(w.processes[args[0]].stdin, args[1])
	w.ts.Check(err)
}

// interrupt NAME CODE is Ctrl-C, and then ended.
func (w *world) interrupt(args []string) {
	w.ts.Check(w.processes[args[0]].Process.Signal(syscall.SIGINT))
	w.ended(args)
}

// terminate NAME sends SIGTERM, and does not wait.
func (w *world) terminate(args []string) {
	w.ts.Check(w.processes[args[0]].Process.Signal(syscall.SIGTERM))
}

// crash NAME kills a started process, unless it has ended.
func (w *world) crash(args []string) {
	p := w.processes[args[0]]
	_ = p.Process.Kill()
	<-p.done
}

// ended NAME CODE waits for a started process, and expects that exit code.
func (w *world) ended(args []string) {
	p := w.processes[args[0]]
	select {
	case <-p.done:
		w.ts.Logf("%s", w.ts.ReadFile(args[0]+".err"))
		w.expectCode(p.ProcessState.ExitCode(), args[1])
	case <-time.After(patience):
		w.ts.Fatalf("%s is still running", args[0])
	}
}

// await COUNT PATTERN FILE waits until a file has that many different matches.
func (w *world) await(args []string) {
	want, pattern := w.number(args[0]), regexp.MustCompile("(?m)"+args[1])
	w.poll(args[1], func() (string, bool) {
		text, matches := w.ts.ReadFile(args[2]), map[string]bool{}
		for _, match := range pattern.FindAllString(text, -1) {
			matches[match] = true
		}
		return text, len(matches) >= want
	})
}

// until PATTERN ARG... runs colony until its standard output matches.
func (w *world) until(args []string) {
	pattern := regexp.MustCompile("(?m)" + args[0])
	w.poll(args[0], func() (string, bool) {
		err := w.ts.Exec("colony", args[1:]...)
		text := w.ts.ReadFile("stdout")
		return text, err == nil && pattern.MatchString(text)
	})
}

func (w *world) poll(what string, look func() (text string, ok bool)) {
	for deadline := time.Now().Add(patience); ; time.Sleep(25 * time.Millisecond) {
		text, ok := look()
		if ok {
			return
		}
		if time.Now().After(deadline) {
			w.ts.Fatalf("never saw %s in:\n%.2000s", what, text)
		}
	}
}

// capture VARIABLE PATTERN FILE sets a variable to the pattern's group.
func (w *world) capture(args []string) {
	w.await([]string{"1", args[1], args[2]})
	w.ts.Setenv(args[0], regexp.MustCompile("(?m)" + args[1]).FindStringSubmatch(w.ts.ReadFile(args[2]))[1])
}

// numbers N FILE writes the lines 1 to N.
func (w *world) numbers(args []string) {
	var text strings.Builder
	for i := range w.number(args[0]) {
		fmt.Fprintln(&text, i+1)
	}
	w.ts.Check(os.WriteFile(w.ts.MkAbs(args[1]), []byte(text.String()), 0o600))
}

// oneline N FILE writes N bytes without a newline.
func (w *world) oneLine(args []string) {
	w.ts.Check(os.WriteFile(w.ts.MkAbs(args[1]), []byte(strings.Repeat("x", w.number(args[0]))), 0o600))
}

// unescape VARIABLE TEXT sets a variable to text that has Go's escapes, and writes a file
// of the same name and content.
func (w *world) unescape(args []string) {
	text, err := strconv.Unquote(`"` + args[1] + `"`)
	w.ts.Check(err)
	if !strings.Contains(text, "\x00") {
		w.ts.Setenv(args[0], text)
	}
	w.ts.Check(os.WriteFile(w.ts.MkAbs(args[0]), []byte(text), 0o600))
}

func (w *world) number(text string) int {
	n, err := strconv.Atoi(text)
	w.ts.Check(err)
	return n
}

func (w *world) create(name string) *os.File {
	f, err := os.OpenFile(w.ts.MkAbs(name), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	require.NoError(w.t, err)
	w.ts.Defer(func() { f.Close() })
	return f
}
