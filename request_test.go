package colony_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

func TestRequestWorksInEitherStartOrderAndOnANewNode(t *testing.T) {
	t.Parallel()
	for name, senderFirst := range map[string]bool{"sender first": true, "responder first": false} {
		t.Run(name, func(t *testing.T) {
			c := newCluster(t)
			var responses *recorder
			if senderFirst {
				responses = request(t, c.Service("anteater"), message("bees", "bee"))
			}
			requests := record(t, c.Service("badger"), "bees")
			if !senderFirst {
				responses = request(t, c.Service("anteater"), message("bees", "bee"))
			}
			assert.Equal(t, []string{"bee"}, payloads(responses.final(t)))

			node, err := c.AddNode()
			require.NoError(t, err)
			testbed.Pub(t, node, "bees", []byte("stray"))
			// This sender has no choice but the new node.
			sender := c.Service("anteater", func(c *colony.Config) { c.Lookupd, c.NSQD = nil, []string{node} })
			assert.Equal(t, []string{"wasp"}, payloads(request(t, sender, message("bees", "wasp")).final(t)))
			assert.ElementsMatch(t, []string{"bee", "stray", "wasp"}, payloads(requests.await(t, 3)))
		})
	}
}

func TestRequestClosesAfterSilence(t *testing.T) {
	const silence = 2 * time.Second
	c := newCluster(t)
	client, badger := c.Service("client", withTimeout(silence)), c.Service("badger")
	gate, _ := newGate(t)
	consume(t, client, badger, "consumed", responding(badger, "one", "two"))
	handle(t, badger, "stuck", after(gate, echo))

	start := time.Now()
	consumed := request(t, client, message("consumed", ""))
	stuck := request(t, client, message("stuck", ""))
	unheard := request(t, client, message("unheard", ""))

	assert.Equal(t, []string{"one", "two"}, payloads(consumed.final(t)), "a Consume responder owes no end")
	assert.GreaterOrEqual(t, time.Since(start), silence)
	assert.Empty(t, unheard.final(t))
	require.Len(t, stuck.final(t), 1)
	assert.ErrorIs(t, stuck.all()[0].Err, colony.ErrResponderLost)
	assert.Equal(t, "badger", stuck.all()[0].FromName)
}

func TestAResponseHandlersFailureIsLogged(t *testing.T) {
	var log journal
	s := newCluster(t).Service("client", log.attach)

	require.NoError(t, s.Request(message("job", ""), func(<-chan colony.Message) error { return errors.New("lost interest") }))
	require.NoError(t, s.Request(message("job", ""), func(<-chan colony.Message) error { panic("lost temper") }))

	log.await(t, "lost interest")
	log.await(t, "lost temper")
}

func TestAResponseSentWithRequestCarriesOnAConversation(t *testing.T) {
	c := newCluster(t)
	guest, host, heard := c.Service("guest"), c.Service("host"), newRecorder()
	consume(t, guest, host, "knock", func(knocks <-chan colony.Message) error {
		for m := range knocks {
			assert.NoError(t, host.Request(host.NewResponse(m, "question", []byte("who is there?")), func(names <-chan colony.Message) error {
				name := <-names
				heard.add(name)
				return host.Emit(host.NewResponse(name, "verdict", append([]byte("come in, "), name.Payload...)))
			}))
		}
		return nil
	})

	question := request(t, guest, message("knock", "")).await(t, 1)[0]
	verdict := call(t, guest, guest.NewResponse(question, "name", []byte("ant")))

	assert.Equal(t, "who is there?", string(question.Payload))
	assert.Equal(t, "come in, ant", string(verdict.Payload))
	assert.Equal(t, question.MessageID, verdict.MessageID)
	assert.Equal(t, "name", heard.all()[0].ContentType)
}

func TestAFuncCanAskItsCallerBack(t *testing.T) {
	c := newCluster(t)
	guest, host := c.Service("guest"), c.Service("host")
	handle(t, host, "knock", func(ctx context.Context, m colony.Message) ([]byte, error) {
		name, err := host.Call(ctx, host.NewResponse(m, "question", []byte("who is there?")))
		return append([]byte("come in, "), name.Payload...), err
	})

	responses := request(t, guest, message("knock", ""))
	publish(t, guest, guest.NewResponse(responses.await(t, 1)[0], "name", []byte("ant")))

	assert.Equal(t, []string{"who is there?", "come in, ant"}, payloads(responses.final(t)))
}

// The 2014 library's programs use NewService, its way to write the address, and
// channels only. They start their parts in any order and ignore most errors.
func TestAProgramInThe2014StyleRuns(t *testing.T) {
	address := "0.0.0.0/" + port(t, newCluster(t).Lookupd())
	anthill, anteater, badger := newService(t, "Anthill", address), newService(t, "Anteater", address), newService(t, "Honey Badger", address)
	snacks := make(chan colony.Message, 6)

	_ = anthill.Announce("ants")
	for _, number := range numbers(3) {
		_ = anthill.Emit(anthill.NewMessage("ants", []byte(number)))
	}
	background(func() error {
		return anteater.Consume("ants", func(ants <-chan colony.Message) error {
			for ant := range ants {
				_ = anteater.Request(anteater.NewMessage("bees", ant.Payload), func(responses <-chan colony.Message) error {
					snacks <- <-responses
					snacks <- <-responses
					return nil
				})
			}
			return nil
		})
	})
	background(func() error { return badger.Consume("bees", responding(badger, "yum", "more")) })

	perBee := map[string][]string{}
	for range cap(snacks) {
		m := receive(t, snacks)
		assert.Equal(t, "Honey Badger", m.FromName)
		perBee[m.MessageID] = append(perBee[m.MessageID], string(m.Payload))
	}
	for _, got := range perBee {
		assert.Equal(t, []string{"yum", "more"}, got)
	}
}
