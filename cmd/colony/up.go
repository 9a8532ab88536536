package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os/signal"
	"strconv"
	"syscall"

	"github.com/nsqio/nsq/nsqadmin"

	"github.com/colonymq/colony/embedded"
)

type upCmd struct {
	DataDir         string `placeholder:"DIR" help:"Keep topics, channels and messages here from one run to the next."`
	Nodes           int    `default:"1" help:"The number of nsqd. More start if --data-dir has their data. All but the first get free ports."`
	NSQDTCPPort     uint16 `name:"nsqd-tcp-port" default:"4150" help:"TCP port of nsqd."`
	NSQDHTTPPort    uint16 `name:"nsqd-http-port" default:"4151" help:"HTTP port of nsqd."`
	LookupdTCPPort  uint16 `name:"lookupd-tcp-port" default:"4160" help:"TCP port of nsqlookupd."`
	LookupdHTTPPort uint16 `name:"lookupd-http-port" default:"4161" help:"HTTP port of nsqlookupd."`
	AdminPort       uint16 `default:"4171" help:"HTTP port of nsqadmin."`
}

func (*upCmd) Help() string {
	return `The servers listen on 127.0.0.1 only, and run until Ctrl-C or until the terminal closes. Port 0 means any free port.

With --data-dir the backlog is on disk, and survives a kill too. Delayed events and retries need a clean stop.

Examples:

	colony up
	colony up --data-dir ./nsq-data --nodes 3`
}

func (u *upCmd) Validate() error {
	if u.Nodes < 1 {
		return errors.New("--nodes must be at least 1")
	}
	return nil
}

func (u *upCmd) Run(ctx context.Context, con *console) (err error) {
	// A closed terminal is a clean stop, except under nohup. It may send the signal
	// twice, so the handler stays until the cluster has stopped.
	if !signal.Ignored(syscall.SIGHUP) {
		var stop context.CancelFunc
		ctx, stop = signal.NotifyContext(ctx, syscall.SIGHUP)
		defer stop()
	}

	// NSQ warns of what is routine here, such as each ephemeral channel that goes.
	log := slog.NewTextHandler(con, &slog.HandlerOptions{Level: slog.LevelError})
	cluster, err := embedded.Start(embedded.Config{
		Nodes: u.Nodes, DataDir: u.DataDir, Logger: slog.New(log),
		NSQDTCPPort: int(u.NSQDTCPPort), NSQDHTTPPort: int(u.NSQDHTTPPort),
		LookupdTCPPort: int(u.LookupdTCPPort), LookupdHTTPPort: int(u.LookupdHTTPPort),
	})
	if err != nil {
		return err
	}
	defer func() {
		if err = errors.Join(err, cluster.Close()); err == nil {
			con.notef("Stopped.")
		}
	}()

	opts := nsqadmin.NewOptions()
	opts.HTTPAddress = net.JoinHostPort("127.0.0.1", strconv.Itoa(int(u.AdminPort)))
	opts.NSQLookupdHTTPAddresses = []string{cluster.Lookupd()}
	opts.Logger, opts.LogLevel = slog.NewLogLogger(log, slog.LevelError), nsqadmin.LOG_ERROR
	admin, err := nsqadmin.New(opts)
	if err != nil {
		return fmt.Errorf("start nsqadmin: cannot use port %d: %w", u.AdminPort, err)
	}
	defer admin.Exit()
	ended := make(chan error, 1)
	go func() { ended <- admin.Main() }()

	if err := u.announce(con, cluster, "http://"+admin.RealHTTPAddr().String()); err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		return nil
	case err := <-ended:
		return fmt.Errorf("nsqadmin has stopped: %w", err)
	}
}

func (u *upCmd) announce(con *console, cluster *embedded.Cluster, adminURL string) error {
	if con.json {
		con.encode(map[string]any{"lookupd": cluster.Lookupd(), "nsqd": cluster.NSQD(), "nsqadmin": adminURL})
	} else {
		rows := [][]any{{"nsqlookupd", cluster.Lookupd()}}
		for _, addr := range cluster.NSQD() {
			rows = append(rows, []any{"nsqd", addr})
		}
		table(con.out, append(rows, []any{"nsqadmin", adminURL}))
	}
	err := con.flush()
	if u.DataDir == "" {
		con.notef("Ready. Ctrl-C stops the cluster and discards its messages; --data-dir would keep them.")
	} else {
		con.notef("Ready. Ctrl-C stops the cluster and keeps its messages in %s.", u.DataDir)
	}
	return err
}
