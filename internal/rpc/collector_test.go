package rpc

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

var epoch = time.Unix(1e9, 0)

// call returns the collector of a request with a deadline, a minute after epoch.
func call(peers ...peer) *collector {
	return &collector{deadline: epoch.Add(time.Minute), peers: peers}
}

func instance(token uint64) peer { return peer{name: "app", id: fmt.Sprint(token), token: token} }

var service = peer{name: "app", shared: true}

// reply adds a reply from the replica of "app" with a token.
func (c *collector) reply(token uint64, e wire.Envelope) {
	r := newResponse(&delivery.Origin{Token: token, Name: "app", ID: fmt.Sprint(token)}, &e)
	c.add(&r, &e)
}

// read returns the unread payloads, with an error's text in the place of one.
func (c *collector) read() (texts []string) {
	for r := (Response{}); c.pop(&r); {
		if r.Err != nil {
			r.Payload = []byte(r.Err.Error())
		}
		texts = append(texts, string(r.Payload))
	}
	return texts
}

func step(s wire.Step, seq uint64, payload string) wire.Envelope {
	return wire.Envelope{Step: s, Seq: seq, Payload: []byte(payload)}
}

func shared(e wire.Envelope) wire.Envelope  { e.Shared = true; return e }
func endless(e wire.Envelope) wire.Envelope { e.Endless = true; return e }

func TestResponsesAreReadOnceAndInOrderHoweverTheyArrive(t *testing.T) {
	type sent struct {
		token uint64
		wire.Envelope
	}
	for seed := range uint64(500) {
		random, c := rand.New(rand.NewPCG(seed, 0)), call(instance(1), instance(2), instance(3))
		want, missing := map[string][]string{}, map[string]bool{}
		var network []sent
		for token := uint64(1); token <= 3; token++ {
			for seq, last := uint64(0), random.Uint64N(8); seq <= last; seq++ {
				e := step(wire.More, seq, fmt.Sprint(token, seq))
				if seq == last {
					e.Step = wire.Last
				}
				want[fmt.Sprint(token)], missing[string(e.Payload)] = append(want[fmt.Sprint(token)], string(e.Payload)), true
				network = append(network, slices.Repeat([]sent{{token, e}}, 1+random.IntN(2))...)
			}
		}
		random.Shuffle(len(network), func(i, j int) { network[i], network[j] = network[j], network[i] })

		got := map[string][]string{}
		for _, s := range network {
			c.reply(s.token, s.Envelope)
			delete(missing, string(s.Payload))
			require.Equal(t, len(missing) == 0, c.done, "seed %d", seed)
			for _, text := range c.read() {
				got[text[:1]] = append(got[text[:1]], text)
			}
		}
		require.Equal(t, want, got, "seed %d", seed)
	}
}

func TestOnlyTheReplicaThatAnswersFirstIsHeard(t *testing.T) {
	c := call(service)
	c.reply(1, shared(step(wire.More, 0, "a")))
	c.reply(2, shared(step(wire.Last, 1, "other")))
	c.reply(1, shared(step(wire.Done, 1, "")))
	assert.Equal(t, []string{"a"}, c.read())
	assert.True(t, c.done)
}

func TestAConsumeResponderFinishesACallButNotARequest(t *testing.T) {
	for c, done := range map[*collector]bool{call(instance(1)): true, {peers: []peer{instance(1)}}: false} {
		c.reply(1, endless(step(wire.More, 0, "a")))
		assert.Equal(t, done, c.done)
	}
}

// A fakeRoster gives the same answer about everybody.
type fakeRoster struct {
	live, saidGoodbye, unsubscribed bool
	breaks                          uint64
}

func (f fakeRoster) Knows(uint64) bool                      { return f.live }
func (f fakeRoster) SaidGoodbye(uint64) bool                { return f.saidGoodbye }
func (f fakeRoster) MayAnswer(string, string) bool          { return f.live }
func (f fakeRoster) Breaks(string) uint64                   { return f.breaks }
func (f fakeRoster) Subscribed(string, uint64, string) bool { return f.live && !f.unsubscribed }

// checkUntil runs the checks of the given time after epoch.
func (c *collector) checkUntil(m members, d time.Duration) {
	for at := time.Duration(0); at <= d; at += sweepInterval {
		c.check(m, epoch.Add(at), 30*time.Second)
	}
}

func TestAResponderThatCannotFinishIsNamed(t *testing.T) {
	for want, tc := range map[string]struct {
		peer
		fakeRoster
	}{
		`instance "1" of "app" died`:                        {instance(1), fakeRoster{}},
		`instance "1" of "app" left before it had finished`: {instance(1), fakeRoster{saidGoodbye: true}},
		`service "app" has no replica left`:                 {service, fakeRoster{}},
	} {
		c := call(tc.peer)
		c.checkUntil(fakeRoster{live: true}, 10*time.Second)
		require.False(t, c.done, want)
		c.checkUntil(tc.fakeRoster, 10*time.Second)
		assert.Equal(t, []string{"responder lost: " + want}, c.read())
		assert.True(t, c.done, want)
	}
}

func TestAResponderWithoutAHandlerIsLostAfterTwoSeconds(t *testing.T) {
	without := fakeRoster{live: true, unsubscribed: true}
	for name, p := range map[string]peer{`service "app"`: service, `instance "1" of "app"`: instance(1)} {
		c := call(p)
		c.checkUntil(without, time.Second)
		c.check(fakeRoster{live: true}, epoch.Add(time.Second), 0)
		since := epoch.Add(2 * time.Second)
		c.check(without, since, 0)
		c.check(without, since.Add(2*time.Second-1), 0)
		require.False(t, c.done, "a handler that returns starts the time afresh")
		c.check(without, since.Add(2*time.Second), 0)
		assert.Equal(t, []string{"responder lost: " + name + " stopped handling the content type"}, c.read())
	}
}

func TestSomeRespondersNeedNoHandler(t *testing.T) {
	started := call(instance(1))
	started.reply(1, step(wire.More, 0, "a"))
	for name, c := range map[string]*collector{
		"it has begun to answer":    started,
		"it is in a conversation":   call(peer{token: 1, conversing: true}),
		"the request never expires": {peers: []peer{instance(1)}},
	} {
		c.checkUntil(fakeRoster{live: true, unsubscribed: true}, 10*time.Second)
		assert.False(t, c.done, name)
	}
}

func TestABreakCausesOneResend(t *testing.T) {
	c := call(service)
	c.checkUntil(fakeRoster{live: true}, time.Second)
	require.False(t, c.resend)
	c.checkUntil(fakeRoster{live: true, breaks: 1}, time.Second)
	require.True(t, c.resend)
	c.resend = false
	c.checkUntil(fakeRoster{live: true, breaks: 1}, time.Second)
	assert.False(t, c.resend)
}

func TestOnlyACallThatNoReplicaHasAnsweredIsSentAgain(t *testing.T) {
	answered := call(service)
	answered.reply(1, shared(step(wire.More, 0, "a")))
	for _, c := range []*collector{answered, call(instance(1)), {peers: []peer{service}}} {
		c.checkUntil(fakeRoster{live: true, breaks: 1}, time.Second)
		assert.False(t, c.resend)
	}
}

func TestAReplicaThatLeftBeforeTheRequestReachedItIsLeftOut(t *testing.T) {
	c := call(instance(1), instance(2))
	c.reply(1, step(wire.Last, 0, "a"))
	c.checkUntil(fakeRoster{saidGoodbye: true}, time.Second)
	assert.Equal(t, []string{"a"}, c.read())
	assert.True(t, c.done)
}

func TestACallEndsAtItsDeadline(t *testing.T) {
	c := call(service)
	c.checkUntil(fakeRoster{live: true}, time.Minute+time.Second)
	assert.Equal(t, context.DeadlineExceeded, c.err)
}

func TestARequestWaitsForAServiceUntilItHasBeenSilentTooLong(t *testing.T) {
	c := &collector{peers: []peer{service}}
	c.checkUntil(fakeRoster{}, 29*time.Second)
	require.False(t, c.done)
	c.checkUntil(fakeRoster{}, 30*time.Second)
	assert.Equal(t, []string{`responder lost: service "app" had not finished after 30s of silence`}, c.read())
}

func TestSilenceDoesNotCountWhileTheReaderIsBehind(t *testing.T) {
	c := &collector{peers: []peer{instance(1)}}
	c.reply(1, step(wire.More, 0, "a"))
	c.checkUntil(fakeRoster{live: true}, time.Minute)
	assert.False(t, c.done)
}

func TestFirstPrefersAnAnswerThenAnErrorThenALossThenAnEmptyResponse(t *testing.T) {
	replies := []wire.Envelope{step(wire.Last, 0, ""), {Step: wire.Lost}, {Step: wire.Failed, Text: "no"}, step(wire.Last, 0, "yes")}
	for n := 1; n <= len(replies); n++ {
		for _, order := range [][]int{{0, 1, 2, 3}, {3, 2, 1, 0}} {
			st := &Stream{wakeup: wait.NewWakeup(), collector: *call()}
			for i := range n {
				st.peers = append(st.peers, instance(uint64(i+1)))
			}
			for _, i := range order {
				if i < n {
					st.reply(uint64(i+1), replies[i])
				}
			}
			var best Response
			require.NoError(t, st.First(t.Context(), &best))
			assert.Equal(t, fmt.Sprint(n), best.From.ID)
		}
	}
}
