// Package faults tests colony's guarantees under failure: handlers that fail,
// processes that are killed, brokers that restart, links that break and nsqd
// that refuse. It has tests only, and they use the public API against real NSQ.
package faults
