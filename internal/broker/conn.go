package broker

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/pool"
)

const (
	// handshakeTimeout covers dialling, TLS and AUTH.
	handshakeTimeout = 5 * time.Second
	// subscribeTimeout covers SUB. Before nsqd creates a topic it asks every
	// nsqlookupd, and by default waits 5 s for one that is frozen.
	subscribeTimeout = 12 * time.Second
	// slowHeartbeat lets a connection outlast a short freeze of this process. nsqd
	// disconnects a client that leaves two heartbeats unanswered.
	slowHeartbeat = 5 * time.Second
	// frameOverhead is generous room for nsqd's own fields and error texts.
	frameOverhead = 4096
)

var heartbeat = []byte("_heartbeat_")

// A conn is a TCP connection to nsqd that has been through the handshake. It
// closes itself when nsqd falls silent.
type conn struct {
	socket      net.Conn
	agent       string    // its user agent, which tells it from all others in nsqd's statistics
	w           io.Writer // the socket, or TLS over it
	r           *bufio.Reader
	frame       []byte // the last that was read
	skip        int    // bytes at its end that are still to come; see fill
	buffer      int    // the size of nsqd's output buffer
	leftover    leftover
	maxFrame    int
	maxReady    int
	readTimeout time.Duration
	opened      time.Time
	lastFrame   atomic.Int64 // when the last frame came, as a duration since opened

	life context.Context // its cause says why the connection ended
	fail context.CancelCauseFunc
}

// dial connects, and subscribes unless the topic is empty. The connection ends
// with ctx.
func (n *Node) dial(ctx context.Context, limits *limits, interval time.Duration, topic, channel string) (*conn, error) {
	interval = min(interval, limits.maxHeartbeat)
	c := &conn{buffer: limits.outputBuffer(topic), maxFrame: limits.maxMessage + frameOverhead, readTimeout: interval * 5 / 2, opened: time.Now()}
	c.agent = fmt.Sprintf("colony via %s (%08x)", n, rand.Uint32())
	c.life, c.fail = context.WithCancelCause(ctx)
	timeout := time.AfterFunc(handshakeTimeout, func() { c.fail(errors.New("no answer to the handshake")) })
	defer timeout.Stop()

	socket, err := n.cluster.config.Dial(c.life, "tcp", limits.tcp)
	if err != nil {
		return nil, unreachable{c.end(err)}
	}
	c.socket, c.w, c.r = socket, socket, bufio.NewReaderSize(socket, 16<<10)
	n.cluster.running.Go(c.watch)

	err = c.handshake(n, interval, limits)
	if err == nil && topic != "" {
		timeout.Reset(subscribeTimeout)
		_, err = c.roundTrip(nsq.Subscribe(limits.name(topic), limits.name(channel)))
	}
	if err != nil {
		return nil, c.end(err)
	}
	return c, nil
}

func (c *conn) handshake(n *Node, interval time.Duration, limits *limits) error {
	config := &n.cluster.config
	identify, err := nsq.Identify(map[string]any{
		"client_id":           config.ClientID,
		"user_agent":          c.agent,
		"feature_negotiation": true,
		"tls_v1":              config.TLS != nil,
		"heartbeat_interval":  interval.Milliseconds(),
		"msg_timeout":         limits.messageTimeout.Milliseconds(),
		"output_buffer_size":  c.buffer,
		// Only a short message that nobody has padded waits for this.
		"output_buffer_timeout": limits.minFlush.Milliseconds(),
	})
	if err != nil {
		return err
	}
	if _, err := c.w.Write(nsq.MagicV2); err != nil {
		return err
	}
	answer, err := c.roundTrip(identify)
	if err != nil {
		return err
	}
	var features nsq.IdentifyResponse
	if err := json.Unmarshal(answer, &features); err != nil {
		return fmt.Errorf("answer to IDENTIFY: %w", err)
	}
	c.maxReady = int(features.MaxRdyCount)

	if config.TLS != nil {
		if !features.TLSv1 {
			return finalError{errors.New("it does not offer TLS, which Config.TLS demands; start it with --tls-cert and --tls-key")}
		}
		if err := c.startTLS(config.TLS.Clone(), n.api.host); err != nil {
			return explain(fmt.Errorf("TLS: %w", err))
		}
	}
	if !features.AuthRequired {
		return nil
	}
	if config.AuthSecret == "" {
		return finalError{errors.New("it requires auth; set Config.AuthSecret")}
	}
	auth, err := nsq.Auth(config.AuthSecret)
	if err == nil {
		_, err = c.roundTrip(auth)
	}
	if err == nil {
		n.cluster.authenticated.Store(true)
	}
	if !errors.Is(err, errRefused) {
		return err
	}
	// nsqd gives one answer for a wrong secret and an auth server that is down. If the
	// secret has worked before, the auth server is the likelier cause, and may return.
	err = fmt.Errorf("%w; check Config.AuthSecret and nsqd's auth server", err)
	if n.cluster.authenticated.Load() && strings.Contains(err.Error(), "E_AUTH_FAILED") {
		return err
	}
	return finalError{err}
}

func (c *conn) startTLS(config *tls.Config, host string) error {
	if config.ServerName == "" {
		config.ServerName = host
	}
	secure := tls.Client(c.socket, config)
	c.w = secure
	c.r.Reset(secure)
	_, _, err := c.read() // runs the handshake, after which nsqd says OK
	return err
}

// roundTrip sends a command and returns its response.
func (c *conn) roundTrip(cmd *nsq.Command) ([]byte, error) {
	var buf bytes.Buffer
	put(&buf, cmd)
	if _, err := c.w.Write(buf.Bytes()); err != nil {
		return nil, err
	}
	for {
		kind, data, err := c.read()
		switch {
		case err != nil:
			return nil, err
		case kind == nsq.FrameTypeError:
			return nil, refusal(data)
		case !bytes.Equal(data, heartbeat):
			return data, nil
		}
	}
}

// read returns the next frame, in a pooled buffer that is also in c.frame until the
// next read.
func (c *conn) read() (kind int32, data []byte, err error) {
	prefix, err := c.r.Peek(c.skip + 4)
	if err != nil {
		return 0, nil, err
	}
	_, _ = c.r.Discard(c.skip) // they are in the buffer
	prefix, c.skip = prefix[c.skip:], 0
	size := int64(binary.BigEndian.Uint32(prefix))
	if size > int64(c.maxFrame) {
		return 0, nil, fmt.Errorf("a frame of %d bytes exceeds nsqd's limit; is this nsqd's TCP port?", size)
	}
	frame := pool.Get(4 + int(size))
	c.frame = frame
	if err := c.fill(frame); err != nil {
		return 0, nil, err
	}
	// A process that wakes from a long pause finds old frames waiting. They do not
	// show that nsqd still has the connection, so the timeout applies regardless.
	now := time.Since(c.opened)
	if now-time.Duration(c.lastFrame.Load()) > c.readTimeout {
		return 0, nil, c.timeoutError()
	}
	c.lastFrame.Store(int64(now))
	return nsq.UnpackResponse(frame[4:])
}

// watch closes the socket when the connection ends, and ends it when nsqd's
// heartbeats stop.
func (c *conn) watch() {
	defer c.socket.Close()
	timer := time.NewTimer(c.readTimeout)
	defer timer.Stop()
	for {
		select {
		case <-c.life.Done():
			return
		case now := <-timer.C:
			if left := c.untilTimeout(now); left > 0 {
				timer.Reset(left)
			} else {
				c.fail(c.timeoutError())
			}
		}
	}
}

// untilTimeout returns how much longer nsqd may stay silent before the
// connection is closed.
func (c *conn) untilTimeout(now time.Time) time.Duration {
	return time.Duration(c.lastFrame.Load()) + c.readTimeout - now.Sub(c.opened)
}

func (c *conn) timeoutError() error { return fmt.Errorf("no heartbeat for %v", c.readTimeout) }

// end closes the connection with err, and returns the reason for which it was
// first closed, which may be an earlier one.
func (c *conn) end(err error) error {
	c.fail(err)
	return context.Cause(c.life)
}

// refusal turns an error frame into an error.
func refusal(frame []byte) error {
	err := fmt.Errorf("%w: %s", errRefused, frame)
	// The first text is that of nsqd 1.3, and the second that of 1.2.
	if bytes.Contains(frame, []byte(" exceeds limit of ")) || bytes.HasPrefix(frame, []byte("E_TOO_MANY_CHANNEL_CONSUMERS")) {
		return finalError{fmt.Errorf("%w; raise nsqd's --max-channel-consumers, or run fewer replicas", err)}
	}
	for _, code := range []string{"E_UNAUTHORIZED", "E_AUTH_FIRST", "E_BAD_", "E_INVALID"} {
		if bytes.HasPrefix(frame, []byte(code)) {
			return finalError{err}
		}
	}
	return err // a topic was being deleted, the auth server was down, the disk was full
}

func put(buf io.Writer, cmd *nsq.Command) {
	_, _ = cmd.WriteTo(buf) // it is a buffer, which never fails
}
