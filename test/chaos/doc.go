// Package chaos holds the tests that take a whole colony: three that break it at
// random, and one that makes it large. All are short by default.
//
// The chaos runs need Unix. All send unicast, multicast and direct events, calls,
// gathers and response streams, and use the cache. They fail if
//
//   - an accepted unicast event is lost, or a healthy event becomes a dead letter;
//   - a live instance misses or repeats a multicast or direct event;
//   - a stream is anything but one start's rows in order, whole or ended by an error;
//   - a response goes astray, a cache read is stale, or something leaks.
//
// The first run kills and shuts down replicas, stops servers, and cuts and freezes
// links. The second has only gentle faults: connection resets, deploys, and clean
// restarts of one nsqd at a time. It also fails on a duplicate event, a request that
// starts twice, a failed call or stream, and a Shutdown that runs out of time.
//
// The third kills one nsqd after another with SIGKILL and wipes its disk, while it
// holds a backlog, retries and delayed events. One service is behind, and the other
// is in turn down, losing a replica, and up. The nsqd returns empty, either at once
// or after it has counted as gone. Standby copies are not rebuilt, so each loss
// waits until the events that lived through the last one have been handled. That
// takes about ten seconds, so the default run has one loss. All runs shorten the
// waits of the standby copies. These last ten minutes each:
//
//	go test ./test/chaos -run ChaosLoses -v -timeout 20m -chaos.for 10m -chaos.events 1000000 -chaos.seed 7
//	go test ./test/chaos -run ChaosWithGentle -v -timeout 20m -chaos.for 10m -chaos.events 1000000 -chaos.seed 7
//	go test ./test/chaos -run ChaosWithWiped -v -timeout 20m -chaos.for 10m -chaos.events 1000000 -chaos.seed 7
//
// Without standby copies the third run must fail, and does so at its first loss:
//
//	go test ./test/chaos -run ChaosWithWiped -v -chaos.copies 1 -chaos.settle 10s
//
// The seed fixes the faults, their targets and their times, but not how they
// interleave with the traffic. In the third run the traffic also decides when the
// next loss comes, and most losses take the nsqd that holds the most events.
// -chaos.calm leaves the faults out, and a short -chaos.settle makes a run that has
// lost something fail sooner. In the log, billing-2.9 is the ninth process of the
// test, and plays the replica billing-2.
//
// The scale test needs Linux. Its instances start all at once, or -scale.together
// at a time:
//
//	go test ./test/chaos -run Scale -v -scale.instances 200 -scale.idle 40s
package chaos
