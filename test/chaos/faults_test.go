//go:build unix

package chaos

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/standby"
	"github.com/colonymq/colony/internal/testbed"
)

// A mode chooses the faults of a run, and so what the run may expect.
type mode int

const (
	harsh  mode = iota // see harshKinds
	gentle             // see gentleKinds
	lossy              // see loseNodes
)

// waits are short, so that a run need not wait long for its standby copies to go. A
// gentle restart of nsqd ends well before the node counts as gone.
func (m mode) waits() standby.Waits {
	if m == gentle {
		return standby.Waits{Drained: time.Second, Gone: 15 * time.Second}
	}
	return standby.Waits{Drained: time.Second, Gone: 2 * time.Second}
}

// A fault is one way to break one thing.
type fault struct {
	target     string // has one fault at a time
	detail     string
	outage     *outage // what it puts out of reach, if anything
	begin, end func()  // end is nil if it is over at once
}

// A kind is a family of faults.
type kind struct {
	name    string
	weight  int
	longest time.Duration
	rest    time.Duration // for the target, afterwards
	choices func() []fault
}

// harshKinds crash replicas, and keep instances from NSQ for seconds.
func (w *world) harshKinds(random *rand.Rand) []kind {
	replicas := func(stop func(int)) func() []fault {
		return func() (faults []fault) {
			for i, p := range cast {
				if !p.survives {
					faults = append(faults, fault{target: p.id, begin: func() { stop(i) }, end: func() { w.start(i) }})
				}
			}
			return faults
		}
	}
	servers := func(name string, bit linkFault, servers ...*testbed.Server) func() []fault {
		return func() (faults []fault) {
			for i, s := range servers {
				faults = append(faults, fault{
					target: fmt.Sprint(name, "-", i+1), detail: s.HTTP, begin: s.Stop, end: s.Start,
					outage: &outage{part: everyone, servers: bit << i},
				})
			}
			return faults
		}
	}
	links := func(how linkFault) func() []fault {
		return func() (faults []fault) {
			which := min(1+linkFault(random.IntN(2*int(allServers))), allServers) // all of them half the time
			for i, p := range cast {
				link := &w.ledger.instances[i].link
				faults = append(faults, fault{
					target: p.id + "'s link", detail: fmt.Sprintf("servers %0*b", 1+nodes, which),
					begin: func() { link.Store(uint32(how | which)) }, end: func() { link.Store(0) },
					outage: &outage{part: i, servers: which},
				})
			}
			return faults
		}
	}
	return []kind{
		{"kill", 2, 2 * time.Second, time.Second, replicas(w.kill)},
		{"shut down", 2, time.Second, time.Second, replicas(w.beginTerminate)},
		// These overlap, and an event survives the loss of only one nsqd, so they stop cleanly.
		{"stop nsqd", 2, 3 * time.Second, time.Second, servers("nsqd", lookupd<<1, w.cluster.Nodes()...)},
		// Without its rest, nsqlookupd would hardly ever list all nodes.
		{"stop nsqlookupd", 1, 3 * time.Second, time.Minute, servers("nsqlookupd", lookupd, w.cluster.LookupdServer())},
		// These can outlast a lease, a publish and nsqd's message timeout.
		{"cut", 2, 8 * time.Second, 0, links(0)},
		{"freeze", 2, 8 * time.Second, 0, links(frozen)},
	}
}

// gentleKinds leave every instance in the roster, every service a replica, and
// some nsqd within reach.
func (w *world) gentleKinds(random *rand.Rand) []kind {
	resets := func() (faults []fault) {
		servers, links := allServers, allLinks
		switch random.IntN(4) { // all connections half the time
		case 0:
			servers = 1 + linkFault(random.IntN(int(allServers)))
		case 1:
			links = 1 + random.IntN(allLinks)
		}
		for i, p := range cast {
			faults = append(faults, fault{
				target: p.id + "'s link", detail: fmt.Sprintf("servers %0*b, links %0*b", 1+nodes, servers, linkCount, links),
				begin: func() { w.ledger.instances[i].reset.Store(uint32(newReset(servers, links))) },
			})
		}
		return faults
	}
	deploys := func() (faults []fault) {
		for i, p := range cast {
			if !p.survives {
				faults = append(faults, fault{
					target: services[p.service], detail: p.id,
					begin: func() { w.awaitSiblings(i); w.beginTerminate(i) }, end: func() { w.start(i) },
				})
			}
		}
		return faults
	}
	restarts := func() (faults []fault) {
		for i, s := range w.cluster.Nodes() {
			faults = append(faults, fault{target: "nsqd", detail: fmt.Sprint(i+1, " ", s.HTTP), begin: s.Stop, end: s.Start})
		}
		return faults
	}
	return []kind{
		{"reset", 4, 100 * time.Millisecond, 0, resets},
		{"deploy", 2, time.Second, time.Second, deploys},
		{"stop nsqd", 2, 3 * time.Second, 2 * time.Second, restarts},
	}
}

func between(random *rand.Rand, least, most time.Duration) time.Duration {
	return least + time.Duration(random.Int64N(int64(most-least))).Truncate(time.Millisecond)
}

// A step begins or ends a fault.
type step struct {
	at   time.Duration
	what string
	do   func()
}

// plan returns overlapping faults that all end within length, and how many there
// are of each kind. It deals from a shuffled deck, so that 12 s see every kind.
func (w *world) plan(seed uint64, length time.Duration) (steps []step, counts map[string]int) {
	random := rand.New(rand.NewPCG(seed, 0))
	counts = map[string]int{}
	busyUntil := map[string]time.Duration{}
	kinds := w.harshKinds
	if w.ledger.mode == gentle {
		kinds = w.gentleKinds
	}
	var deck []kind
	for at := time.Second / 2; at < length; at += between(random, 400*time.Millisecond, 1300*time.Millisecond) {
		if len(deck) == 0 {
			for _, k := range kinds(random) {
				deck = append(deck, slices.Repeat([]kind{k}, k.weight)...)
			}
			random.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
		}
		k := deck[0]
		deck = deck[1:]
		free := slices.DeleteFunc(k.choices(), func(f fault) bool { return busyUntil[f.target] > at })
		if len(free) == 0 {
			continue
		}
		f, end := free[random.IntN(len(free))], min(at+between(random, 50*time.Millisecond, k.longest), length)
		busyUntil[f.target] = end + k.rest
		counts[k.name]++
		steps = append(steps, step{at, k.name + ": " + f.target + " " + f.detail, func() {
			if f.outage != nil {
				f.outage.from = time.Now()
				w.outages = append(w.outages, f.outage)
			}
			f.begin()
		}})
		if f.end != nil {
			steps = append(steps, step{end, "restore: " + f.target, func() {
				if f.end(); f.outage != nil {
					f.outage.to = time.Now()
				}
			}})
		}
	}
	slices.SortStableFunc(steps, func(a, b step) int { return cmp.Compare(a.at, b.at) })
	return steps, counts
}
