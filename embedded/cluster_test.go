package embedded_test

import (
	"bytes"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/nsqio/nsq/nsqd"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/colonymq/colony/embedded"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEveryNodeIsListedOnLoopbackWithItsOwnID(t *testing.T) {
	c := start(t, embedded.Config{Nodes: 2, Configure: func(o *nsqd.Options) {
		o.MaxMsgSize = 4096
		o.HTTPAddress = "ignored"
	}})
	added, err := c.AddNode()
	require.NoError(t, err)
	require.Len(t, c.NSQD(), 3)
	require.Equal(t, added, c.NSQD()[2])

	listed := get(t, c.Lookupd(), "/nodes")
	for i, addr := range c.NSQD() {
		require.Regexp(t, `^127\.0\.0\.1:`, addr)
		require.Contains(t, listed, fmt.Sprintf(`"http_port":%d`, port(t, addr)))
		require.Equal(t, strconv.Itoa(i+1), get(t, addr, "/config/id"))
		require.Equal(t, "4096", get(t, addr, "/config/max_msg_size"))
	}
}

func TestPortInUseIsNamed(t *testing.T) {
	taken := port(t, start(t, embedded.Config{}).Lookupd())
	for _, config := range []embedded.Config{
		{LookupdTCPPort: taken}, {LookupdHTTPPort: taken}, {NSQDTCPPort: taken}, {NSQDHTTPPort: taken},
	} {
		_, err := embedded.Start(config)
		require.ErrorContains(t, err, fmt.Sprintf("port %d", taken))
	}
}

func TestNegativeNodesAreRefused(t *testing.T) {
	_, err := embedded.Start(embedded.Config{Nodes: -1})
	require.ErrorContains(t, err, "Nodes is -1")
}

func TestCloseDisconnectsEveryClient(t *testing.T) {
	var dir string
	c := start(t, embedded.Config{Configure: func(o *nsqd.Options) { dir = o.DataPath }})
	node := c.NSQD()[0]
	silent := dial(t, tcpAddr(t, node))
	conns := []net.Conn{silent, dial(t, node), dial(t, c.Lookupd())}
	for i := range 20 {
		conn := dial(t, tcpAddr(t, node))
		_, err := fmt.Fprintf(conn, "  V2SUB topic%d#ephemeral channel#ephemeral\n", i)
		require.NoError(t, err)
		conns = append(conns, conn)
	}

	require.NoError(t, c.Close())
	for _, conn := range conns {
		_, err := io.ReadAll(conn)
		require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	}
	require.NoDirExists(t, filepath.Dir(dir))
	require.NoError(t, c.Close())
	_, err := c.AddNode()
	require.ErrorContains(t, err, "closed")
}

func TestDataDirKeepsMessages(t *testing.T) {
	config := embedded.Config{DataDir: filepath.Join(t.TempDir(), "new")}
	c := start(t, config)
	resp, err := http.Post("http://"+c.NSQD()[0]+"/pub?topic=ants", "", strings.NewReader("ant"))
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())

	_, err = embedded.Start(config)
	require.ErrorContains(t, err, "in use")

	require.NoError(t, c.Close())
	require.Contains(t, get(t, start(t, config).NSQD()[0], "/stats?format=json"), `"depth":1`)
}

func TestDataDirBringsBackAllItsNodes(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, start(t, embedded.Config{DataDir: dir, Nodes: 3}).Close())
	require.NoError(t, os.Rename(filepath.Join(dir, "nsqd-2"), filepath.Join(dir, "nsqd-2.old")))

	c := start(t, embedded.Config{DataDir: dir})
	_, err := c.AddNode()
	require.NoError(t, err)
	var ids []string
	for _, addr := range c.NSQD() {
		ids = append(ids, get(t, addr, "/config/id"))
	}
	require.Equal(t, []string{"1", "3", "4"}, ids)
}

func TestDamagedMetadataIsReportedAndKept(t *testing.T) {
	config := embedded.Config{DataDir: t.TempDir()}
	require.NoError(t, start(t, config).Close())
	file := filepath.Join(config.DataDir, "nsqd-1", "nsqd.dat")
	require.NoError(t, os.WriteFile(file, []byte("{damaged"), 0o600))

	_, err := embedded.Start(config)
	require.ErrorContains(t, err, file)
	kept, err := os.ReadFile(file)
	require.NoError(t, err)
	require.Equal(t, "{damaged", string(kept))

	require.NoError(t, os.Remove(file))
	start(t, config)
}

func TestRoutineLogsAreAtDebugLevel(t *testing.T) {
	logs := func(level slog.Level) string {
		var out bytes.Buffer
		log := slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{Level: level}))
		require.NoError(t, start(t, embedded.Config{Logger: log}).Close())
		return out.String()
	}
	require.Contains(t, logs(slog.LevelDebug), "server=nsqd-1")
	require.NotContains(t, logs(slog.LevelInfo), "listening")
}

func TestTopicThatGoesBeforeItsChannelIsNoWarning(t *testing.T) {
	var out bytes.Buffer
	c := start(t, embedded.Config{Logger: slog.New(slog.NewTextHandler(&out, &slog.HandlerOptions{Level: slog.LevelDebug}))})
	// A real nsqd sends this order only by chance.
	conn := dial(t, strings.Trim(get(t, c.NSQD()[0], "/config/nsqlookupd_tcp_addresses"), `[]"`))
	peer := `{"broadcast_address":"127.0.0.1","tcp_port":1,"http_port":1,"version":"1"}`
	_, err := fmt.Fprintf(conn, "  V1IDENTIFY\n\x00\x00\x00%c%sREGISTER ants hill\nUNREGISTER ants\n", len(peer), peer)
	require.NoError(t, err)
	require.NoError(t, conn.(*net.TCPConn).CloseWrite())
	_, err = io.ReadAll(conn)
	require.NoError(t, err)

	require.NoError(t, c.Close())
	require.Regexp(t, `level=DEBUG .*unexpected UNREGISTER`, out.String())
}

func start(t *testing.T, config embedded.Config) *embedded.Cluster {
	t.Helper()
	c, err := embedded.Start(config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, c.Close()) })
	return c
}

func get(t *testing.T, addr, path string) string {
	t.Helper()
	resp, err := http.Get("http://" + addr + path)
	require.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return string(body)
}

func dial(t *testing.T, addr string) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", addr)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(20*time.Second)))
	return conn
}

func tcpAddr(t *testing.T, httpAddr string) string {
	t.Helper()
	return "127.0.0.1:" + get(t, httpAddr, "/config/broadcast_tcp_port")
}

func port(t *testing.T, addr string) int {
	t.Helper()
	a, err := net.ResolveTCPAddr("tcp", addr)
	require.NoError(t, err)
	return a.Port
}
