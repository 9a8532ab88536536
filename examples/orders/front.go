package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/mail"

	"github.com/google/uuid"

	"github.com/colonymq/colony"
)

func frontDoor(s *colony.Service, sales, metrics http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /sales", sales)
	mux.Handle("GET /metrics", metrics)
	mux.HandleFunc("GET /ready", func(w http.ResponseWriter, _ *http.Request) {
		if err := s.Health(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
	mux.HandleFunc("POST /orders", func(w http.ResponseWriter, r *http.Request) {
		o, err := readOrder(http.MaxBytesReader(w, r.Body, 4096))
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		// The order is accepted once nsqd has it, even if no replica is running.
		if err := publish(r.Context(), s, orderPlaced, o); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusAccepted)
		_ = json.NewEncoder(w).Encode(o) // fails only if the client has gone
	})
	return mux
}

func readOrder(body io.Reader) (o order, err error) {
	if err := json.NewDecoder(body).Decode(&o); err != nil {
		return o, fmt.Errorf("the body must be JSON with item, quantity and email: %w", err)
	}
	if o.Item == "" {
		return o, errors.New("item is missing")
	}
	if o.Quantity < 1 || o.Quantity > 1000 {
		return o, fmt.Errorf("quantity must be from 1 to 1000, not %d", o.Quantity)
	}
	address, err := mail.ParseAddress(o.Email)
	if err != nil {
		return o, fmt.Errorf("email is not an address: %w", err)
	}
	return order{ID: uuid.NewString(), Item: o.Item, Quantity: o.Quantity, Email: address.Address}, nil
}
