package main

import (
	"encoding/json"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/colonytest"
)

const patience, poll = 60 * time.Second, 10 * time.Millisecond

func TestRollingTheReplicasUnderLoadLosesNoOrder(t *testing.T) {
	t.Parallel()
	shop := newShop(t)

	var customers sync.WaitGroup
	var accepted sync.Map
	var placed atomic.Int64
	var rolled atomic.Bool
	stop := func() { rolled.Store(true); customers.Wait() }
	defer stop()
	for range 4 {
		customers.Go(func() {
			// The pace leaves a small machine time for the rest.
			for ticks := time.Tick(2 * time.Millisecond); !rolled.Load() && placed.Add(1) < 100_000; <-ticks {
				accepted.Store(shop.place(t, "honey", "ada@example.com"), true)
			}
		})
	}
	for range 3 {
		before := shop.outcomes.count()
		require.Eventually(t, func() bool { return shop.outcomes.count() >= before+100 }, patience, poll)
		require.NoError(t, shop.roll(t.Context()))
	}
	stop()

	var ids []string
	for id := range accepted.Range {
		ids = append(ids, id.(string))
	}
	require.EventuallyWithT(t, func(t *assert.CollectT) { assert.Equal(t, len(ids), shop.outcomes.count()) }, patience, poll)
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.Equal(t, fmt.Sprintf("%d orders for %d cents\n", len(ids), 1700*len(ids)), shop.do("GET", "/sales", "").Body.String())
	}, patience, poll)
	require.NoError(t, shop.stop())

	// The mail server sometimes fails every attempt. Nothing else may go wrong.
	mailed := 0
	for _, id := range ids {
		outcomes := shop.outcomes.of(id)
		require.Len(t, outcomes, 1, "order %s", id)
		if outcomes[0] == `mailed to "ada@example.com": 2 of "honey" for 1700 cents` {
			mailed++
		} else {
			require.Equal(t, `left to support at attempt 4: "the mail server is busy"`, outcomes[0])
		}
	}
	assert.Greater(t, mailed, len(ids)*9/10, "retries overcome most failures")
	t.Logf("%d orders, %d mailed, %d left to support", len(ids), mailed, len(ids)-mailed)

	metrics := shop.do("GET", "/metrics", "").Body.String()
	assert.Regexp(t, fmt.Sprintf(`messaging_client_sent_messages_total\{colony_service="front".*\} %d\n`, len(ids)), metrics)
	assert.Regexp(t, `colony_retries_total\{colony_service="mail"`, metrics)
	assert.Regexp(t, `colony_cache_hits_total\{colony_service="prices"`, metrics)
	assert.Regexp(t, `messaging_process_duration_seconds_count\{colony_service="orders"`, metrics)
}

func TestAHopelessOrderGoesToSupportAtOnce(t *testing.T) {
	t.Parallel()
	shop := newShop(t)
	unknown, bounced := shop.place(t, "jam", "ada@example.com"), shop.place(t, "wax", "ada@nowhere.invalid")

	require.Eventually(t, func() bool { return shop.outcomes.count() == 2 }, patience, poll)
	assert.Equal(t, []string{`left to support at attempt 1: "unknown_item: we do not sell \"jam\""`}, shop.outcomes.of(unknown))
	assert.Equal(t, []string{`left to support at attempt 1: "no such mailbox"`}, shop.outcomes.of(bounced))
}

func TestTheFrontDoorSaysWhyItRefuses(t *testing.T) {
	t.Parallel()
	shop := newShop(t)
	for body, reason := range map[string]string{
		`honey, please`:                         "must be JSON",
		`{"quantity":1}`:                        "item is missing",
		`{"item":"wax","quantity":-1}`:          "quantity must be",
		`{"item":"wax","quantity":1}`:           "email is not an address",
		`{"item":"` + strings.Repeat("x", 5000): "too large",
	} {
		response := shop.do("POST", "/orders", body)
		assert.Equal(t, http.StatusBadRequest, response.Code)
		assert.Contains(t, response.Body.String(), reason)
	}

	assert.Equal(t, http.StatusOK, shop.do("GET", "/ready", "").Code)
	require.NoError(t, shop.stop())
	assert.Equal(t, http.StatusServiceUnavailable, shop.do("GET", "/ready", "").Code)
	assert.Equal(t, http.StatusServiceUnavailable, shop.do("POST", "/orders", `{"item":"wax","quantity":1,"email":"a@example.com"}`).Code)
}

// A shop is a running pipeline on two nsqd.
type shop struct {
	*pipeline
	door     http.Handler
	outcomes *outcomes
}

func newShop(t *testing.T) *shop {
	observer, metrics, err := newMetrics()
	require.NoError(t, err)
	config := colonytest.NewCluster(t).Config("")
	config.Observer = observer
	config.Logger = slog.New(slog.DiscardHandler) // it would tell of each failed mail

	out := &outcomes{byID: map[string][]string{}}
	p := &pipeline{config: config, out: log.New(out, "", 0)}
	t.Cleanup(func() { assert.NoError(t, p.stop()) })
	require.NoError(t, p.start(t.Context()))
	return &shop{p, frontDoor(p.front, &p.books, metrics), out}
}

func (s *shop) do(method, path, body string) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	s.door.ServeHTTP(response, httptest.NewRequest(method, path, strings.NewReader(body)))
	return response
}

func (s *shop) place(t *testing.T, item, email string) (id string) {
	response := s.do("POST", "/orders", fmt.Sprintf(`{"item":%q,"quantity":2,"email":%q}`, item, email))
	assert.Equal(t, http.StatusAccepted, response.Code, response.Body)
	var o order
	assert.NoError(t, json.Unmarshal(response.Body.Bytes(), &o))
	return o.ID
}

// outcomes collects the lines that the pipeline prints, by order.
type outcomes struct {
	mu   sync.Mutex
	byID map[string][]string
}

func (o *outcomes) Write(line []byte) (int, error) {
	id, outcome, _ := strings.Cut(strings.TrimPrefix(string(line), `order "`), `" `)
	o.mu.Lock()
	defer o.mu.Unlock()
	o.byID[id] = append(o.byID[id], strings.TrimSpace(outcome))
	return len(line), nil
}

func (o *outcomes) count() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.byID)
}

func (o *outcomes) of(id string) []string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.byID[id]
}
