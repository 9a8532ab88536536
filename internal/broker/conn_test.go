package broker_test

import (
	"context"
	"encoding/binary"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/nsqio/go-nsq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
)

func frame(kind int32, data string) string {
	return string(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(4+len(data))), uint32(kind))) + data
}

// scripted returns a cluster of one fake nsqd, which says the same on each TCP
// connection whatever it is asked, and then hangs up.
func scripted(t *testing.T, script string) *broker.Cluster {
	mux := http.NewServeMux()
	mux.HandleFunc("/info", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, `{"tcp_port":1}`) })
	mux.HandleFunc("/config/", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "1048576") })
	api := httptest.NewServer(mux)
	t.Cleanup(api.Close)

	c, err := broker.New(broker.Config{
		NSQD: []string{api.URL}, Logger: slog.New(slog.DiscardHandler),
		Dial: func(ctx context.Context, network, addr string) (net.Conn, error) {
			if addr == api.Listener.Addr().String() {
				return new(net.Dialer).DialContext(ctx, network, addr)
			}
			client, server := net.Pipe()
			go func() { _, _ = io.Copy(io.Discard, server) }()
			go func() {
				defer server.Close()
				_, _ = io.WriteString(server, script)
			}()
			return client, nil
		},
	})
	require.NoError(t, err)
	c.Start()
	t.Cleanup(c.Close)
	return c
}

func TestAServerThatBreaksTheProtocolIsReported(t *testing.T) {
	identified := frame(nsq.FrameTypeResponse, `{"max_rdy_count":2500}`)
	for name, tc := range map[string]struct{ script, want string }{
		"huge frame":           {"\xff\xff\xff\xff", "a frame of 4294967295 bytes"},
		"huge frame later":     {identified + "\x7f\xff\xff\xff", "a frame of 2147483647 bytes"},
		"HTTP":                 {"HTTP/1.1 400 Bad Request\r\n\r\n", "is this nsqd's TCP port?"},
		"frame without a type": {"\x00\x00\x00\x01x", "too small"},
		"half a frame":         {identified[:10], "unexpected EOF"},
		"garbage for IDENTIFY": {frame(nsq.FrameTypeResponse, "}{"), "answer to IDENTIFY"},
		"refusal":              {frame(nsq.FrameTypeError, "E_BAD_BODY no"), "E_BAD_BODY no"},
		"an OK too many":       {identified + frame(nsq.FrameTypeResponse, "OK"), "EOF"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := scripted(t, tc.script)
			require.EventuallyWithT(t, func(t *assert.CollectT) {
				assert.ErrorContains(t, c.Err(), tc.want)
			}, 10*time.Second, 5*time.Millisecond)
		})
	}
}
