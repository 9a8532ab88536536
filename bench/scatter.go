package main

import (
	"cmp"
	"context"
	"fmt"

	"github.com/colonymq/colony"
	"github.com/nats-io/nats.go"
)

// In these rows an operation is one request, and a response from every replica.

// broadcastClient starts the replicas and returns a service that can ask them.
func broadcastClient(t *trial) *colony.Service {
	for range replicas {
		t.serve(echo, colony.Broadcast())
	}
	return t.open(client)
}

func fromAll(responses int) error {
	if responses != replicas {
		return fmt.Errorf("%d responses from %d replicas", responses, replicas)
	}
	return nil
}

func colonyGather(t *trial) result {
	s := broadcastClient(t)
	return t.calls(shared[roundTrip](func(_ int, p []byte) error {
		n := 0
		for r, err := range s.Gather(context.Background(), s.NewMessage(subject, p)) {
			if err := answered(r.Payload, p, err); err != nil {
				return err
			}
			n++
		}
		return fromAll(n)
	}))
}

func colonyRequest(t *trial) result {
	s := broadcastClient(t)
	return t.calls(func(int) roundTrip {
		var sent []byte
		done := make(chan error, 1)
		read := func(responses <-chan colony.Message) error {
			var err error
			n := 0
			for r := range responses {
				err = cmp.Or(err, answered(r.Payload, sent, r.Err))
				n++
			}
			done <- cmp.Or(err, fromAll(n))
			return nil
		}
		return func(_ int, p []byte) error {
			sent = p
			if err := s.Request(s.NewMessage(subject, p), read); err != nil {
				return err
			}
			return <-done
		}
	})
}

// natsScatter is told how many responses to expect, and each caller keeps its inbox instead of subscribing for
// every request.
func natsScatter(t *trial) result {
	for range replicas {
		t.natsSubscribe(func(m *nats.Msg) { t.note(m.Respond(m.Data)) })
	}
	nc := t.nats()
	return t.calls(func(int) roundTrip {
		inbox, err := nc.SubscribeSync(nc.NewInbox())
		t.check(err)
		return func(_ int, p []byte) error {
			if err := nc.PublishRequest(subject, inbox.Subject, p); err != nil {
				return err
			}
			for range replicas {
				r, err := inbox.NextMsg(waitLimit)
				if err != nil {
					return err
				}
				if err := same(r.Data, p); err != nil {
					return err
				}
			}
			return nil
		}
	})
}
