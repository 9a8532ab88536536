package colony_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

func TestEveryCallerWorksWithEverySubscriber(t *testing.T) {
	c := newCluster(t)
	client := c.Service("client")
	workers := []*colony.Service{c.Service("worker", withID("a")), c.Service("worker", withID("b"))}

	for _, sub := range []struct {
		name    string
		consume bool
		option  colony.Option
		reached int
	}{
		{"Handle unicast", false, nil, 1},
		{"Handle multicast", false, colony.Broadcast(), 2},
		{"Consume unicast", true, nil, 1},
		{"Consume multicast", true, colony.Broadcast(), 2},
	} {
		for _, s := range workers {
			if sub.consume {
				consume(t, client, s, sub.name, responding(s, s.ID), sub.option)
			} else {
				handle(t, s, sub.name, answer(s.ID), sub.option)
			}
		}
		for _, address := range []struct {
			name, toName, toID string
			from               []string
			responses          int
		}{
			{"to all", "", "", []string{"a", "b"}, sub.reached},
			{"by name", "worker", "", []string{"a", "b"}, sub.reached},
			{"direct", "worker", "b", []string{"b"}, 1},
		} {
			t.Run(sub.name+" "+address.name, func(t *testing.T) {
				m := to(address.toName, address.toID, message(sub.name, ""))
				assert.Contains(t, address.from, string(call(t, client, m).Payload))

				requested := request(t, client, m)
				if !sub.consume {
					requested.final(t)
				}
				for _, responses := range [][]colony.Message{gather(t, client, m), requested.await(t, address.responses)} {
					responders := map[string]bool{}
					for _, r := range responses {
						responders[r.FromID] = true
					}
					assert.Len(t, responses, address.responses)
					assert.Len(t, responders, address.responses)
					assert.Subset(t, address.from, payloads(responses))
				}
			})
		}
	}
}

func TestAddressedEventsReachNobodyElse(t *testing.T) {
	c := newCluster(t)
	ua, ub := record(t, c.Service("uni", withID("a")), "news"), record(t, c.Service("uni", withID("b")), "news")
	ma := record(t, c.Service("multi", withID("a")), "news", colony.Broadcast())
	mb := record(t, c.Service("multi", withID("b")), "news", colony.Broadcast())

	publish(t, c.Service("sender"),
		to("multi", "", message("news", "multi")),
		to("multi", "a", message("news", "multi/a")),
		to("uni", "b", message("news", "uni/b")))

	ma.await(t, 2)
	direct := ub.await(t, 1)[0]
	settle(t, c)
	assert.Empty(t, ua.all())
	assert.Equal(t, []string{"uni/b"}, payloads(ub.all()))
	assert.ElementsMatch(t, []string{"multi", "multi/a"}, payloads(ma.all()))
	assert.Equal(t, []string{"multi"}, payloads(mb.all()))
	assert.Equal(t, []string{"uni", "b"}, []string{direct.ToName, direct.ToID})
}

func TestWithNoResponderNothingIsPublished(t *testing.T) {
	c := newCluster(t)
	client, worker := c.Service("client"), c.Service("worker", withID("a"))
	record(t, worker, "job")

	for name, m := range map[string]colony.Message{
		"unknown content type":     message("other", ""),
		"unknown service":          to("nobody", "", message("job", "")),
		"unknown instance":         to("worker", "z", message("job", "")),
		"instance without handler": to("worker", "a", message("other", "")),
	} {
		_, err := client.Call(t.Context(), m)
		assert.ErrorIs(t, err, colony.ErrNoResponders, name)

		var errs []error
		for _, err := range client.Gather(t.Context(), m) {
			errs = append(errs, err)
		}
		require.Len(t, errs, 1, name)
		assert.ErrorIs(t, errs[0], colony.ErrNoResponders, name)

		if m.ToID != "" {
			assert.ErrorIs(t, client.Emit(m), colony.ErrNoResponders, name)
			assert.ErrorIs(t, client.Request(m, newRecorder().read), colony.ErrNoResponders, name)
		}
	}

	late := []*recorder{record(t, worker, "other"), record(t, c.Service("nobody"), "job")}
	settle(t, c)
	for _, got := range late {
		assert.Empty(t, got.all())
	}
}

func TestOfTwinsTheNewerGetsDirectMessages(t *testing.T) {
	c := newCluster(t)
	client, older, newer := c.Service("client"), c.Service("twin", withID("1")), c.Service("twin", withID("1"))
	handle(t, newer, "who", answer("newer"))
	handle(t, older, "who", answer("older"))
	m := to("twin", "1", message("who", ""))

	for range 10 {
		assert.Equal(t, "newer", string(call(t, client, m).Payload))
	}
	require.NoError(t, newer.Shutdown(t.Context()))
	assert.Equal(t, "older", string(call(t, client, m).Payload))
}

func TestResponsesNeverMixEvenWithEqualIDs(t *testing.T) {
	c := newCluster(t)
	record(t, c.Service("worker"), "echo")
	twins := []*colony.Service{c.Service("twin", withID("1")), c.Service("twin", withID("1"))}

	var streams []*recorder
	for i, m := range numbered("echo", 40) {
		m.MessageID = "same"
		streams = append(streams, request(t, twins[i%2], m))
	}

	for i, number := range numbers(40) {
		responses := streams[i].final(t)
		require.Equal(t, []string{number}, payloads(responses))
		assert.Equal(t, "same", responses[0].MessageID)
	}
}

func TestAForwardedRequestIsRoutedAfresh(t *testing.T) {
	c := newCluster(t)
	client, proxy := c.Service("client"), c.Service("proxy")
	audited := newRecorder()
	handle(t, c.Service("audit"), "audit", audited.before(answer("not for the client")))
	handle(t, c.Service("backend"), "back", answer("from the backend"))
	handle(t, proxy, "front", func(ctx context.Context, m colony.Message) ([]byte, error) {
		m.ContentType = "audit"
		if err := proxy.Publish(ctx, m); err != nil {
			return nil, err
		}
		m.ContentType = "back"
		response, err := proxy.Call(ctx, m)
		return response.Payload, err
	})
	m := client.NewMessage("front", []byte("question"))

	assert.Equal(t, []string{"from the backend"}, payloads(gather(t, client, m)))

	forwarded := audited.await(t, 1)[0]
	assert.Equal(t, "question", string(forwarded.Payload))
	assert.Equal(t, m.MessageID, forwarded.MessageID)
}

func TestAReceivedResponseCanBeForwardedAsAnEvent(t *testing.T) {
	c := newCluster(t)
	client, worker := c.Service("client"), c.Service("worker")
	consume(t, client, worker, "question", responding(worker, "42"))
	archived := record(t, c.Service("archive"), "answer")

	publish(t, client, call(t, client, message("question", "")))

	assert.Equal(t, []string{"42"}, payloads(archived.await(t, 1)))
}

func TestAResponseToAnEventIsDiscarded(t *testing.T) {
	c := newCluster(t)
	s := c.Service("worker")
	events, strays := record(t, s, "event"), record(t, s, "answer")
	publish(t, s, message("event", ""))
	response := s.NewResponse(events.await(t, 1)[0], "answer", []byte("unasked"))

	require.NoError(t, s.Emit(response))
	assert.Empty(t, request(t, s, response).final(t))
	_, err := s.Call(t.Context(), response)
	assert.ErrorIs(t, err, colony.ErrNoResponders)

	settle(t, c)
	assert.Empty(t, strays.all())
}

func TestNamespacesShareNothing(t *testing.T) {
	c := newCluster(t)
	spaces := []string{"", "staging", "staging/eu"}
	var services []*colony.Service
	var got []*recorder
	for _, space := range spaces {
		s := c.Service("worker", func(c *colony.Config) { c.Namespace = space })
		services, got = append(services, s), append(got, record(t, s, "job", colony.Broadcast()))
	}

	for i, s := range services {
		assert.Len(t, gather(t, s, message("job", spaces[i])), 1)
		assert.Len(t, s.Members(), 1)
	}

	settle(t, c)
	for i, space := range spaces {
		assert.Equal(t, []string{space}, payloads(got[i].all()))
	}
}

func TestMembersListsTheLiveInstances(t *testing.T) {
	c := newCluster(t)
	anthill, anteater := c.Service("anthill", withID("1")), c.Service("anteater", withID("2"))
	for _, contentType := range []string{"eggs", "ants", "ants"} {
		require.NoError(t, anthill.Announce(contentType))
	}
	record(t, anteater, "termites")
	record(t, anteater, "ants", colony.Broadcast())
	want := []colony.Member{
		{Name: "anteater", ID: "2", Consumes: []string{"ants", "termites"}},
		{Name: "anthill", ID: "1", Announces: []string{"ants", "eggs"}},
	}
	assert.Equal(t, want, anthill.Members())
	assert.Equal(t, want, anteater.Members())

	newcomer := c.Service("zoo")
	assert.NotEmpty(t, newcomer.ID)
	assert.Equal(t, append(want, colony.Member{Name: "zoo", ID: newcomer.ID}), newcomer.Members())

	require.NoError(t, newcomer.Shutdown(t.Context()))
	require.EventuallyWithT(t, func(t *assert.CollectT) { assert.Equal(t, want, anthill.Members()) }, patience, 5*time.Millisecond)
}

func TestAnnounceCreatesTheTopicOnEveryNode(t *testing.T) {
	c := newCluster(t)
	require.NoError(t, c.Service("anthill").Announce("ants"))
	for _, node := range c.NSQD() {
		assert.Contains(t, testbed.Topics(t, node), "ants")
	}
}

func TestOperatorsSeeThePatternInTheChannelName(t *testing.T) {
	c := newCluster(t)
	record(t, c.Service("anteater"), "ants")
	record(t, c.Service("watcher"), "ants", colony.Broadcast())
	for _, node := range c.NSQD() {
		channels := testbed.Topics(t, node)["ants"]
		require.Len(t, channels, 2)
		assert.Regexp(t, `watcher.*#ephemeral$`, channels[0])
		assert.Equal(t, "anteater", channels[1])
	}
}
