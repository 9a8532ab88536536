package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nsqio/go-nsq"
	"github.com/nsqio/nsq/nsqd"
	"github.com/rogpeppe/go-internal/testscript"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/colonytest"
	"github.com/colonymq/colony/embedded"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/testbed"
	"github.com/colonymq/colony/internal/wire"
)

// hostile would clear a terminal, retitle it and turn its text around.
const hostile = "\x1b[2J\x1b]0;x\a\r\u009b\u202e"

// A world is the cluster, services and processes of one script.
type world struct {
	t  testing.TB
	ts *testscript.TestScript

	cluster    *colonytest.Cluster
	certs      *testbed.Certs
	services   map[string]*colony.Service // by "name/id"
	behaviours sync.Map                   // "name/id" → what its handlers do
	processes  map[string]*process
}

func newWorld(t testing.TB) *world {
	return &world{t: t, services: map[string]*colony.Service{}, processes: map[string]*process{}}
}

// cluster [low-rdy] [no-memory] [secure] starts two nsqd.
func (w *world) startCluster(args []string) {
	var auth *testbed.AuthServer
	if slices.Contains(args, "secure") {
		w.certs, auth = testbed.NewCerts(w.t), testbed.NewAuthServer(w.t, map[string][]testbed.Authorization{"sesame": testbed.AllowAll()})
		w.ts.Setenv("CA", w.certs.CA)
		w.ts.Setenv("CERT", w.certs.ClientCert)
		w.ts.Setenv("KEY", w.certs.ClientKey)
	}
	w.cluster = colonytest.NewCluster(w.t, func(c *embedded.Config) {
		c.Logger = nil
		c.Configure = func(o *nsqd.Options) {
			if slices.Contains(args, "low-rdy") {
				o.MaxRdyCount = 50
			}
			if slices.Contains(args, "no-memory") {
				o.MemQueueSize = 0
			}
			if auth != nil {
				o.TLSCert, o.TLSKey, o.TLSRootCAFile = w.certs.ServerCert, w.certs.ServerKey, w.certs.CA
				o.TLSRequired, o.TLSClientAuthPolicy, o.AuthHTTPAddresses = nsqd.TLSRequired, "require-verify", []string{auth.Addr}
			}
		}
	})
	w.ts.Setenv("COLONY_LOOKUPD", w.cluster.Lookupd())
	w.ts.Setenv("NSQD0", w.cluster.NSQD()[0])
	w.ts.Setenv("NSQD", strings.Join(w.cluster.NSQD(), ","))
}

// addnode starts one more nsqd.
func (w *world) addNode([]string) {
	_, err := w.cluster.AddNode()
	w.ts.Check(err)
}

// silent sets $SILENT to the address of a server that never answers.
func (w *world) silent([]string) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	w.ts.Check(err)
	w.ts.Defer(func() { l.Close() })
	w.ts.Setenv("SILENT", l.Addr().String())
}

// service returns the instance NAME/ID, which it starts in $COLONY_NAMESPACE.
func (w *world) service(instance string) *colony.Service {
	if w.services[instance] == nil {
		name, id, _ := strings.Cut(instance, "/")
		w.services[instance] = w.cluster.Service(name, func(c *colony.Config) {
			c.ID, c.Namespace, c.Logger = id, w.ts.Getenv("COLONY_NAMESPACE"), slog.New(slog.DiscardHandler)
			if w.certs != nil {
				c.TLS, c.AuthSecret = w.certs.ClientTLS(), "sesame"
			}
		})
	}
	return w.services[instance]
}

// serve NAME/ID TYPE BEHAVIOUR [broadcast] adds a handler. What it handles
// well, it appends to NAME.got.
func (w *world) serve(args []string) {
	w.behaviours.Store(args[0], args[2])
	s := w.service(args[0])
	got := w.create(s.Name + ".got")
	var opts []colony.Option
	if slices.Contains(args, "broadcast") {
		opts = append(opts, colony.Broadcast())
	}
	if args[2] == "flaky" {
		opts = append(opts, colony.Retry(2, time.Millisecond))
	}
	w.ts.Check(s.Handle(args[1], func(ctx context.Context, m colony.Message) ([]byte, error) {
		switch behaviour, _ := w.behaviours.Load(args[0]); behaviour {
		case "fail":
			return nil, colony.Permanent(&colony.Error{Code: "declined", Text: "no funds"})
		case "hostile":
			return []byte(hostile + "\xff"), nil
		case "hostile-failure":
			return nil, colony.Permanent(errors.New(hostile))
		case "stream", "stream-and-hang":
			for i := range 10 {
				if err := s.Publish(ctx, s.NewResponse(m, m.ContentType, fmt.Append(nil, "part ", i))); err != nil {
					return nil, err
				}
				if behaviour == "stream-and-hang" {
					<-ctx.Done()
				}
			}
			return nil, nil
		case "empty":
			return nil, nil
		case "hold": // until it is told to behave otherwise
			fmt.Fprintf(got, "%s holds %s\n", s.ID, m.Payload)
			for behaviour == "hold" && ctx.Err() == nil {
				time.Sleep(5 * time.Millisecond)
				behaviour, _ = w.behaviours.Load(args[0])
			}
			fmt.Fprintf(got, "%s goes on: %v\n", s.ID, ctx.Err())
		case "blame":
			return nil, colony.Permanent(fmt.Errorf("cannot %s", m.Payload))
		case "flaky":
			if m.Attempt == 1 {
				return nil, errors.New("not yet")
			}
		case "id":
			fmt.Fprintln(got, "ID", m.MessageID)
		case "hang":
			<-ctx.Done()
			return nil, ctx.Err()
		}
		_, err := fmt.Fprintf(got, "%q at %s attempt %d %v\n", m.Payload, s.ID, m.Attempt, m.Header)
		return fmt.Appendf(nil, "%s says %s", s.ID, m.Payload), err
	}, opts...))
}

// behave NAME/ID BEHAVIOUR changes what an instance's handlers do.
func (w *world) behave(args []string) { w.behaviours.Store(args[0], args[1]) }

// announce NAME/ID TYPE
func (w *world) announce(args []string) { w.ts.Check(w.service(args[0]).Announce(args[1])) }

// shutdown NAME/ID
func (w *world) shutdown(args []string) {
	w.ts.Check(w.service(args[0]).Shutdown(context.Background()))
	delete(w.services, args[0])
}

// pub NODE TOPIC BODY publishes a plain NSQ message, whose body may have Go's escapes.
func (w *world) pub(args []string) {
	body, err := strconv.Unquote(`"` + args[2] + `"`)
	w.ts.Check(err)
	testbed.Pub(w.t, w.cluster.NSQD()[w.number(args[0])], args[1], []byte(body))
}

// read TOPIC CHANNEL subscribes as a plain NSQ client.
func (w *world) read(args []string) {
	testbed.CreateChannel(w.t, w.cluster.NSQD()[0], args[0], args[1])
	consumer, err := nsq.NewConsumer(args[0], args[1], nsq.NewConfig())
	w.ts.Check(err)
	consumer.SetLogger(nil, nsq.LogLevelError)
	consumer.AddHandler(nsq.HandlerFunc(func(*nsq.Message) error { return nil }))
	w.ts.Defer(consumer.Stop)
	w.channels([]string{"^nsqlookupd " + args[0] + " " + args[1] + "$"})
	w.ts.Check(consumer.ConnectToNSQLookupd(w.cluster.Lookupd()))
}

// channel NODE TOPIC CHANNEL creates a channel that nobody reads.
func (w *world) channel(args []string) {
	testbed.CreateChannel(w.t, w.cluster.NSQD()[w.number(args[0])], args[1], args[2])
}

// bury SERVICE TYPE expired|unwrapped|copy writes a dead letter that otherwise takes
// repeated crashes, a message at the size limit, or the loss of an nsqd to come about.
func (w *world) bury(args []string) {
	body := []byte("unwrapped")
	if args[2] == "expired" {
		request := wire.Envelope{ID: "late", Ask: 1, Deadline: time.Now().UnixNano(), Payload: []byte("expired")}
		header := wire.Header{Token: 1, Name: "caller", ID: "c", ContentType: args[1], Failures: 3, Reason: "the process died"}
		body = wire.Bundle{Header: header, Records: [][]byte{request.Record()}}.Encode()
	}
	node, topic := w.cluster.NSQD()[0], names.Space("").Topic(colony.DeadLetters(args[0], args[1]))
	if args[2] == "copy" {
		header := wire.Header{Token: 1, Name: "shop", ID: "s", ContentType: args[1], Failures: 1, Reason: "declined"}
		header.Numbers = numbers.NewCounter().Next(1)
		b := wire.Bundle{Header: header, Records: [][]byte{(&wire.Envelope{ID: "lost", Payload: []byte("copy")}).Record()}}
		topic, body = names.Twin(topic), wire.Original{Node: 1, Started: 1}.Append(b.Encode())
	}
	testbed.CreateChannel(w.t, node, topic, names.DeadChannel)
	testbed.Pub(w.t, node, topic, body)
}

// channels [!] PATTERN waits until some line "SERVER TOPIC CHANNEL" matches, or
// none does.
func (w *world) channels(args []string) {
	pattern := regexp.MustCompile("(?m)" + args[len(args)-1])
	w.poll(strings.Join(args, " "), func() (string, bool) {
		servers := map[string]map[string][]string{"nsqlookupd": testbed.LookupdTopics(w.t, w.cluster.Lookupd())}
		for i, addr := range w.cluster.NSQD() {
			servers[fmt.Sprint("nsqd", i)] = testbed.Topics(w.t, addr)
		}
		var text strings.Builder
		for server, topics := range servers {
			for topic, channels := range topics {
				for _, channel := range append(channels, "") {
					fmt.Fprintln(&text, server, topic, channel)
				}
			}
		}
		return text.String(), pattern.MatchString(text.String()) == (args[0] != "!")
	})
}

// post FILE URL BODY [KEY VALUE] sends a request in the background, and appends the status
// and body of the response to a file.
func (w *world) post(args []string) {
	req, err := http.NewRequestWithContext(w.t.Context(), http.MethodPost, args[1], strings.NewReader(args[2]))
	w.ts.Check(err)
	if len(args) > 3 {
		req.Header.Set(args[3], args[4])
	}
	out := w.create(args[0])
	go func() {
		resp, err := http.DefaultClient.Do(req)
		if err != nil {
			fmt.Fprintln(out, err)
			return
		}
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body) // the script expects all of it
		fmt.Fprintf(out, "%d %s\n", resp.StatusCode, body)
	}()
}

// get URL writes a page to standard output.
func (w *world) get(args []string) {
	resp, err := http.Get(args[0])
	w.ts.Check(err)
	defer resp.Body.Close()
	_, err = io.Copy(w.ts.Stdout(), resp.Body)
	w.ts.Check(err)
}
