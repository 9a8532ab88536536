package embedded

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/nsqio/nsq/nsqd"
	"github.com/nsqio/nsq/nsqlookupd"
)

const (
	loopback = "127.0.0.1"

	// waitLimit bounds the start and the stop of one server. Both take
	// milliseconds unless the disk or the machine has stalled.
	waitLimit = 30 * time.Second

	// syncTimeout is how soon nsqd records how far a queue's file has been written
	// and read. It is the --sync-timeout that is recommended for production.
	syncTimeout = 250 * time.Millisecond
)

// daemon is what nsqd and nsqlookupd have in common.
type daemon interface {
	Main() error
	Exit()
}

// server is a running daemon.
type server struct {
	name              string
	tcpAddr, httpAddr net.Addr

	daemon daemon
	tcp    net.Listener // nil if it could not be tracked
	done   chan error   // receives Main's result
}

func startLookupd(config Config) (*server, error) {
	if err := checkPorts(config.LookupdTCPPort, config.LookupdHTTPPort); err != nil {
		return nil, err
	}
	log := newLogger(config.Logger, "nsqlookupd")
	opts := nsqlookupd.NewOptions()
	opts.TCPAddress = loopbackAddr(config.LookupdTCPPort)
	opts.HTTPAddress = loopbackAddr(config.LookupdHTTPPort)
	opts.BroadcastAddress = loopback
	opts.Logger = log
	if !log.verbose() {
		opts.LogLevel = nsqlookupd.LOG_WARN
	}
	d, err := nsqlookupd.New(opts)
	if err != nil {
		return nil, err
	}
	s := serve("nsqlookupd", d, d.RealTCPAddr(), d.RealHTTPAddr())
	if err := s.awaitNodes(func([]listedNode) bool { return true }); err != nil {
		return nil, errors.Join(err, s.stop())
	}
	return s, nil
}

func startNSQD(config Config, id int, dir string, lookupd *server) (*server, error) {
	var tcpPort, httpPort int
	if id == 1 {
		tcpPort, httpPort = config.NSQDTCPPort, config.NSQDHTTPPort
	}
	if err := checkPorts(tcpPort, httpPort); err != nil {
		return nil, err
	}
	if tcpPort == 0 && httpPort == 0 {
		tcpPort, httpPort = lastPorts(dir)
	}
	log := newLogger(config.Logger, nodeName(id))
	opts := nsqd.NewOptions()
	opts.ID = int64(id) // the default comes from the host name, so message IDs would collide
	opts.DataPath = dir
	opts.BroadcastAddress = loopback
	opts.NSQLookupdTCPAddresses = []string{lookupd.tcpAddr.String()}
	// A new channel's timeouts and deferrals wait for this refresh: 5 s by default.
	opts.QueueScanRefreshInterval = 100 * time.Millisecond
	if config.DataDir != "" {
		// Without a memory queue the backlog is in files, which outlive a kill.
		opts.MemQueueSize, opts.SyncTimeout = 0, syncTimeout
	}
	opts.Logger = log
	if !log.verbose() {
		opts.LogLevel = nsqd.LOG_WARN
	}
	if config.Configure != nil {
		config.Configure(opts)
	}
	opts.TCPAddress = loopbackAddr(tcpPort)
	opts.HTTPAddress = loopbackAddr(httpPort)
	opts.HTTPSAddress = loopbackAddr(0)

	if err := os.MkdirAll(opts.DataPath, 0o750); err != nil {
		return nil, err
	}
	d, err := nsqd.New(opts)
	if err != nil {
		return nil, err
	}
	if err := d.LoadMetadata(); err != nil {
		// Exit frees the ports and the directory's lock, but it also saves the
		// metadata, and would replace the damaged file with an empty one.
		opts.DataPath = os.DevNull
		opts.LogLevel = nsqd.LOG_FATAL
		d.Exit()
		return nil, err
	}
	self := listedNode{opts.BroadcastAddress, opts.BroadcastTCPPort}
	s := serve(nodeName(id), d, d.RealTCPAddr(), d.RealHTTPAddr())
	if err := savePorts(dir, s); err != nil {
		return nil, errors.Join(err, s.stop())
	}
	if err := lookupd.awaitNodes(func(nodes []listedNode) bool { return slices.Contains(nodes, self) }); err != nil {
		return nil, errors.Join(err, s.stop())
	}
	return s, nil
}

func serve(name string, d daemon, tcpAddr, httpAddr net.Addr) *server {
	s := &server{name: name, tcpAddr: tcpAddr, httpAddr: httpAddr, daemon: d, done: make(chan error, 1)}
	s.tcp = track(d, "tcpListener")
	track(d, "httpListener")
	track(d, "httpsListener")
	go func() { s.done <- d.Main() }()
	return s
}

func (s *server) stop() error {
	stopped := make(chan error, 1)
	go func() {
		if s.tcp == nil {
			s.daemon.Exit()
			stopped <- <-s.done
			return
		}
		// Main returns when the last TCP client has gone. Exit alone does not
		// wait for that, so a late command could create a topic behind its back.
		_ = s.tcp.Close()
		err := <-s.done
		if n, ok := s.daemon.(*nsqd.NSQD); ok {
			deleteEphemeral(n)
		}
		s.daemon.Exit()
		stopped <- err
	}()
	select {
	case err := <-stopped:
		if err != nil {
			return fmt.Errorf("%s had failed: %w", s.name, err)
		}
		return nil
	case <-time.After(waitLimit):
		return fmt.Errorf("%s did not stop within %v", s.name, waitLimit)
	}
}

// deleteEphemeral does at once what nsqd does in the background when the last
// client has gone. A deletion that starts during Exit is a data race in nsqd.
func deleteEphemeral(n *nsqd.NSQD) {
	for _, stats := range n.GetStats("", "", false).Topics {
		topic, err := n.GetExistingTopic(stats.TopicName)
		if err != nil {
			continue
		}
		if strings.HasSuffix(stats.TopicName, "#ephemeral") {
			deleteTopic(n, topic, stats.TopicName)
		}
		for _, channel := range stats.Channels {
			if strings.HasSuffix(channel.ChannelName, "#ephemeral") {
				_ = topic.DeleteExistingChannel(channel.ChannelName) // an error means that nsqd was quicker
			}
		}
	}
}

// deleteTopic returns once a topic's deletion is complete, even if nsqd began it.
func deleteTopic(n *nsqd.NSQD, topic *nsqd.Topic, name string) {
	if topic.Delete() == nil {
		_ = n.DeleteExistingTopic(name) // only the name is left to remove
		return
	}
	for listed := topic; listed == topic; listed, _ = n.GetExistingTopic(name) {
		time.Sleep(time.Millisecond)
	}
}

// listedNode is an entry of nsqlookupd's /nodes.
type listedNode struct {
	Host    string `json:"broadcast_address"`
	TCPPort int    `json:"tcp_port"`
}

// awaitNodes polls s, an nsqlookupd, until its list of nodes satisfies ready.
func (s *server) awaitNodes(ready func([]listedNode) bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), waitLimit)
	defer cancel()
	client := &http.Client{Transport: &http.Transport{}}
	defer client.CloseIdleConnections()

	url := "http://" + s.httpAddr.String() + "/nodes"
	for {
		nodes, err := getNodes(ctx, client, url)
		if err != nil {
			return fmt.Errorf("wait for nsqlookupd to list the nodes: %w", err)
		}
		if ready(nodes) {
			return nil
		}
		time.Sleep(2 * time.Millisecond)
	}
}

func getNodes(ctx context.Context, client *http.Client, url string) ([]listedNode, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return nil, err
	}
	resp, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer resp.Body.Close()
	var list struct{ Producers []listedNode }
	err = json.NewDecoder(resp.Body).Decode(&list)
	return list.Producers, err
}

func loopbackAddr(port int) string { return net.JoinHostPort(loopback, strconv.Itoa(port)) }

func nodeName(id int) string { return "nsqd-" + strconv.Itoa(id) }
