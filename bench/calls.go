package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/colonymq/colony"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/micro"
)

// A roundTrip sends p, and checks that the answer is p again. That covers both directions, and catches an answer
// that was meant for another call.
type roundTrip func(seq int, p []byte) error

func (t *trial) calls(newCaller func(caller int) roundTrip) result {
	return t.closedLoop(func(caller int) func(int) error {
		call, p := newCaller(caller), make([]byte, t.size)
		return func(seq int) error { return call(seq, fill(p, caller, seq)) }
	})
}

// shared is for callers that need no state of their own.
func shared[F any](f F) func(caller int) F { return func(int) F { return f } }

// A document is what the JSON row sends.
type document struct {
	Seq  int    `json:"seq"`
	Kind string `json:"kind"`
	Data []byte `json:"data"`
}

func echo(_ context.Context, m colony.Message) ([]byte, error) { return m.Payload, nil }

func colonyResponder(t *trial) *colony.Service {
	if t.json {
		return t.serve(colony.JSON(func(_ context.Context, d document) (document, error) { return d, nil }))
	}
	return t.serve(func(ctx context.Context, m colony.Message) ([]byte, error) {
		return m.Payload, cmp.Or(t.checkHeader(func(key string) string { return m.Header[key] }), t.occupy(ctx))
	})
}

func colonyCall(t *trial) result {
	var responder *colony.Service
	clients := make([]*colony.Service, t.clients)
	for i := range clients {
		clients[i] = t.open(client)
	}
	for range t.servers {
		if t.apart {
			t.spawn("colony responder")
		} else {
			responder = colonyResponder(t)
		}
	}
	return t.calls(func(caller int) roundTrip { return colonyCaller(t, caller, clients[caller%len(clients)], responder) })
}

// pick chooses a call's content type. Callers that take the types in turn fall into step, and share more bundles
// than independent ones do.
func (t *trial) pick(caller, seq int) int {
	if t.inTurn {
		return seq
	}
	x := (uint64(caller)<<32 | uint64(seq)) * 0x9e3779b97f4a7c15
	return int((x ^ x>>32) * 0x9e3779b97f4a7c15 >> 33)
}

func colonyCaller(t *trial, caller int, s, responder *colony.Service) roundTrip {
	compose := t.composer(s, responder)
	return func(seq int, p []byte) error {
		if t.json {
			d, err := colony.CallJSON[document](context.Background(), s, subject, document{seq, subject, p})
			return answered(d.Data, p, err)
		}
		var m colony.Message
		compose(&m, t.pick(caller, seq), p)
		r, err := s.Call(context.Background(), m)
		return answered(r.Payload, p, err)
	}
}

func answered(got, want []byte, err error) error {
	if err != nil {
		return err
	}
	return same(got, want)
}

func microResponder(t *trial) {
	respond := func(r micro.Request) {
		t.note(t.checkHeader(r.Headers().Get))
		if !t.json {
			t.note(r.Respond(r.Data()))
			return
		}
		var d document
		t.note(json.Unmarshal(r.Data(), &d))
		t.note(r.RespondJSON(d))
	}
	nc := t.nats()
	s, err := micro.AddService(nc, micro.Config{Name: server, Version: "1.0.0"})
	t.check(err)
	for _, name := range t.contentTypes() { // the replicas of an endpoint form a queue group
		t.check(s.AddEndpoint(name, micro.HandlerFunc(respond)))
	}
	t.check(nc.Flush())
}

func microCall(t *trial) result {
	clients := make([]*nats.Conn, t.clients)
	for i := range clients {
		clients[i] = t.nats()
	}
	for range t.servers {
		if t.apart {
			t.spawn("micro responder")
		} else {
			microResponder(t)
		}
	}
	return t.calls(func(caller int) roundTrip { return microCaller(t, caller, clients[caller%len(clients)]) })
}

func microCaller(t *trial, caller int, nc *nats.Conn) roundTrip {
	subjects := t.contentTypes()
	var h nats.Header
	if t.headers {
		h = nats.Header{}
		for key, value := range header {
			h.Set(key, value)
		}
	}
	request := func(seq int, p []byte) ([]byte, error) {
		to := subjects[t.pick(caller, seq)%len(subjects)]
		r, err := nc.RequestMsgWithContext(context.Background(), &nats.Msg{Subject: to, Header: h, Data: p})
		if err != nil {
			return nil, err
		}
		return r.Data, nil
	}
	return func(seq int, p []byte) error {
		if !t.json {
			r, err := request(seq, p)
			return answered(r, p, err)
		}
		in, err := json.Marshal(document{seq, subject, p})
		if err != nil {
			return err
		}
		out, err := request(seq, in)
		if err != nil {
			return err
		}
		var d document
		err = json.Unmarshal(out, &d)
		return answered(d.Data, p, err)
	}
}

// goNSQCall is the least that request/reply needs: a topic each way, with the payload's own caller number as the
// correlation ID. Neither end waits for nsqd to accept a message.
func goNSQCall(t *trial) result {
	// Under load a small buffer beats none, and a large one never fills and waits for its timer.
	const outputBuffer = 4 * KiB
	requests, responses := t.nsqProducer(), t.nsqProducer()
	inboxes := make([]chan []byte, t.callers)
	for i := range inboxes {
		inboxes[i] = make(chan []byte, 1)
	}
	t.nsqConsume(subject, outputBuffer, func(p []byte) { t.note(responses.PublishAsync("responses", p, nil)) })
	t.nsqConsume("responses", outputBuffer, func(p []byte) {
		caller, _, err := verify(p, t.size)
		if t.note(err); err == nil {
			inboxes[caller] <- p
		}
	})
	return t.calls(func(caller int) roundTrip {
		timeout := time.NewTimer(waitLimit)
		return func(_ int, p []byte) error {
			if err := requests.PublishAsync(subject, p, nil); err != nil {
				return err
			}
			timeout.Reset(waitLimit)
			select {
			case r := <-inboxes[caller]:
				return same(r, p)
			case <-timeout.C:
				return fmt.Errorf("no response in %v", waitLimit)
			}
		}
	})
}
