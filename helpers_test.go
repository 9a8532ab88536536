package colony_test

import (
	"context"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonytest"
	"github.com/colonymq/colony/embedded"
	"github.com/colonymq/colony/internal/testbed"
)

// patience is long because it only ends tests that fail.
const patience = 20 * time.Second

// newCluster makes the test parallel, and gives it two nsqd.
func newCluster(t *testing.T, adjust ...func(*embedded.Config)) *colonytest.Cluster {
	t.Parallel()
	return colonytest.NewCluster(t, adjust...)
}

func withNSQD(configure func(*nsqd.Options)) func(*embedded.Config) {
	return func(c *embedded.Config) { c.Configure = configure }
}

func withID(id string) func(*colony.Config) {
	return func(c *colony.Config) { c.ID = id }
}

func withTimeout(d time.Duration) func(*colony.Config) {
	return func(c *colony.Config) { c.Timeout = d }
}

func within(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t *testing.T, condition func() bool, what string) {
	t.Helper()
	require.Eventually(t, condition, patience, 5*time.Millisecond, what)
}

// receive returns the next value, or the zero one if the channel is closed.
func receive[T any](t *testing.T, c <-chan T) T {
	t.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(patience):
		require.FailNow(t, "nothing arrived")
		panic("unreachable")
	}
}

// background runs f, and returns a channel for its result.
func background(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

func message(contentType, payload string) colony.Message {
	return colony.Message{ContentType: contentType, Payload: []byte(payload)}
}

func to(name, id string, m colony.Message) colony.Message {
	m.ToName, m.ToID = name, id
	return m
}

// numbers returns "0" to n-1.
func numbers(n int) []string {
	texts := make([]string, n)
	for i := range texts {
		texts[i] = strconv.Itoa(i)
	}
	return texts
}

func numbered(contentType string, n int) (ms []colony.Message) {
	for _, number := range numbers(n) {
		ms = append(ms, message(contentType, number))
	}
	return ms
}

func payloads(ms []colony.Message) (texts []string) {
	for _, m := range ms {
		texts = append(texts, string(m.Payload))
	}
	return texts
}

func echo(_ context.Context, m colony.Message) ([]byte, error) { return m.Payload, nil }

func answer(text string) colony.Func {
	return func(context.Context, colony.Message) ([]byte, error) { return []byte(text), nil }
}

func fail(err error) colony.Func {
	return func(context.Context, colony.Message) ([]byte, error) { return nil, err }
}

// after holds f back until the gate opens or the handler's context ends.
func after(gate <-chan struct{}, f colony.Func) colony.Func {
	return func(ctx context.Context, m colony.Message) ([]byte, error) {
		select {
		case <-gate:
			return f(ctx, m)
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// newGate returns a channel and the function that closes it. The end of the
// test does that too, so that no handler holds up a Shutdown.
func newGate(t *testing.T) (gate <-chan struct{}, open func()) {
	ctx, cancel := context.WithCancel(t.Context())
	return ctx.Done(), cancel
}

func handle(t *testing.T, s *colony.Service, contentType string, f colony.Func, opts ...colony.Option) {
	t.Helper()
	require.NoError(t, s.Handle(contentType, f, opts...))
}

// consume starts Consume, and waits until the given peer knows of it.
func consume(t *testing.T, peer, s *colony.Service, contentType string, h colony.Handler, opts ...colony.Option) <-chan error {
	t.Helper()
	done := background(func() error { return s.Consume(contentType, h, opts...) })
	eventually(t, func() bool {
		return slices.ContainsFunc(peer.Members(), func(m colony.Member) bool {
			return m.Name == s.Name && m.ID == s.ID && slices.Contains(m.Consumes, contentType)
		})
	}, "Consume goes live")
	return done
}

// responding returns a Handler that answers each message with each text.
func responding(s *colony.Service, texts ...string) colony.Handler {
	return func(requests <-chan colony.Message) error {
		for m := range requests {
			for _, text := range texts {
				if err := s.Emit(s.NewResponse(m, "answer", []byte(text))); err != nil {
					return err
				}
			}
		}
		return nil
	}
}

func publish(t *testing.T, s *colony.Service, ms ...colony.Message) {
	t.Helper()
	require.NoError(t, s.Publish(within(t, patience), ms...))
}

func call(t *testing.T, s *colony.Service, m colony.Message) colony.Message {
	t.Helper()
	response, err := s.Call(within(t, patience), m)
	require.NoError(t, err)
	return response
}

func gather(t *testing.T, s *colony.Service, m colony.Message) (responses []colony.Message) {
	t.Helper()
	for response, err := range s.Gather(within(t, patience), m) {
		require.NoError(t, err)
		responses = append(responses, response)
	}
	return responses
}

// request sends m with Request, and records the responses.
func request(t *testing.T, s *colony.Service, m colony.Message) *recorder {
	t.Helper()
	r := newRecorder()
	require.NoError(t, s.Request(m, r.read))
	return r
}

// settle waits until no nsqd has anything left to deliver to a connected
// client, so that a duplicate or a stray would have shown by now.
func settle(t *testing.T, c *colonytest.Cluster) {
	t.Helper()
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		for _, node := range c.NSQD() {
			for _, topic := range testbed.Stats(t, node) {
				for _, ch := range topic.Channels {
					assert.Zero(t, ch.Clients*(topic.Depth+ch.Depth+ch.InFlight+ch.Deferred), topic.Name)
				}
			}
		}
	}, patience, 20*time.Millisecond)
}

// A recorder keeps the messages that a Func or a Handler gets.
type recorder struct {
	closed chan struct{} // when the Handler's channel is

	mu       sync.Mutex
	messages []colony.Message
}

func newRecorder() *recorder { return &recorder{closed: make(chan struct{})} }

// record handles a content type with a new recorder.
func record(t *testing.T, s *colony.Service, contentType string, opts ...colony.Option) *recorder {
	t.Helper()
	r := newRecorder()
	handle(t, s, contentType, r.before(echo), opts...)
	return r
}

func (r *recorder) add(m colony.Message) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.messages = append(r.messages, m)
}

func (r *recorder) before(f colony.Func) colony.Func {
	return func(ctx context.Context, m colony.Message) ([]byte, error) {
		r.add(m)
		return f(ctx, m)
	}
}

func (r *recorder) read(messages <-chan colony.Message) error {
	defer close(r.closed)
	for m := range messages {
		r.add(m)
	}
	return nil
}

func (r *recorder) all() []colony.Message {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.messages)
}

// await returns all messages, once there are at least n.
func (r *recorder) await(t *testing.T, n int) []colony.Message {
	t.Helper()
	eventually(t, func() bool { return len(r.all()) >= n }, strconv.Itoa(n)+" messages arrive")
	return r.all()
}

// final returns all messages, once the channel has closed.
func (r *recorder) final(t *testing.T) []colony.Message {
	t.Helper()
	receive(t, r.closed)
	return r.all()
}

// A journal keeps what a service logs.
type journal struct {
	mu   sync.Mutex
	text strings.Builder
}

func (j *journal) attach(c *colony.Config) { c.Logger = slog.New(slog.NewTextHandler(j, nil)) }

func (j *journal) Write(p []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.Write(p)
}

func (j *journal) await(t *testing.T, text string) {
	t.Helper()
	eventually(t, func() bool {
		j.mu.Lock()
		defer j.mu.Unlock()
		return strings.Contains(j.text.String(), text)
	}, "the log says "+text)
}
