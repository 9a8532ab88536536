package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/colonymq/colony"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/nsqio/go-nsq"
)

const (
	client, server = "client", "server" // service names
	subject        = "work"             // a content type, a subject or a topic
	replicas       = 3
)

// open starts a colony service on default settings, unless the row varies them.
func (t *trial) open(name string) *colony.Service {
	t.needNSQ()
	s, err := colony.Open(t.ctx, colony.Config{
		Name: name, Lookupd: []string{t.Lookupd.HTTP}, TLS: t.clientTLS(), Copies: t.copies, Observer: t.observer(),
	})
	t.check(err)
	t.cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), waitLimit)
		defer cancel()
		if err := s.Shutdown(ctx); !errors.Is(err, colony.ErrClosed) {
			t.note(err)
		}
	})
	return s
}

// contentTypes starts with subject.
func (t *trial) contentTypes() []string {
	types := []string{subject}
	for i := 1; i < t.types; i++ {
		types = append(types, fmt.Sprint(subject, i))
	}
	return types
}

// serve starts a service that handles each of the trial's content types.
func (t *trial) serve(f colony.Func, opts ...colony.Option) *colony.Service {
	s := t.open(server)
	for _, contentType := range t.contentTypes() {
		t.check(s.Handle(contentType, f, opts...))
	}
	return s
}

// composer returns a function that sets *m to a message of the kind that the trial asks for.
func (t *trial) composer(from, to *colony.Service) func(m *colony.Message, seq int, p []byte) {
	types := t.contentTypes()
	return func(m *colony.Message, seq int, p []byte) {
		*m = from.NewMessage(types[uint32(seq)%uint32(len(types))], p)
		if t.direct {
			m.ToName, m.ToID = to.Name, to.ID
		}
		if t.headers {
			m.Header = header
		}
	}
}

var header = map[string]string{
	"Traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
	"Tenant":      "anthill",
	"Locale":      "en-GB",
	"User":        "1234567",
}

// checkHeader is nil if the trial sends no headers, or get finds them.
func (t *trial) checkHeader(get func(key string) string) error {
	if t.headers && get("Traceparent") != header["Traceparent"] {
		return errors.New("a header arrived damaged")
	}
	return nil
}

func (t *trial) nats() *nats.Conn {
	t.needNATS()
	nc, err := nats.Connect(t.NATS.TCP, nats.NoReconnect(), nats.SkipSubjectValidation(),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { t.fail(err) }))
	t.check(err)
	t.cleanup(nc.Close)
	return nc
}

func (t *trial) natsSubscribe(f nats.MsgHandler) {
	nc := t.nats()
	_, err := nc.Subscribe(subject, f)
	t.check(err)
	t.check(nc.Flush())
}

func (t *trial) jetStream() jetstream.JetStream {
	js, err := jetstream.New(t.nats())
	t.check(err)
	return js
}

// deadline is one context for all of a trial's JetStream operations. Given one without a deadline, the client
// would make a new one for each.
func (t *trial) deadline() context.Context {
	ctx, cancel := context.WithTimeout(t.ctx, 2**duration+waitLimit)
	t.cleanup(cancel)
	return ctx
}

func (t *trial) nsqProducer() *nsq.Producer {
	t.needNSQ()
	p, err := nsq.NewProducer(t.NSQD.TCP, nsq.NewConfig())
	t.check(err)
	p.SetLogger(nil, nsq.LogLevelError)
	t.cleanup(p.Stop)
	t.check(p.Ping())
	return p
}

// nsqConsume calls f for each message. nsqd holds back up to outputBuffer bytes, to save writes.
func (t *trial) nsqConsume(topic string, outputBuffer int64, f func(body []byte)) {
	t.needNSQ()
	config := nsq.NewConfig()
	config.MaxInFlight, config.OutputBufferSize = 2500, outputBuffer // 2500 is nsqd's most
	config.OutputBufferTimeout = 25 * time.Millisecond               // and this its least
	c, err := nsq.NewConsumer(topic, server, config)
	t.check(err)
	c.SetLogger(nil, nsq.LogLevelError)
	c.AddHandler(nsq.HandlerFunc(func(m *nsq.Message) error { f(m.Body); return nil }))
	t.check(c.ConnectToNSQD(t.NSQD.TCP))
	t.cleanup(func() { c.Stop(); <-c.StopChan })
}
