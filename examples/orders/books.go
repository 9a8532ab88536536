package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/colonymq/colony"
)

// books stands for a database table whose unique key is the order's ID.
type books struct {
	mu    sync.Mutex
	cents map[string]int
}

// keepBooks records the confirmed orders, many to an insert. They are finished only
// once that has succeeded.
func keepBooks(s *colony.Service, b *books) error {
	return s.HandleBatch(orderConfirmed, 500, 100*time.Millisecond, func(_ context.Context, ms []colony.Message) error {
		orders := make([]order, len(ms))
		for i, m := range ms {
			if err := json.Unmarshal(m.Payload, &orders[i]); err != nil {
				return colony.Permanent(err) // colony finds the one, and runs the others again
			}
		}
		b.insert(orders)
		return nil
	})
}

// insert counts a repeated order once.
func (b *books) insert(orders []order) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.cents == nil {
		b.cents = map[string]int{}
	}
	for _, o := range orders {
		b.cents[o.ID] = o.Cents
	}
}

func (b *books) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	b.mu.Lock()
	orders, total := len(b.cents), 0
	for _, cents := range b.cents {
		total += cents
	}
	b.mu.Unlock()
	fmt.Fprintf(w, "%d orders for %d cents\n", orders, total)
}
