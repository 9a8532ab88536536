package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"syscall"
)

const childEnv = "COLONY_BENCH_CHILD" // holds an order, as JSON

// An order tells a child process what to be.
type order struct {
	Role    string
	Brokers brokers
}

// spawn runs this program again in a role, and returns once it is listening.
func (t *trial) spawn(role string) (a addresses) {
	self, err := os.Executable()
	t.check(err)
	o, err := json.Marshal(order{role, t.brokers})
	t.check(err)
	cmd := exec.Command(self)
	cmd.Env, cmd.Stderr = append(os.Environ(), childEnv+"="+string(o)), os.Stderr
	lifeline, err := cmd.StdinPipe()
	t.check(err)
	out, err := cmd.StdoutPipe()
	t.check(err)
	t.check(cmd.Start())
	t.cleanup(func() {
		lifeline.Close()
		if err := cmd.Wait(); err != nil {
			t.fail(fmt.Errorf("%s: %w", role, err))
		}
	})
	if err := json.NewDecoder(out).Decode(&a); err != nil {
		t.check(fmt.Errorf("%s did not start: %w", role, err))
	}
	return a
}

// child plays its role until its standard input closes, which happens however the parent ends.
func child() error {
	// Ctrl-C reaches the whole process group. Outliving the parent by a moment leaves time to remove the data.
	signal.Ignore(os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT, syscall.SIGPIPE)
	var o order
	if err := json.Unmarshal([]byte(os.Getenv(childEnv)), &o); err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "colony-bench-")
	if err != nil {
		return err
	}
	_, err = runTrial(func(t *trial) result {
		t.brokers = o.Brokers
		t.check(json.NewEncoder(os.Stdout).Encode(t.play(o.Role, dir)))
		_, _ = io.Copy(io.Discard, os.Stdin) // any end of the input means that the parent has gone
		return result{}
	}, work{})
	if os.RemoveAll(dir) != nil { // the broker is still running, and may just have made a file
		err = errors.Join(err, os.RemoveAll(dir))
	}
	return err
}

func (t *trial) play(role, dir string) (a addresses) {
	switch role {
	case "nsqlookupd":
		return t.serveLookupd()
	case "nsqd":
		return t.serveNSQD(dir)
	case "nats-server":
		return t.serveNATS(dir)
	case "gateway":
		return t.serveGateway()
	case "echo server":
		return t.serveEcho()
	case "colony responder":
		colonyResponder(t)
	case "micro responder":
		microResponder(t)
	}
	return a
}
