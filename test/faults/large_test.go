package faults

import (
	"bytes"
	"context"
	"math/rand/v2"
	"net"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

const mebibyte = 1 << 20

// noise returns bytes that show any piece which is out of place. They must not be changed.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 8*mebibyte)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return b
})

// dump responds with as much noise as a request of sized asks for.
func dump(_ context.Context, m colony.Message) ([]byte, error) {
	size, err := strconv.Atoi(string(m.Payload))
	return noise()[:size], err
}

func sized(size int) colony.Message { return event("dump", strconv.Itoa(size)) }

func checkNoise(t *testing.T, size int, m colony.Message, err error) {
	t.Helper()
	if assert.NoError(t, err) {
		assert.True(t, bytes.Equal(noise()[:size], m.Payload), "%d bytes came for %d, or they differ", len(m.Payload), size)
	}
}

// callForNoise delivers a value once the call has returned and has been checked.
func callForNoise(t *testing.T, s *instance, size int) <-chan bool {
	ctx := within(t, patience-slack)
	return background(func() bool {
		response, err := s.Call(ctx, sized(size))
		checkNoise(t, size, response, err)
		return true
	})
}

// A meter counts what an instance reads from NSQ, and acts once when that passes a mark.
type meter struct {
	mark int64
	act  func()
	read atomic.Int64
	once sync.Once
}

func newMeter(mark int64, act func()) *meter { return &meter{mark: mark, act: act} }

// on connects an instance through a link and the meter.
func (m *meter) on(link *testbed.Link) setting {
	return func(c *colony.Config) {
		c.Dial = func(ctx context.Context, network, addr string) (net.Conn, error) {
			conn, err := link.Dial(ctx, network, addr)
			if err != nil {
				return nil, err
			}
			return meteredConn{conn, m}, nil
		}
	}
}

type meteredConn struct {
	net.Conn
	meter *meter
}

func (c meteredConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.meter.read.Add(int64(n)) > c.meter.mark {
		c.meter.once.Do(c.meter.act)
	}
	return n, err
}

// halt returns a meter that stops its instance's reading after 2 MiB, until resume.
func halt(t *testing.T) (m *meter, halted <-chan struct{}, resume func()) {
	gate, resume := context.WithCancel(t.Context())
	reached := make(chan struct{})
	return newMeter(2*mebibyte, func() { close(reached); <-gate.Done() }), reached, resume
}

func TestLargeResponsesArriveWholeAndInOrder(t *testing.T) {
	each(t, map[string][]string{"default limit": nil, "small limit": {smallMessages}}, func(t *testing.T, flags []string) {
		w, sizes := newWorld(t, 2, flags...), []int{mebibyte + 1, 3, 5000, 0, 2 * mebibyte}
		caller, header := w.open("caller"), map[string]string{"name": "ant"}
		for range 2 {
			app := w.open("app")
			app.handle("dump", dump)
			app.handle("parts", func(ctx context.Context, m colony.Message) ([]byte, error) {
				for _, size := range sizes[:len(sizes)-1] {
					part := app.NewResponse(m, "part", noise()[:size])
					part.Header = header
					assert.NoError(t, app.Publish(ctx, part))
				}
				return noise()[:sizes[len(sizes)-1]], nil
			}, colony.Broadcast())
		}

		var calls []<-chan bool
		for i := range 8 {
			calls = append(calls, callForNoise(t, caller, mebibyte+i))
		}
		for _, done := range calls {
			receive(t, done)
		}

		var got map[string]int
		check := func(m colony.Message, err error) {
			checkNoise(t, sizes[got[m.FromID]], m, err)
			if got[m.FromID]++; got[m.FromID] < len(sizes) {
				assert.Equal(t, "part", m.ContentType)
				assert.Equal(t, header, m.Header)
			}
		}
		for _, ask := range []func(){
			func() {
				for m, err := range caller.Gather(within(t, patience), event("parts", "")) {
					check(m, err)
				}
			},
			func() {
				done := make(chan struct{})
				require.NoError(t, caller.Request(event("parts", ""), func(ms <-chan colony.Message) error {
					defer close(done)
					for m := range ms {
						check(m, m.Err)
					}
					return nil
				}))
				receive(t, done)
			},
		} {
			got = map[string]int{}
			ask()
			assert.Len(t, got, 2)
			for _, n := range got {
				assert.Equal(t, len(sizes), n)
			}
		}
	})
}

func TestNoResponseSizeFallsBetweenWholeAndInPieces(t *testing.T) {
	t.Parallel()
	w := newWorld(t, 2, smallMessages)
	app, caller := w.open(strings.Repeat("app", 100)), w.open("caller")
	published := make(chan error, 1)
	app.consume("dump", func(ctx context.Context, m colony.Message) ([]byte, error) {
		payload, _ := dump(ctx, m) // the request is a number
		response := app.NewResponse(m, strings.Repeat("type", 50), payload)
		response.Header = map[string]string{"padding": strings.Repeat("x", 300)}
		published <- app.Publish(ctx, response)
		return nil, nil
	})
	for size := maxMessage - 1500; size < maxMessage+50 && !t.Failed(); size += 13 {
		done := callForNoise(t, caller, size)
		assert.NoError(t, receive(t, published))
		receive(t, done)
	}
}

func TestAResponseThatIsTooLargeFailsAloneAndAtOnce(t *testing.T) {
	t.Parallel()
	w, m := steadyWorld(t), newMeter(0, func() {})
	app, caller := w.open("app"), w.open("caller", m.on(testbed.NewLink(t)))
	app.handle("parts", func(ctx context.Context, m colony.Message) ([]byte, error) {
		assert.ErrorIs(t, app.Publish(ctx, app.NewResponse(m, "part", make([]byte, 64*mebibyte+1))), colony.ErrTooLarge)
		part := app.NewResponse(m, "part", noise())
		part.Header = map[string]string{"padding": strings.Repeat("x", mebibyte)}
		assert.ErrorIs(t, app.Publish(ctx, part), colony.ErrTooLarge)
		return []byte("last"), nil
	})
	assert.Equal(t, []string{"last"}, receive(t, gather(t, caller, event("parts", ""))))
	assert.Less(t, m.read.Load(), int64(mebibyte))
}

func TestTheLargestResponseNeedsLittleMoreMemoryThanItself(t *testing.T) {
	t.Parallel()
	long(t)
	inOwnProcess(t, func() {
		const size = 64 * mebibyte
		w, payload := newWorld(t, 2), bytes.Repeat([]byte("antbeefly"), size/9+1)[:size]
		w.open("app").handle("dump", func(context.Context, colony.Message) ([]byte, error) { return payload, nil })
		var before, grown atomic.Int64
		m := newMeter(size-mebibyte, func() { grown.Store(int64(heap()) - before.Load()) })
		caller := w.open("caller", m.on(testbed.NewLink(t)))

		before.Store(int64(heap()))
		response, err := caller.Call(within(t, patience), event("dump", ""))
		require.NoError(t, err)
		require.True(t, bytes.Equal(payload, response.Payload))
		t.Logf("both ends held %.2f times its size, beside the handler's own", float64(grown.Load())/size)
		assert.Less(t, grown.Load(), int64(size+size/4))
		assertBounded(t, int(before.Load())) // nothing keeps the response
		runtime.KeepAlive(payload)
	})
}

func TestALargeResponseLetsOtherCallsPass(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	m, halted, resume := halt(t)
	started := make(chan struct{}, 2)
	w.open("app").handle("dump", func(_ context.Context, m colony.Message) ([]byte, error) {
		size, err := strconv.Atoi(string(m.Payload))
		if size < 32*mebibyte {
			started <- struct{}{}
		}
		return make([]byte, size), err
	})
	caller := w.open("caller", m.on(testbed.NewLink(t)))
	readAtReturn := func(size int) <-chan int64 {
		return background(func() int64 {
			_, err := caller.Call(within(t, patience), sized(size))
			assert.NoError(t, err)
			return m.read.Load()
		})
	}

	largest := readAtReturn(32 * mebibyte)
	receive(t, halted)
	others := []<-chan int64{readAtReturn(10), readAtReturn(mebibyte + 1)}
	receive(t, started)
	receive(t, started)
	resume()
	for _, other := range others {
		assert.Less(t, receive(t, other), int64(32*mebibyte), "it has waited for the largest")
	}
	receive(t, largest)
}

func TestALargeResponseSurvivesFaults(t *testing.T) {
	type links struct{ app, caller *testbed.Link }
	reset := func(l *testbed.Link) { l.Cut(); l.Heal() }
	each(t, map[string]func(*world, links){
		"resets":            func(_ *world, l links) { reset(l.app); reset(l.caller) },
		"both nsqd restart": func(w *world, _ links) { w.Node(0).Restart(); w.Node(1).Restart() },
		"both nsqd are killed": func(w *world, _ links) {
			w.Node(0).Kill()
			w.Node(1).Kill()
			w.Node(0).Start()
		},
	}, func(t *testing.T, fault func(*world, links)) {
		w, l := newWorld(t, 2), links{testbed.NewLink(t), testbed.NewLink(t)}
		m, halted, resume := halt(t)
		runs := w.open("app", through(l.app)).handle("dump", dump)
		done := callForNoise(t, w.open("caller", m.on(l.caller)), len(noise()))

		receive(t, halted)
		l.caller.Freeze()
		resume()
		fault(w, l)
		l.caller.Heal()
		receive(t, done)
		assert.Len(t, runs.all(), 1)
	})
}

func TestAnotherReplicaAnswersIfALargeResponseIsCutShort(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	m, halted, resume := halt(t)
	ran := make(chan *instance, 2)
	for range 2 {
		app := w.open("app")
		app.handle("dump", func(ctx context.Context, m colony.Message) ([]byte, error) {
			ran <- app
			return dump(ctx, m)
		})
	}
	done := callForNoise(t, w.open("caller", m.on(testbed.NewLink(t))), len(noise()))

	receive(t, halted)
	first := receive(t, ran)
	require.Error(t, first.stopWithin(100*time.Millisecond))
	resume()
	receive(t, done)
	assert.NotSame(t, first, receive(t, ran))
}

func TestCancellingACallStopsItsLargeResponse(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	m, halted, resume := halt(t)
	w.open("app").handle("dump", dump, colony.Concurrency(1))
	caller := w.open("caller", m.on(testbed.NewLink(t)))
	ctx, cancel := context.WithCancel(t.Context())
	called := background(func() error {
		_, err := caller.Call(ctx, sized(len(noise())))
		return err
	})

	receive(t, halted)
	cancel()
	require.ErrorIs(t, receive(t, called), context.Canceled)
	resume()
	receive(t, callForNoise(t, caller, 1)) // the only worker is free again
	assert.Less(t, m.read.Load(), int64(4*mebibyte))
}

func TestALargeResponseThatRunsOutOfTimeLeavesNoGap(t *testing.T) {
	t.Parallel()
	w := steadyWorld(t)
	m, halted, resume := halt(t)
	app := w.open("app")
	short, cancel := context.WithCancel(t.Context())
	app.handle("parts", func(ctx context.Context, m colony.Message) ([]byte, error) {
		assert.ErrorIs(t, app.Publish(short, app.NewResponse(m, "part", noise())), context.Canceled)
		resume()
		return []byte("last"), app.Publish(ctx, app.NewResponse(m, "part", []byte("next")))
	})
	got := gather(t, w.open("caller", m.on(testbed.NewLink(t))), event("parts", ""))
	receive(t, halted)
	cancel()
	assert.Equal(t, []string{"next", "last"}, receive(t, got))
}

func TestACallerThatDiesFreesItsLargeResponsesWorker(t *testing.T) {
	t.Parallel()
	long(t)
	w, link := steadyWorld(t), testbed.NewLink(t)
	m, halted, resume := halt(t)
	w.open("app").handle("dump", dump, colony.Concurrency(1))
	doomed := w.open("doomed", m.on(link))
	go func() { _, _ = doomed.Call(within(t, 10*patience), sized(len(noise()))) }() // it ends with the test

	receive(t, halted)
	link.Cut()
	resume()
	receive(t, callForNoise(t, w.open("caller"), 1))
}
