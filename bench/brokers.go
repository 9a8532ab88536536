package main

import (
	"cmp"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"time"

	natsd "github.com/nats-io/nats-server/v2/server"
	"github.com/nsqio/nsq/nsqd"
	"github.com/nsqio/nsq/nsqlookupd"
)

const (
	loopback = "127.0.0.1"
	anyPort  = loopback + ":0"
)

// brokers says where a trial's brokers listen. Each starts when it is first needed.
type brokers struct {
	Lookupd addresses
	NSQD    addresses // the last one
	NATS    addresses // the one for new connections
	Routes  []string  // where the servers of a NATS cluster listen for each other
	Route   int       // the index in Routes of the server that starts next
	PEM     []byte    // nsqd's certificate and key, if it uses TLS

	nsqds       []addresses
	natsServers map[string]addresses // by name, in a cluster
}

type addresses struct{ TCP, HTTP string }

var quiet = log.New(io.Discard, "", 0)

func (t *trial) serveLookupd() addresses {
	o := nsqlookupd.NewOptions()
	o.TCPAddress, o.HTTPAddress, o.BroadcastAddress, o.Logger = anyPort, anyPort, loopback, quiet
	l, err := nsqlookupd.New(o)
	t.check(err)
	go func() { t.note(l.Main()) }()
	return addresses{l.RealTCPAddr().String(), l.RealHTTPAddr().String()}
}

// serveNSQD changes no default but the addresses, the data directory and the log.
func (t *trial) serveNSQD(dir string) addresses {
	o := nsqd.NewOptions()
	o.TCPAddress, o.HTTPAddress, o.HTTPSAddress, o.BroadcastAddress = anyPort, anyPort, anyPort, loopback
	o.NSQLookupdTCPAddresses, o.DataPath, o.Logger = []string{t.Lookupd.TCP}, dir, quiet
	if t.PEM != nil {
		file := filepath.Join(dir, "tls.pem")
		t.check(os.WriteFile(file, t.PEM, 0o600))
		o.TLSCert, o.TLSKey, o.TLSRequired = file, file, nsqd.TLSRequiredExceptHTTP
	}
	n, err := nsqd.New(o)
	t.check(err)
	go func() { t.note(n.Main()) }()
	return addresses{n.RealTCPAddr().String(), n.RealHTTPAddr().String()}
}

func (t *trial) serveNATS(dir string) addresses {
	o := &natsd.Options{Host: loopback, Port: natsd.RANDOM_PORT, JetStream: true, StoreDir: dir, NoLog: true, NoSigs: true}
	if len(t.Routes) > 0 {
		own, err := netip.ParseAddrPort(t.Routes[t.Route])
		t.check(err)
		o.ServerName, o.Cluster = natsName(t.Route), natsd.ClusterOpts{Name: "bench", Host: loopback, Port: int(own.Port())}
		o.Routes = natsd.RoutesFromStr("nats://" + strings.Join(t.Routes, ",nats://"))
	}
	s, err := natsd.NewServer(o)
	t.check(err)
	s.Start()
	t.check(t.await("nats-server", func() bool { return s.Addr() != nil }))
	return addresses{TCP: s.Addr().String()}
}

func natsName(i int) string { return fmt.Sprint("nats-", i+1) }

func (t *trial) needNATS() {
	if t.NATS.TCP != "" {
		return
	}
	if t.nodes > 1 {
		t.Routes = t.freeAddresses(t.nodes)
	}
	t.natsServers = map[string]addresses{}
	for t.Route = range t.nodes {
		t.NATS = t.spawn("nats-server")
		t.natsServers[natsName(t.Route)] = t.NATS
	}
}

// freeAddresses is for the servers of a JetStream cluster, which must know each other's ports before they start.
func (t *trial) freeAddresses(n int) (addrs []string) {
	for range n {
		l, err := net.Listen("tcp", anyPort)
		t.check(err)
		defer l.Close()
		addrs = append(addrs, l.Addr().String())
	}
	return addrs
}

func (t *trial) needNSQ() {
	if t.Lookupd.HTTP != "" {
		return
	}
	if t.tls {
		t.PEM = t.selfSigned()
	}
	t.Lookupd = t.spawn("nsqlookupd")
	for range t.nodes {
		t.NSQD = t.spawn("nsqd")
		t.nsqds = append(t.nsqds, t.NSQD)
	}
	t.check(t.await("nsqd to register", func() bool {
		var nodes struct{ Producers []struct{} }
		t.getJSON(t.Lookupd.HTTP, "/nodes", &nodes)
		return len(nodes.Producers) == t.nodes
	}))
}

func (t *trial) getJSON(addr, path string, v any) {
	web := http.Client{Timeout: waitLimit, Transport: &http.Transport{DisableKeepAlives: true}}
	resp, err := web.Get("http://" + addr + path)
	t.check(err)
	defer resp.Body.Close()
	t.check(json.NewDecoder(resp.Body).Decode(v))
}

func (t *trial) selfSigned() []byte {
	public, private, err := ed25519.GenerateKey(nil)
	t.check(err)
	template := &x509.Certificate{NotAfter: time.Now().Add(24 * time.Hour), IPAddresses: []net.IP{net.ParseIP(loopback)}}
	cert, err1 := x509.CreateCertificate(rand.Reader, template, template, public, private)
	key, err2 := x509.MarshalPKCS8PrivateKey(private)
	t.check(cmp.Or(err1, err2))
	return append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
}

// clientTLS trusts the trial's nsqd, and is nil if that has no certificate.
func (t *trial) clientTLS() *tls.Config {
	if t.PEM == nil {
		return nil
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(t.PEM)
	return &tls.Config{RootCAs: roots}
}
