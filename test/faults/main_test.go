package faults

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/standby"
	"github.com/colonymq/colony/internal/testbed"
)

func TestMain(m *testing.M) {
	// These tests mostly wait for NSQ's timers, so many can share a core. The
	// command line is parsed later, and still has the last word.
	if err := flag.Set("test.parallel", "16"); err != nil {
		panic(err)
	}
	testbed.Main(m, map[string]func([]string){"batch-worker": runBatchWorker, "worker": runWorker})
}

// inOwnProcess runs a test in a process of its own, where the heap and the
// goroutines are the test's alone.
func inOwnProcess(t *testing.T, test func()) {
	const env = "COLONY_FAULTS_TEST"
	if os.Getenv(env) == t.Name() {
		test()
		return
	}
	binary, err := os.Executable()
	require.NoError(t, err)
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := exec.CommandContext(t.Context(), binary, "-test.run="+pattern, "-test.v", "-test.timeout=3m")
	cmd.Env = append(os.Environ(), env+"="+t.Name())
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	require.Contains(t, string(out), "--- PASS: "+t.Name(), "the pattern selects the test")
}

// A worker is a service instance in a child process, which handles "job".
type worker struct {
	name, id  string
	broadcast bool
	consume   bool
	serial    bool // it has Concurrency(1)
}

func (w *world) start(k worker) *testbed.Process {
	w.t.Helper()
	return testbed.Spawn(w.t, "worker", "-lookupd", w.lookupd, "-name", k.name, "-id", k.id,
		fmt.Sprint("-broadcast=", k.broadcast), fmt.Sprint("-consume=", k.consume), fmt.Sprint("-serial=", k.serial))
}

// spawn starts a worker and returns once it is live.
func (w *world) spawn(k worker) *testbed.Process {
	w.t.Helper()
	p := w.start(k)
	p.WaitLine("live")
	return p
}

// runWorker prints "start PAYLOAD" for each job, does what the payload says,
// and prints "done PAYLOAD" if it gets that far. It prints only the start of a
// long payload.
func runWorker(args []string) {
	flags := flag.NewFlagSet("worker", flag.ExitOnError)
	lookupd, name, id := flags.String("lookupd", "", ""), flags.String("name", "", ""), flags.String("id", "", "")
	broadcast, consume := flags.Bool("broadcast", false, ""), flags.Bool("consume", false, "")
	serial := flags.Bool("serial", false, "")
	must(flags.Parse(args))
	s, err := colony.Open(standby.WithWaits(context.Background(), shortWaits), colony.Config{Name: *name, ID: *id, Lookupd: []string{*lookupd}})
	must(err)

	work := func(ctx context.Context, m colony.Message) ([]byte, error) {
		fmt.Printf("start %.64s\n", m.Payload)
		switch verb, _, _ := strings.Cut(string(m.Payload), " "); verb {
		case "poison":
			self, err := os.FindProcess(os.Getpid())
			must(err)
			must(self.Kill())
			select {}
		case "stream":
			must(s.Publish(ctx, s.NewResponse(m, "part", []byte("first"))))
			select {}
		case "hang":
			select {}
		case "nap":
			time.Sleep(10 * time.Millisecond)
		case "ask":
			_, err := s.Call(ctx, colony.Message{ContentType: "question"})
			must(err)
		}
		fmt.Printf("done %.64s\n", m.Payload)
		return []byte(*id), nil
	}
	var opts []colony.Option
	if *broadcast {
		opts = append(opts, colony.Broadcast())
	}
	if *serial {
		opts = append(opts, colony.Concurrency(1))
	}
	if *consume {
		must(s.Consume("job", func(ms <-chan colony.Message) error {
			fmt.Println("live")
			for m := range ms {
				_, _ = work(context.Background(), m) // it never fails
			}
			return nil
		}, opts...))
	}
	must(s.Handle("job", work, opts...))
	fmt.Println("live")
	time.Sleep(time.Hour) // until the test kills it
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}
