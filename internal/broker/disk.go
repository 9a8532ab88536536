package broker

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wait"
)

const (
	// diskPoll is how often a node is asked about its disk while it is being used for
	// durable topics. nsqd answers OK before it writes to a channel, so what it accepts
	// between a failure and the next poll may be lost.
	diskPoll = 200 * time.Millisecond
	// diskRetry is the pause between the tests of a disk that has failed.
	diskRetry = 2 * time.Second
	// diskRoom is how many bytes a disk must take to pass the test.
	diskRoom = 4 << 20
)

// DiskErr returns the reason if some node's disk has failed and no attached node has
// one that works. The error is final if there is no other node to wait for.
func (c *Cluster) DiskErr() error {
	var causes []error
	nodes := c.Nodes()
	for _, n := range nodes {
		if err := n.Unhealthy(); err != nil {
			causes = append(causes, err)
		} else if n.Attachment() != 0 {
			return nil
		}
	}
	if len(causes) > 0 && len(causes) == len(nodes) {
		return finalError{errors.Join(causes...)}
	}
	return errors.Join(causes...)
}

// isDiskFailure reports whether an error frame says that a topic could not write a
// message. The only other cause of these codes is a topic that is being closed.
func isDiskFailure(frame []byte) bool {
	return bytes.Contains(frame, []byte("PUB_FAILED ")) && !bytes.HasSuffix(frame, []byte("exiting"))
}

// diskFailed makes the node unhealthy, and leaves damageMarker on it for the other
// instances. Only watchDisk makes it healthy again. nsqd's own report is not enough
// for that, because any queue's successful write resets it, even the pretended write
// of an ephemeral queue.
func (n *Node) diskFailed(ctx context.Context, reason string) {
	if n.Unhealthy() != nil {
		return
	}
	n.failedRun.Store(new(n.Run()))
	n.disk.set(fmt.Errorf("nsqd %s cannot write to its disk, and may have lost messages: %s; free some space in its --data-path", n, reason))
	n.checkDisk.Send()
	ctx, cancel := context.WithTimeout(ctx, 2*Stall)
	defer cancel()
	_ = n.mark(ctx, damageMarker) // testDisk tries again
}

// watchDisk looks for a failure of the node's disk, and then for its recovery, until
// the connection ends.
func (p *publisher) watchDisk() {
	n := p.node
	if p.limits.restarted.Load() {
		n.NoteRestart(p.life)
	}
	for wait.Sleep(p.life, diskPoll, nil) {
		if n.Unhealthy() == nil && !n.written.Load() {
			_ = wait.On(p.life).For(n.checkDisk) // the loop's condition sees the end of the connection
			continue
		}
		if cause := n.Unhealthy(); cause == nil {
			n.written.Store(false)
			_, _ = n.Stats(p.life, MarkerTopic, "") // any statistics say how the disk is
		} else if wait.Sleep(p.life, wait.Jitter(diskRetry), nil) && p.testDisk(cause) == nil {
			n.disk.set(nil)
		}
	}
}

// testDisk has nsqd write to its disk. It publishes to a topic without channels, for
// which nsqd answers only after the write, and first fills that topic's memory.
func (p *publisher) testDisk(cause error) (err error) {
	n, ctx := p.node, p.life
	if *n.failedRun.Load() == p.limits.run {
		if err := n.mark(ctx, damageMarker); err != nil {
			return err
		}
	}
	room := diskRoom
	if strings.Contains(cause.Error(), "file too large") {
		// The limit is on each file, so only a whole file shows that it has been lifted.
		if room, err = get[int](ctx, n.api, "/config/max_bytes_per_file", nil); err != nil {
			return err
		}
	}

	topic := names.StandIn(names.Own("disk-test", rand.Uint64())) // a Reaper removes it if this process dies
	defer func() { err = cmp.Or(err, n.api.change(ctx, "delete", topic, "")) }()
	err = n.createTopic(ctx, topic)
	size := min(p.limits.maxMessage, 256<<10)
	publish := func(path string, body []byte, total int) {
		for ; err == nil && total > 0; total -= len(body) {
			_, _, err = n.api.do(ctx, http.MethodPost, path, url.Values{"topic": {topic}}, body[:min(len(body), total)])
		}
	}
	publish("/mpub", bytes.Repeat([]byte("x\n"), size/2), 2*p.limits.memoryQueue)
	publish("/pub", make([]byte, size), room)
	return err
}
