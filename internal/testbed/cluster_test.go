//go:build unix

package testbed

import (
	"crypto/tls"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/nsqio/go-nsq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestStopKeepsMessagesAndKillLosesThem(t *testing.T) {
	node := NewCluster(t, 1).Node(0)
	silent, err := net.Dial("tcp", node.TCP) // must not hold up the stop
	require.NoError(t, err)
	defer silent.Close()
	Pub(t, node.HTTP, "ants", []byte("saved"))
	node.Restart()
	require.Equal(t, 1, Stats(t, node.HTTP)[0].Depth)

	Pub(t, node.HTTP, "ants", []byte("only in memory"))
	node.Kill()
	require.False(t, node.Running())
	node.Start()
	require.Equal(t, 1, Stats(t, node.HTTP)[0].Depth)
}

func TestClusterComesBackWithItsTopics(t *testing.T) {
	c := NewCluster(t, 1)
	CreateChannel(t, c.NSQD()[0], "ants", "anteater")
	c.LookupdServer().Kill()
	c.Node(0).Stop()
	c.LookupdServer().Start()
	c.Node(0).Start()

	want := map[string][]string{"ants": {"anteater"}}
	require.Equal(t, want, Topics(t, c.NSQD()[0]))
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		assert.Equal(t, want, LookupdTopics(t, c.Lookupd()))
	}, waitLimit, 5*time.Millisecond)
}

func TestFlagsReachTheirNodes(t *testing.T) {
	c := NewCluster(t, 1, "--mem-queue-size=0")
	c.AddNode("--msg-timeout=2s")
	option := func(node int, name string) (value int64) {
		getJSON(t, c.Node(node).HTTP, "/config/"+name, &value)
		return value
	}
	require.Zero(t, option(0, "mem_queue_size"))
	require.Zero(t, option(1, "mem_queue_size"))
	require.EqualValues(t, time.Minute, option(0, "msg_timeout"))
	require.EqualValues(t, 2*time.Second, option(1, "msg_timeout"))
}

func TestPortsStayReservedWhileAServerIsDown(t *testing.T) {
	lookupd := NewCluster(t, 0).LookupdServer()
	lookupd.Stop()
	_, err := reserveBlock(lookupd.guard.Addr().(*net.TCPAddr).Port)
	require.Error(t, err)
}

func TestTLSAndAuth(t *testing.T) {
	certs := NewCerts(t)
	auth := NewAuthServer(t, map[string][]Authorization{"right": AllowAll()})
	node := NewCluster(t, 1, certs.Flags("--tls-required", "--tls-client-auth-policy=require-verify", auth.Flag())...).Node(0)

	publish := func(secret string, tlsConfig *tls.Config) error {
		config := nsq.NewConfig()
		config.TlsV1, config.TlsConfig, config.AuthSecret = true, tlsConfig, secret
		producer, err := nsq.NewProducer(node.TCP, config)
		require.NoError(t, err)
		defer producer.Stop()
		producer.SetLogger(nil, nsq.LogLevelError)
		return producer.Publish("ants", []byte("ant"))
	}
	anonymous := certs.ClientTLS()
	anonymous.Certificates = nil
	require.Error(t, publish("right", anonymous))
	require.ErrorContains(t, publish("wrong", certs.ClientTLS()), "E_AUTH_FAILED")
	require.NoError(t, publish("right", certs.ClientTLS()))
	require.Contains(t, auth.Secrets(), "right")

	client := http.Client{Transport: &http.Transport{TLSClientConfig: certs.ClientTLS(), DisableKeepAlives: true}}
	resp, err := client.Get("https://" + node.HTTPS + "/ping")
	require.NoError(t, err)
	defer resp.Body.Close()
	require.Equal(t, http.StatusOK, resp.StatusCode)
}
