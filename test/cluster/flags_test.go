package cluster

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/testbed"
)

func TestAShortMaximumHeartbeatIsRespected(t *testing.T) {
	t.Parallel()
	c := testbed.NewCluster(t, 1, "--max-heartbeat-interval=3s")
	open(t, "worker", through(c)).work()
	open(t, "client", through(c)).call(patience)
}

// Only nsqd after 1.3.0 has --max-defer-timeout. This one enforces the same limit
// under its older name, and a proxy reports it as the later ones do.
func TestADelayMayExceedTheMaximumDeferral(t *testing.T) {
	t.Parallel()
	node := testbed.NewCluster(t, 0).AddLoneNode("--max-req-timeout=500ms")
	mux, proxy := http.NewServeMux(), httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: node.HTTP})
	mux.Handle("/", proxy)
	for name, limit := range map[string]time.Duration{"max_req_timeout": time.Hour, "max_defer_timeout": 500 * time.Millisecond} {
		mux.HandleFunc("/config/"+name, func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, int64(limit)) })
	}
	later := httptest.NewServer(mux)
	t.Cleanup(later.Close)
	n := newNetwork(node)
	n.route(node.HTTP, later.Listener.Addr().String())
	worker := open(t, "worker", colony.Config{NSQD: []string{node.HTTP}, Dial: n.dial})
	got := worker.work()

	m := job("delayed")
	m.NotBefore = time.Now().Add(2 * time.Second)
	worker.publish(m)

	got.await(t, "delayed", 1)
	assert.False(t, time.Now().Before(m.NotBefore))
}

func TestTheLimitOnConsumersIsNamed(t *testing.T) {
	t.Parallel()
	c := testbed.NewCluster(t, 1, "--max-channel-consumers=1")
	open(t, "worker", through(c)).work()
	config := through(c)
	config.Timeout = 5 * time.Second

	err := open(t, "worker", config).Handle("job", func(context.Context, colony.Message) ([]byte, error) { return nil, nil })

	assert.ErrorContains(t, err, "--max-channel-consumers")
	assert.NotErrorIs(t, err, context.DeadlineExceeded)
}

func TestSendersWaitForAnAuthServerThatIsDown(t *testing.T) {
	t.Parallel()
	auth := testbed.NewAuthServer(t, map[string][]testbed.Authorization{"hunter2": testbed.AllowAll()})
	auth.TTL.Store(1)
	config := through(testbed.NewCluster(t, 1, auth.Flag()))
	config.AuthSecret = "hunter2"
	worker := open(t, "worker", config)
	got := worker.work()

	auth.Down.Store(true)
	eventually(t, func(c *assert.CollectT) {
		_ = worker.Publish(within(t, 200*time.Millisecond), job("until the authorisation expires"))
		assert.ErrorContains(c, worker.Health(), "auth server")
	})
	err := worker.Publish(within(t, 300*time.Millisecond), job("impatient"))
	require.ErrorIs(t, err, context.DeadlineExceeded)
	assert.ErrorContains(t, err, "auth server")

	time.AfterFunc(time.Second, func() { auth.Down.Store(false) })
	worker.publish(job("patient sender"))
	got.await(t, "patient sender", 1)
	assert.Empty(t, worker.log.with("hunter2"))
}
