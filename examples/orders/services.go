package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"math/rand/v2"
	"strconv"
	"strings"
	"time"

	"github.com/colonymq/colony"
)

// The content types.
const (
	orderPlaced    = "order.placed"
	orderConfirmed = "order.confirmed"
	priceQuery     = "price"
)

const unknownItem = "unknown_item"

// An order is the payload of both events. Delivery is at least once, so a real
// service would use the ID to tell a repeat.
type order struct {
	ID       string `json:"id"`
	Item     string `json:"item"`
	Quantity int    `json:"quantity"`
	Email    string `json:"email"`
	Cents    int    `json:"cents,omitempty"`
}

// publish is colony.PublishJSON, with the order's ID as that of the message.
func publish(ctx context.Context, s *colony.Service, contentType string, o order) error {
	payload, err := json.Marshal(o)
	if err != nil {
		return err
	}
	return s.Publish(ctx, colony.Message{ContentType: contentType, MessageID: o.ID, Payload: payload})
}

// confirmOrders prices each order and passes it on. The placed order is finished
// only once nsqd has the confirmed one, so a crash in between loses nothing.
func confirmOrders(s *colony.Service) error {
	return s.Handle(orderPlaced, colony.OnJSON(func(ctx context.Context, o order) error {
		query := colony.Message{ContentType: priceQuery, Payload: []byte(o.Item), CacheKey: o.Item, CacheTTL: time.Minute}
		price, err := s.Call(ctx, query)
		if e, ok := errors.AsType[*colony.Error](err); ok && e.Code == unknownItem {
			return colony.Permanent(e)
		} else if err != nil {
			return err // retried
		}
		cents, err := strconv.Atoi(string(price.Payload))
		if err != nil {
			return err
		}
		o.Cents = cents * o.Quantity
		return publish(ctx, s, orderConfirmed, o)
	}))
}

// quotePrices runs once a minute for an item, however many ask.
func quotePrices(s *colony.Service) error {
	cents := map[string]int{"honey": 850, "wax": 400, "pollen": 1200}
	return s.Handle(priceQuery, func(_ context.Context, m colony.Message) ([]byte, error) {
		price, ok := cents[string(m.Payload)]
		if !ok {
			return nil, &colony.Error{Code: unknownItem, Text: fmt.Sprintf("we do not sell %q", m.Payload)}
		}
		return []byte(strconv.Itoa(price)), nil
	})
}

// sendMail stands for a mail server that fails one time in four.
func sendMail(s *colony.Service, out *log.Logger) error {
	return s.Handle(orderConfirmed, colony.OnJSON(func(_ context.Context, o order) error {
		switch {
		case strings.HasSuffix(o.Email, ".invalid"):
			return colony.Permanent(errors.New("no such mailbox"))
		case rand.IntN(4) == 0:
			return errors.New("the mail server is busy")
		}
		out.Printf("order %q mailed to %q: %d of %q for %d cents", o.ID, o.Email, o.Quantity, o.Item, o.Cents)
		return nil
	}), colony.Retry(4, 100*time.Millisecond))
}

// readDeadLetters reports the orders that a service has given up on.
func readDeadLetters(s *colony.Service, out *log.Logger) error {
	report := func(_ context.Context, m colony.Message) ([]byte, error) {
		out.Printf("order %q left to support at attempt %s: %q", m.MessageID, m.Header[colony.HeaderAttempts], m.Header[colony.HeaderReason])
		return nil, nil
	}
	return errors.Join(
		s.Handle(colony.DeadLetters("orders", orderPlaced), report),
		s.Handle(colony.DeadLetters("books", orderConfirmed), report),
		s.Handle(colony.DeadLetters("mail", orderConfirmed), report),
	)
}
