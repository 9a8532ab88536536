package main

import "time"

// The wide rows have no target ratios. They exist to show a path that falls off a cliff.
var wide = []row{
	variedCall("wide/direct-call", "to one instance", variation{direct: true}),
	variedEvents("wide/direct-events", "to one instance", variation{direct: true}),
	versusMicro("wide/json", "CallJSON, 256 callers", work{callers: 256, variation: variation{json: true}}),
	versusMicro("wide/headers-call", "Call, 4 headers, 256 callers", work{callers: 256, variation: variation{headers: true}}),
	variedEvents("wide/headers-events", "4 headers", variation{headers: true}),
	// nsqd looks at deferred messages every 100 ms, so a short lead would measure that timer alone.
	{name: "wide/retries", title: "Events, 1 in 100 retried", work: work{ahead: 1 << 20, variation: variation{retries: true}},
		colony: colonyPublish, peer: plain(colonyPublish), against: plainName, slow: true},
	// A longer lead would overflow nsqd's memory queue and measure the disk.
	{name: "wide/plain-nsq", title: "Plain NSQ messages to Handle", work: work{ahead: 1 << 13},
		colony: colonyPlainInput, peer: goNSQMultiPublish, against: "go-nsq Consumer"},
	{name: "wide/batch-backlog", title: "Drain one million events in batches of 500",
		colony: drainBy(1e6, inBatches), peer: drain(1e6), against: "Handle", slow: true},
	versusHandle("wide/batch-1", "Events, batches of one", 1, 0),
	versusHandle("wide/batch-slow", "Events, batches of 1,000 that take 20 ms", 1000, 20*time.Millisecond),
	versusHandle("wide/batch-100k", "Events, batches of 100,000", 100_000, 0),
	variedCall("wide/tls-call", "TLS", variation{tls: true}),
	variedEvents("wide/tls-events", "TLS", variation{tls: true}),
	variedCall("wide/3-nsqd-call", "three nsqd", variation{nodes: 3}),
	variedEvents("wide/3-nsqd-events", "three nsqd, with copies", variation{nodes: 3}),
	variedEvents("wide/3-nsqd-1-copy", "three nsqd, Copies = 1", variation{nodes: 3, copies: 1}),
	variedCall("wide/100-types-call", "100 content types", variation{types: 100}),
	variedEvents("wide/100-types-events", "100 content types", variation{types: 100}),
	versusMicro("wide/many-in-turn", "Call, 8 to 8 instances, 20 types in turn, 256 callers",
		work{callers: 256, variation: variation{clients: 8, servers: 8, types: 20, inTurn: true}}),
	versusMicro("wide/many-uneven", "Call, 3 to 5 instances, 50 types, 100 callers",
		work{callers: 100, variation: variation{clients: 3, servers: 5, types: 50}}),
	versusMicro("wide/many-1KiB", "Call, 8 to 8 instances, 20 types, 1 KiB, 256 callers", work{callers: 256, size: KiB, variation: manyInstances}),
	{name: "wide/many-3-nsqd", title: "Call, 8 to 8 instances, 20 types, three nsqd, 256 callers",
		work:   work{callers: 256, variation: variation{clients: 8, servers: 8, types: 20, nodes: 3}},
		colony: colonyCall, peer: onOneNode(colonyCall), against: "the same on one nsqd"},
	variedCall("wide/telemetry-call", "with telemetry", variation{telemetry: true}),
	variedEvents("wide/telemetry-events", "with telemetry", variation{telemetry: true}),
	versusMicro("wide/1KiB-call", "Call, 1 KiB, 256 callers", work{callers: 256, size: KiB}),
	versusJetStream("wide/1KiB-events", "Events, 1 KiB", work{size: KiB}),
	versusMicro("wide/512KiB-call", "Call, 512 KiB, 16 callers", work{callers: 16, size: 512 * KiB}),
	versusJetStream("wide/512KiB-events", "Events, 512 KiB", work{size: 512 * KiB}),
	// A ratio of 1 says that the time is in proportion to the size.
	{name: "wide/32MiB-response", title: "Responses of 32 MiB, in MiB",
		colony: largeResponses(32), peer: largeResponses(3), against: "the same with 3 MiB"},
	{name: "wide/32MiB-beside", title: "Call, one caller, beside responses of 32 MiB",
		colony: besideLarge(32), peer: colonyCall, against: plainName},
	{name: "wide/16KiB-multicast", title: "Multicast events, 3 replicas, 16 KiB", work: work{size: 16 * KiB},
		colony: colonyMulticast, peer: natsMulticast, against: coreName},
	// Two sizes show whether memory grows with the backlog.
	{name: "wide/backlog-1M", title: "Drain one million events",
		colony: drain(1e6), peer: colonyPublish, against: plainName, slow: true},
	{name: "wide/backlog-10M", title: "Drain ten million events",
		colony: drain(1e7), peer: colonyPublish, against: plainName, slow: true},
	{name: "wide/backlog-copies-1M", title: "Drain one million events, three nsqd, with copies", work: work{variation: variation{nodes: 3}},
		colony: drain(1e6), peer: plain(drain(1e6)), against: "the same on one nsqd", slow: true, maxMemory: 200 * MiB},
	// A ratio of 1 says that the time is in proportion to the backlog.
	{name: "wide/backlog-copies-10M", title: "Drain ten million events, three nsqd, with copies", work: work{variation: variation{nodes: 3}},
		colony: drain(1e7), peer: drain(1e6), against: "the same with one million", slow: true, maxMemory: 200 * MiB},
	versusMicro("wide/processes", "Call, two processes, 256 callers", work{callers: 256, variation: variation{apart: true}}),
	{name: "wide/cache-get-256", title: "Cache Get, 256 callers", work: work{callers: 256},
		colony: reads(colonyCache), peer: reads(natsKV), against: kvGetName},
}

const plainName = "colony, plain"

func variedCall(name, how string, v variation) row {
	return row{name: name, title: "Call, " + how + ", 256 callers", work: work{callers: 256, variation: v},
		colony: colonyCall, peer: plain(colonyCall), against: plainName}
}

func variedEvents(name, how string, v variation) row {
	return row{name: name, title: "Events, " + how, work: work{variation: v},
		colony: colonyPublish, peer: plain(colonyPublish), against: plainName}
}

func versusMicro(name, title string, w work) row {
	return row{name: name, title: title, work: w, colony: colonyCall, peer: microCall, against: microName}
}

func versusJetStream(name, title string, w work) row {
	return row{name: name, title: title, work: w, colony: colonyPublish, peer: jetStreamFast, against: jetStreamName}
}

func onOneNode(s side) side {
	return func(t *trial) result {
		t.nodes = 1
		return s(t)
	}
}

// plain is s without the row's variation.
func plain(s side) side {
	return func(t *trial) result {
		t.variation = variation{}
		t.work = t.withDefaults()
		return s(t)
	}
}
