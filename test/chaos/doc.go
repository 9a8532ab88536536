// Package chaos holds the tests that take a whole colony: one that breaks it at
// random, and one that makes it large. Both are short by default.
//
// The chaos run needs Unix. This one lasts ten minutes:
//
//	go test ./test/chaos -run Chaos -v -timeout 20m -chaos.for 10m -chaos.seed 7
//
// The seed fixes the faults, their targets and their times, but not how they
// interleave with the traffic.
//
// The scale test needs Linux. Its instances start all at once, or -scale.together
// at a time:
//
//	go test ./test/chaos -run Scale -v -scale.instances 200 -scale.idle 40s
package chaos
