package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/colonymq/colony"
	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/ops"
)

// connection holds the flags that say how to reach the colony.
type connection struct {
	Lookupd        []string      `env:"COLONY_LOOKUPD" placeholder:"HOST:PORT" help:"HTTP addresses of nsqlookupd; 127.0.0.1:4161 if neither this nor --nsqd is given."`
	NSQD           []string      `name:"nsqd" env:"COLONY_NSQD" placeholder:"HOST:PORT" help:"HTTP addresses of nsqd, for a cluster without nsqlookupd."`
	Namespace      string        `env:"COLONY_NAMESPACE" placeholder:"NAME" help:"The colony's namespace."`
	Timeout        time.Duration `default:"30s" help:"How long to wait for a response, or for nsqd."`
	ConnectTimeout time.Duration `default:"5s" help:"How long to try to connect."`
	TLS            bool          `name:"tls" env:"COLONY_TLS" help:"Use TLS; the other --tls flags imply it."`
	TLSCA          string        `name:"tls-ca" env:"COLONY_TLS_CA" placeholder:"FILE" help:"PEM certificates to trust in place of the system's."`
	TLSCert        string        `name:"tls-cert" env:"COLONY_TLS_CERT" placeholder:"FILE" help:"PEM client certificate."`
	TLSKey         string        `name:"tls-key" env:"COLONY_TLS_KEY" placeholder:"FILE" help:"PEM key of the client certificate."`
	TLSServerName  string        `name:"tls-server-name" env:"COLONY_TLS_SERVER_NAME" placeholder:"NAME" help:"The name in nsqd's certificate, if it is not its host."`
	AuthSecret     string        `env:"COLONY_AUTH_SECRET" placeholder:"SECRET" help:"Secret for nsqd's auth. Prefer the variable: other users can see flags."`

	log io.Writer
}

// trimVariables removes the line end from each of colony's variables. A file that was
// saved on Windows leaves a carriage return there, and a secret's file a newline.
func trimVariables() {
	for _, entry := range os.Environ() {
		if name, value, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "COLONY_") {
			_ = os.Setenv(name, strings.TrimRight(value, "\r\n")) // it was valid before
		}
	}
}

// service joins the colony through the public API.
func (c *connection) service(ctx context.Context, name string) (s *colony.Service, leave func(), err error) {
	s, err = connect(ctx, c, func(ctx context.Context, config ops.Config) (*colony.Service, error) {
		return colony.Open(ctx, colony.Config{
			Name: name, Lookupd: config.Lookupd, NSQD: config.NSQD, Namespace: config.Namespace,
			Timeout: config.Timeout, TLS: config.TLS, AuthSecret: config.AuthSecret, Logger: config.Logger,
		})
	})
	return s, func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Second)
		defer cancel()
		_ = s.Shutdown(ctx) // it has no handlers, and all that it sent was accepted or reported
	}, err
}

// connect opens a client of any kind, within the connect timeout.
func connect[T any](ctx context.Context, c *connection, open func(context.Context, ops.Config) (T, error)) (client T, err error) {
	// Until then the log would only repeat the error.
	var level slog.LevelVar
	level.Set(slog.LevelError)
	config, err := c.config(slog.New(slog.NewTextHandler(c.log, &slog.HandlerOptions{Level: &level})))
	if err != nil {
		return client, exitError{err, exitUsage}
	}
	ctx, cancel := context.WithTimeout(ctx, c.ConnectTimeout)
	defer cancel()
	if client, err = open(ctx, config); err != nil {
		if _, ok := any(client).(*colony.Service); ok {
			err = errors.Unwrap(err) // Open adds our service name, which tells the user nothing
		}
		return client, exitError{fmt.Errorf("cannot connect to NSQ: %w", err), exitUnreachable}
	}
	level.Set(slog.LevelWarn)
	return client, nil
}

func (c *connection) config(log *slog.Logger) (config ops.Config, err error) {
	if c.Timeout <= 0 || c.ConnectTimeout <= 0 {
		return config, errors.New("--timeout and --connect-timeout must be positive")
	}
	if c.Namespace != strings.TrimSpace(c.Namespace) {
		return config, fmt.Errorf("the namespace %q starts or ends with white space; check --namespace and COLONY_NAMESPACE", c.Namespace)
	}
	config = ops.Config{Namespace: c.Namespace, Timeout: c.Timeout, Config: broker.Config{
		Lookupd: c.Lookupd, NSQD: c.NSQD, AuthSecret: c.AuthSecret, Logger: log, ClientID: ops.Name,
	}}
	if config.TLS, err = c.tls(); err != nil {
		return config, err
	}
	cluster, err := broker.New(config.Config) // checks the addresses
	if err == nil {
		cluster.Close()
	}
	return config, err
}

func (c *connection) tls() (*tls.Config, error) {
	if !c.TLS && c.TLSCA+c.TLSCert+c.TLSKey+c.TLSServerName == "" {
		return nil, nil
	}
	config := &tls.Config{ServerName: c.TLSServerName}
	if c.TLSCA != "" {
		pem, err := os.ReadFile(c.TLSCA)
		if err != nil {
			return nil, fmt.Errorf("--tls-ca: %w", err)
		}
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("--tls-ca: %s holds no PEM certificate", c.TLSCA)
		}
	}
	if (c.TLSCert == "") != (c.TLSKey == "") {
		return nil, errors.New("--tls-cert and --tls-key must be given together")
	}
	if c.TLSCert != "" {
		cert, err := tls.LoadX509KeyPair(c.TLSCert, c.TLSKey)
		if err != nil {
			return nil, fmt.Errorf("--tls-cert and --tls-key: %w", err)
		}
		config.Certificates = []tls.Certificate{cert}
	}
	return config, nil
}
