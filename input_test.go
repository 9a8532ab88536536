package colony_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/nsqio/go-nsq"
	"github.com/nsqio/nsq/nsqd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/wire"
)

// sendAll sends m in each way, and returns the errors by method.
func sendAll(ctx context.Context, s *colony.Service, m colony.Message) map[string]error {
	errs := map[string]error{"Emit": s.Emit(m), "Publish": s.Publish(ctx, m), "Request": s.Request(m, newRecorder().read), "Gather": nil}
	_, errs["Call"] = s.Call(ctx, m)
	for _, err := range s.Gather(ctx, m) {
		errs["Gather"] = err
	}
	return errs
}

// useAll gives a content type to each method that takes one.
func useAll(ctx context.Context, s *colony.Service, contentType string) map[string]error {
	errs := sendAll(ctx, s, colony.Message{ContentType: contentType})
	errs["Announce"] = s.Announce(contentType)
	errs["Handle"] = s.Handle(contentType, echo)
	errs["Consume"] = s.Consume(contentType, newRecorder().read)
	errs["PublishBare"] = s.PublishBare(ctx, contentType, []byte("bare"))
	errs["Invalidate"] = s.Invalidate(ctx, contentType, "key")
	_, errs["CallJSON"] = colony.CallJSON[int](ctx, s, contentType, 1)
	return errs
}

func TestABadConfigIsExplained(t *testing.T) {
	t.Parallel()
	for want, config := range map[string]colony.Config{
		"name is empty":          {},
		"Timeout is negative":    {Name: "s", Timeout: -1},
		"CacheBytes is negative": {Name: "s", CacheBytes: -1},
		`"many" is not a port`:   {Name: "s", Lookupd: []string{"host.invalid/many"}},
		"not an HTTP address":    {Name: "s", NSQD: []string{"tcp://host.invalid:4150"}},
	} {
		config.Dial = reaching("")
		s, err := colony.Open(t.Context(), config)
		assert.ErrorContains(t, err, want)
		assert.Nil(t, s)
	}
}

func TestAnInvalidServiceReturnsTheReasonFromEveryMethod(t *testing.T) {
	s := newService(t, "", newCluster(t).Lookupd())

	errs := useAll(t.Context(), s, "job")
	errs["Health"], errs["HandleMessage"] = s.Health(), s.HandleMessage(nil)
	errs["Set"] = s.Cache().Set(t.Context(), "key", nil, 0)

	for method, err := range errs {
		assert.ErrorContains(t, err, "name is empty", method)
	}
	assert.Empty(t, s.Members())
}

func TestEveryMethodFailsAfterShutdown(t *testing.T) {
	s := newCluster(t).Service("worker")
	record(t, s, "job")
	require.NoError(t, s.Shutdown(t.Context()))

	errs := useAll(t.Context(), s, "job")
	errs["Health"] = s.Health()
	errs["HandleMessage"] = s.HandleMessage(nsq.NewMessage(nsq.MessageID{}, wire.Bundle{}.Encode()))
	errs["Set"] = s.Cache().Set(t.Context(), "key", nil, 0)
	_, _, errs["Get"] = s.Cache().Get(t.Context(), "key")

	for method, err := range errs {
		assert.ErrorIs(t, err, colony.ErrClosed, method)
	}
	assert.Empty(t, s.Members())
	assert.NoError(t, s.Shutdown(t.Context()))
}

func TestMistakesAreExplainedAndDisturbNothing(t *testing.T) {
	c := newCluster(t)
	s, ctx := c.Service("worker"), within(t, patience)
	got := record(t, s, "job")
	raw := func(body string) error { return s.HandleMessage(nsq.NewMessage(nsq.MessageID{}, []byte(body))) }

	for want, errs := range map[string]map[string]error{
		"content type is empty": useAll(ctx, s, ""),
		"needs ToName":          sendAll(ctx, s, to("", s.ID, message("job", "bad"))),
		"handler is nil": {
			"Handle":  s.Handle("other", nil),
			"JSON":    s.Handle("other", colony.JSON[int, int](nil)),
			"Consume": s.Consume("other", nil),
			"Request": s.Request(message("job", "bad"), nil),
		},
		"already has a handler": {
			"Handle":    s.Handle("job", answer("usurper")),
			"Broadcast": s.Handle("job", answer("usurper"), colony.Broadcast()),
			"Consume":   s.Consume("job", newRecorder().read),
		},
		"Concurrency needs at least 1": {"Handle": s.Handle("other", echo, colony.Concurrency(0))},
		"Retry needs at least 1":       {"Handle": s.Handle("other", echo, colony.Retry(0, time.Second))},
		"negative delay":               {"Handle": s.Handle("other", echo, colony.Retry(1, -time.Second))},
		"type is empty":                {"Publish": s.Publish(ctx, message("job", "beside a bad one"), colony.Message{})},
		"empty bare payload":           {"PublishBare": s.PublishBare(ctx, "job", nil)},
		"colony's own messages":        {"PublishBare": s.PublishBare(ctx, "job", []byte(wire.Magic))},
		"message is nil":               {"HandleMessage": s.HandleMessage(nil)},
		"plain NSQ message":            {"HandleMessage": raw("hello")},
		"corrupt":                      {"HandleMessage": raw(wire.Magic + "\x01 and then garbage")},
	} {
		for method, err := range errs {
			if assert.ErrorContains(t, err, want, method) {
				assert.Regexp(t, "^colony: ", err.Error())
			}
		}
	}

	assert.NoError(t, s.Publish(ctx), "nothing to send")
	assert.Equal(t, "good", string(call(t, s, message("job", "good")).Payload))
	settle(t, c)
	assert.Equal(t, []string{"good"}, payloads(got.all()))
	assert.Equal(t, []string{"job"}, s.Members()[0].Consumes)
}

func TestAnEmptyPayloadIsAMessage(t *testing.T) {
	s := newCluster(t).Service("worker")
	got := record(t, s, "ping")

	publish(t, s, s.NewMessage("ping", nil))

	assert.Empty(t, call(t, s, s.NewMessage("ping", []byte{})).Payload)
	assert.Equal(t, []string{"", ""}, payloads(got.await(t, 2)))
}

func TestAnyTextIsANameAnIDOrAContentType(t *testing.T) {
	c := newCluster(t)
	client := c.Service("client")
	for _, text := range []string{"Honey Badger", "蟻/🐜", "a\nb\x00\xff", "x#ephemeral", strings.Repeat("long", 100)} {
		s := c.Service(text, withID(text))
		require.NoError(t, s.Announce(text))
		record(t, s, text)

		for _, m := range []colony.Message{message(text, ""), to(text, "", message(text, "")), to(text, text, message(text, ""))} {
			r := call(t, client, m)
			assert.Equal(t, []string{text, text, text}, []string{r.FromName, r.FromID, r.ContentType})
		}
		assert.Contains(t, client.Members(), colony.Member{Name: text, ID: text, Announces: []string{text}, Consumes: []string{text}})
	}
}

func TestSimilarContentTypesStayApart(t *testing.T) {
	c := newCluster(t)
	s, long := c.Service("zoo"), strings.Repeat("a", 64)
	got := map[string]*recorder{}
	for _, contentType := range []string{"ants", "elephants", "Ants", "ants eggs", "ants/eggs", "ants_eggs", long, long + "a", long + "b"} {
		got[contentType] = record(t, s, contentType)
	}

	for contentType := range got {
		publish(t, s, message(contentType, contentType))
	}

	settle(t, c)
	for contentType, r := range got {
		assert.Equal(t, []string{contentType}, payloads(r.all()))
	}
}

func TestAnOversizeMessageFailsAlone(t *testing.T) {
	c := newCluster(t)
	client, worker, huge := c.Service("client"), c.Service("worker"), strings.Repeat("x", 2<<20)
	got := record(t, worker, "job")
	handle(t, worker, "dump", func(context.Context, colony.Message) ([]byte, error) { return make([]byte, 64<<20+1), nil })

	var small []<-chan error
	for _, m := range numbered("job", 100) {
		small = append(small, background(func() error { return client.Emit(m) }))
	}
	for method, err := range sendAll(t.Context(), client, message("job", huge)) {
		assert.ErrorIs(t, err, colony.ErrTooLarge, method)
	}
	for _, done := range small {
		assert.NoError(t, receive(t, done))
	}
	assert.ElementsMatch(t, numbers(100), payloads(got.await(t, 100)))

	_, err := client.Call(t.Context(), message("dump", ""))
	assert.ErrorIs(t, err, colony.ErrTooLarge)
}

func TestTheSizeLimitIsThatOfNSQD(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]int{"lowered": 4 << 10, "raised": 3 << 20} {
		t.Run(name, func(t *testing.T) {
			s := newCluster(t, withNSQD(func(o *nsqd.Options) { o.MaxMsgSize = int64(limit) })).Service("worker")
			got := record(t, s, "job")
			fits := message("job", strings.Repeat("x", limit-512))

			assert.ErrorIs(t, s.Emit(message("job", strings.Repeat("x", limit))), colony.ErrTooLarge)
			publish(t, s, fits, fits, fits) // too much for one bundle
			assert.Len(t, call(t, s, fits).Payload, len(fits.Payload))
			assert.Len(t, got.await(t, 4), 4)
		})
	}
}

func TestInvalidateInTheCallingServiceSaysWhereItBelongs(t *testing.T) {
	c := newCluster(t)
	prices, shop := c.Service("prices"), c.Service("shop")
	handle(t, prices, "price", echo)
	assert.ErrorContains(t, shop.Invalidate(t.Context(), "price", "A-17"), `service "prices" answers it`)
	assert.NoError(t, prices.Invalidate(t.Context(), "price", "A-17"))
}

func TestADeadLetterIsNotPublishedOntoItsOwnQueue(t *testing.T) {
	c := newCluster(t)
	mailer, ops := c.Service("mailer"), c.Service("ops")
	handle(t, mailer, "mail", fail(colony.Permanent(errors.New("no such address"))))
	refused := make(chan error, 1)
	handle(t, ops, colony.DeadLetters("mailer", "mail"), func(ctx context.Context, m colony.Message) ([]byte, error) {
		refused <- ops.Publish(ctx, m)
		return nil, nil
	})
	publish(t, ops, message("mail", ""))
	assert.ErrorContains(t, receive(t, refused), "to replay it")
}
