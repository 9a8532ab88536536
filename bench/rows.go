package main

import "time"

// A row is one job, done by colony and by a peer.
type row struct {
	name, title  string
	work         work
	colony, peer side
	against      string // the peer's name
	slow         bool   // takes seconds whatever -time says, so it runs three rounds at most

	target    float64       // the least ratio to the peer; for a cost, the most that it may be; 0 for none
	minimum   float64       // a ratio below the target that still passes; 0 for none
	maxP99    time.Duration // part of the target; 0 for none
	maxMemory float64       // in bytes, for a row without a target ratio; 0 for no limit
	tail      bool          // the target also asks for a p99 no worse than the peer's
	maxAllocs float64       // per operation, over both ends; 0 for no aim
	unit      string        // of a cost, which has no peer
}

// work is what both sides of a row are asked to do. The zero value is one caller and 128 bytes.
type work struct {
	callers int // goroutines that call or publish
	size    int // of a payload, in bytes
	ahead   int // events that may be published but not yet handled; a power of two

	variation
}

// A variation is a departure from the plain path.
type variation struct {
	nodes     int           // nsqd in the cluster, or NATS servers that each hold a replica of the stream
	copies    int           // Config.Copies
	clients   int           // instances that share the callers
	servers   int           // replicas that answer calls
	handling  time.Duration // how long a call's handler takes
	types     int           // content types; events use them in turn, and calls in no order
	inTurn    bool          // calls use the content types in turn too
	tls       bool          // between the services and nsqd
	direct    bool          // addressed to one instance
	headers   bool
	json      bool
	telemetry bool
	retries   bool // one event in a hundred fails once
	apart     bool // the responder has its own process
}

const KiB, MiB = 1 << 10, 1 << 20

func (w work) withDefaults() work {
	if w.size == 0 {
		w.size = 128
	}
	if w.ahead == 0 {
		w.ahead = min(1<<15, 16*MiB/w.size)
	}
	w.callers, w.nodes, w.types = max(w.callers, 1), max(w.nodes, 1), max(w.types, 1)
	w.clients, w.servers = max(w.clients, 1), max(w.servers, 1)
	return w
}

const (
	microName     = "NATS micro"
	jetStreamName = "JetStream, fast ingest"
	coreName      = "NATS core, no acks"
	scatterName   = "NATS scatter-gather"
	kvGetName     = "NATS KV Get"
)

var (
	manyInstances = variation{clients: 8, servers: 8, types: 20}
	slowReplica   = variation{handling: 100 * time.Millisecond} // it can answer 640 calls a second
)

var headline = []row{
	{name: "call/256", title: "Call, 256 callers", work: work{callers: 256},
		colony: colonyCall, peer: microCall, against: microName, target: 2.3, tail: true, maxAllocs: 10},
	{name: "call/1024", title: "Call, 1,024 callers", work: work{callers: 1024},
		colony: colonyCall, peer: microCall, against: microName, target: 2, tail: true, maxAllocs: 10},
	{name: "call/16", title: "Call, 16 callers", work: work{callers: 16},
		colony: colonyCall, peer: microCall, against: microName, target: 1, maxAllocs: 10},
	{name: "call/1", title: "Call, one caller",
		colony: colonyCall, peer: microCall, against: microName, target: 0.9, minimum: 0.85, maxAllocs: 10},
	{name: "call/16KiB", title: "Call, 16 KiB, 256 callers", work: work{callers: 256, size: 16 * KiB},
		colony: colonyCall, peer: microCall, against: microName, target: 1, maxAllocs: 10},
	{name: "call/go-nsq", title: "Call, 256 callers", work: work{callers: 256},
		colony: colonyCall, peer: goNSQCall, against: "request/reply on go-nsq", target: 10, maxAllocs: 10},
	{name: "call/many-256", title: "Call, 8 to 8 instances, 20 types, 256 callers", work: work{callers: 256, variation: manyInstances},
		colony: colonyCall, peer: microCall, against: microName, target: 2, minimum: 1.7},
	{name: "call/many-32", title: "Call, 8 to 8 instances, 20 types, 32 callers", work: work{callers: 32, variation: manyInstances},
		colony: colonyCall, peer: microCall, against: microName, target: 0.9, minimum: 0.85},
	{name: "call/20ms", title: "20 ms handlers, 4 replicas, 240 callers",
		work:   work{callers: 240, variation: variation{servers: 4, handling: 20 * time.Millisecond}},
		colony: colonyCall, peer: idealRate, against: "the ideal rate", target: 0.9, maxP99: 30 * time.Millisecond},
	{name: "overload/1.5x", title: "Answered in time, at 1.5 times capacity", work: work{variation: slowReplica},
		colony: overload(1.5), peer: capacity, against: "capacity", target: 0.9, slow: true},
	{name: "overload/10x", title: "Answered in time, at 10 times capacity", work: work{variation: slowReplica},
		colony: overload(10), peer: capacity, against: "capacity", target: 0.9, slow: true},

	{name: "events/jetstream", title: "Events, Publish to Handle",
		colony: colonyPublish, peer: jetStreamFast, against: jetStreamName, target: 8, maxAllocs: 3},
	{name: "events/copies", title: "Events, three nsqd, with copies", work: work{variation: variation{nodes: 3}},
		colony: colonyPublish, peer: jetStreamFast, against: "JetStream, three replicas, fast ingest", target: 5, maxAllocs: 3},
	{name: "events/100-types", title: "Events, 100 content types", work: work{variation: variation{types: 100}},
		colony: colonyPublish, peer: jetStreamFast, against: jetStreamName, target: 3},
	{name: "events/core", title: "Events, Publish to Handle",
		colony: colonyPublish, peer: natsPublish, against: coreName, target: 1, maxAllocs: 3},
	{name: "events/batch", title: "HandleBatch, 500 events at a time, 1 ms for each run", work: work{ahead: 1 << 13},
		colony: colonyBatch(500, sleeping(time.Millisecond)), peer: costlyHandle(sleeping(time.Millisecond)), against: "Handle, 1 ms for each run", target: 1},
	{name: "events/batch-write", title: "HandleBatch, 500 events at a time, one write to the null device for each run",
		colony: colonyBatch(500, oneWrite), peer: costlyHandle(oneWrite), against: "Handle, one write for each run", target: 1},
	{name: "events/batch-empty", title: "HandleBatch, 500 events at a time, empty handler",
		colony: colonyBatch(500, sleeping(0)), peer: colonyPublish, against: "Handle, empty handler", target: 1, maxAllocs: 3},
	{name: "events/emit-256", title: "Events, 256 Emit to Consume", work: work{callers: 256},
		colony: colonyEmit, peer: jetStreamSync, against: "JetStream, sync publish", target: 3, maxAllocs: 3},
	{name: "events/emit-1", title: "Events, one Emit to Consume",
		colony: colonyEmit, peer: goNSQPublish, against: "go-nsq Publish", target: 1, maxAllocs: 3},
	{name: "events/16KiB", title: "Events, 16 KiB", work: work{size: 16 * KiB},
		colony: colonyPublish, peer: jetStreamFast, against: jetStreamName, target: 1.5, maxAllocs: 3},

	{name: "multicast/publish", title: "Multicast events, 3 replicas, Publish",
		colony: colonyMulticast, peer: natsMulticast, against: coreName},
	{name: "multicast/emit-256", title: "Multicast events, 3 replicas, 256 Emit", work: work{callers: 256},
		colony: colonyMulticastEmit, peer: natsMulticast, against: coreName},

	{name: "scatter/gather", title: "Gather, 3 replicas, 256 callers", work: work{callers: 256},
		colony: colonyGather, peer: natsScatter, against: scatterName, target: 2},
	{name: "scatter/request", title: "Request, 3 replicas, 256 callers", work: work{callers: 256},
		colony: colonyRequest, peer: natsScatter, against: scatterName, target: 1.5},

	{name: "cache/query", title: "Cached query hit, 256 callers", work: work{callers: 256},
		colony: reads(colonyQueries), peer: reads(natsKV), against: kvGetName, target: 2},
	{name: "cache/get", title: "Cache Get, one caller",
		colony: reads(colonyCache), peer: reads(natsKV), against: kvGetName, target: 200},
	{name: "cache/get-watch", title: "Cache Get, one caller",
		colony: reads(colonyCache), peer: reads(watchedMap), against: "a map fed by a NATS KV watch"},
	{name: "cache/set", title: "Cache Set, 3 replicas, 256 callers", work: work{callers: 256},
		colony: writes(colonyCache), peer: writes(natsKV), against: "NATS KV Put", target: 1.5},
}
