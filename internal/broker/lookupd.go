package broker

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// resolveInterval is how often the names in Config.Lookupd are looked up.
	resolveInterval = 5 * time.Second
	// slowLookupd is how long an nsqlookupd may take to answer before it is
	// suspected of being frozen.
	slowLookupd = 300 * time.Millisecond
)

// A lookupd is one nsqlookupd.
type lookupd struct {
	*api
	pinned string // its IP address and port, if its name has several
	outage outage
	clash  outage // see findClash

	polling  atomic.Bool
	answered atomic.Bool // its last poll succeeded
	slow     atomic.Bool // its last poll took, or its present one is taking, slowLookupd
	listed   atomic.Pointer[[]nodeInfo]
}

func (l *lookupd) String() string {
	if l.pinned == "" {
		return l.address.String()
	}
	return fmt.Sprintf("%s (%s)", l.address, l.pinned)
}

// err explains why no node has been found through this nsqlookupd.
func (l *lookupd) err() error {
	if err := l.outage.get(); err != nil || !l.answered.Load() {
		return err
	}
	return fmt.Errorf("nsqlookupd %s lists no nsqd; start one with --lookupd-tcp-address", l)
}

// resolveLookupds leaves one lookupd for each server that Config.Lookupd names. A
// name that cannot be looked up keeps the servers that it had.
func (c *Cluster) resolveLookupds() {
	before := *c.lookupds.Load()
	found := make([][]*lookupd, len(c.named))
	var lookups sync.WaitGroup
	for i, a := range c.named {
		lookups.Go(func() {
			had := slices.DeleteFunc(slices.Clone(before), func(l *lookupd) bool { return l.address != a })
			servers, err := c.resolve(a)
			if err != nil && len(had) > 0 {
				found[i] = had
				return
			}
			if len(servers) == 0 {
				servers = []string{""}
			}
			for _, pinned := range servers {
				if j := slices.IndexFunc(had, func(l *lookupd) bool { return l.pinned == pinned }); j >= 0 {
					found[i] = append(found[i], had[j])
				} else {
					found[i] = append(found[i], c.newLookupd(a, pinned))
				}
			}
		})
	}
	lookups.Wait()
	after := slices.Concat(found...)
	c.lookupds.Store(&after)
	for _, l := range before {
		if l.pinned != "" && !slices.Contains(after, l) {
			l.client.CloseIdleConnections()
		}
	}
}

func (c *Cluster) newLookupd(a address, pinned string) *lookupd {
	l := &lookupd{api: c.newAPI(a), pinned: pinned}
	if pinned != "" {
		l.client = c.newHTTPClient(pinned)
	}
	l.outage = outage{log: c.config.Logger, attrs: []any{"address", l.String()}, what: "nsqlookupd"}
	l.clash = outage{log: c.config.Logger, attrs: []any{"address", l.String()}, what: "an nsqd that nsqlookupd lists"}
	return l
}

// resolve returns the IP address and port of each server behind a name, if it has
// several. Otherwise the name is left to Config.Dial, which may know better. Only one
// address family counts, since a server with both is still one server.
func (c *Cluster) resolve(a address) (servers []string, err error) {
	ctx, cancel := context.WithTimeout(c.ctx, httpTimeout)
	defer cancel()
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", a.host)
	hasV4 := slices.ContainsFunc(ips, func(ip netip.Addr) bool { return ip.Unmap().Is4() })
	for _, ip := range ips {
		if ip = ip.Unmap(); ip.Is4() == hasV4 {
			servers = append(servers, net.JoinHostPort(ip.String(), a.port))
		}
	}
	slices.Sort(servers)
	if servers = slices.Compact(servers); len(servers) < 2 {
		return nil, err
	}
	return servers, nil
}
