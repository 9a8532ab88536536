package colony_test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

// The code of these sections of docs/patterns.md is in this file, so that it is compiled.
func TestThePatternsPageShowsCodeThatCompiles(t *testing.T) {
	page, err := os.ReadFile("docs/patterns.md")
	require.NoError(t, err)
	source, err := os.ReadFile("patterns_test.go")
	require.NoError(t, err)
	words := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	for _, heading := range []string{"Typed events", "Batches", "Stopping one handler", "Time limits and chosen delays", "With a database", "Middleware"} {
		_, section, _ := strings.Cut(string(page), "\n## "+heading+"\n")
		section, _, _ = strings.Cut(section, "\n## ")
		blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(section, -1)
		assert.NotEmpty(t, blocks, heading)
		for _, block := range blocks {
			for part := range strings.SplitSeq(block[1], "\n\n") {
				assert.True(t, strings.Contains(words(string(source)), words(part)), "this file lacks:\n%s", part)
			}
		}
	}
}

type Order struct {
	ID, Status string
	Version    int
}

func timed(next colony.Func) colony.Func {
	return func(ctx context.Context, m colony.Message) ([]byte, error) {
		defer func(start time.Time) { log.Println(m.ContentType, time.Since(start)) }(time.Now())
		return next(ctx, m)
	}
}

//nolint:ineffassign,staticcheck // the page leaves out the checks of err
func _(shop, mailer, store *colony.Service, db *sql.DB, order Order, send colony.Func, insertAll func(context.Context, []colony.Message) error) (err error) {
	err = mailer.Handle("order.placed", colony.OnJSON(func(ctx context.Context, o Order) error {
		m, _ := colony.MessageFrom(ctx) // for the ID, header and attempt
		log.Println(m.MessageID, o.Status)
		return nil
	}))

	err = colony.PublishJSON(ctx, shop, "order.placed", order)

	err = store.HandleBatch("click", 1000, 200*time.Millisecond, func(ctx context.Context, ms []colony.Message) error {
		return insertAll(ctx, ms) // in one transaction
	}, colony.Concurrency(4))

	err = mailer.Unhandle(ctx, "order.placed")

	errBusy := errors.New("busy")
	err = mailer.Handle("order.placed", func(ctx context.Context, m colony.Message) ([]byte, error) {
		_, err := send(ctx, m)
		if errors.Is(err, errBusy) {
			return nil, colony.RetryAfter(err, time.Minute)
		}
		return nil, err
	}, colony.Timeout(10*time.Second))

	err = store.Handle("order.placed", func(ctx context.Context, m colony.Message) ([]byte, error) {
		_, err := db.ExecContext(ctx, `INSERT INTO orders (message_id, body) VALUES ($1, $2)
			ON CONFLICT (message_id) DO NOTHING`, m.MessageID, m.Payload)
		return nil, err
	})

	err = store.Handle("order.changed", colony.OnJSON(func(ctx context.Context, o Order) error {
		_, err := db.ExecContext(ctx, `INSERT INTO statuses (id, status, version) VALUES ($1, $2, $3)
			ON CONFLICT (id) DO UPDATE SET status = $2, version = $3 WHERE statuses.version < $3`, o.ID, o.Status, o.Version)
		return err
	}))

	err = mailer.Handle("order.placed", timed(send))
	return err
}

var _, _ = saveOrder, relayOne

func saveOrder(ctx context.Context, tx *sql.Tx, o Order) error {
	event, err := json.Marshal(o)
	if err != nil {
		return err
	}
	if _, err := tx.ExecContext(ctx, `UPDATE orders SET status = $2, version = $3 WHERE id = $1`, o.ID, o.Status, o.Version); err != nil {
		return err
	}
	_, err = tx.ExecContext(ctx, `INSERT INTO outbox (id, type, payload) VALUES ($1, 'order.changed', $2)`, fmt.Sprint(o.ID, "/", o.Version), event)
	return err
}

// relayOne publishes one row. Call it in a loop, and wait a little after sql.ErrNoRows.
func relayOne(ctx context.Context, db *sql.DB, shop *colony.Service) error {
	var m colony.Message
	if err := db.QueryRowContext(ctx, `SELECT id, type, payload FROM outbox LIMIT 1`).Scan(&m.MessageID, &m.ContentType, &m.Payload); err != nil {
		return err
	}
	if err := shop.Publish(ctx, m); err != nil {
		return err
	}
	_, err := db.ExecContext(ctx, `DELETE FROM outbox WHERE id = $1`, m.MessageID)
	return err
}
