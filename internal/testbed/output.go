package testbed

import (
	"bytes"
	"slices"
	"sync"
)

// output collects what a child writes, so that the child never blocks on a test
// that is not reading. A line cut short by a kill is left out.
type output struct {
	mu      sync.Mutex
	lines   []string
	partial []byte
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.partial = append(o.partial, p...)
	for {
		line, rest, complete := bytes.Cut(o.partial, []byte("\n"))
		if !complete {
			return len(p), nil
		}
		o.lines, o.partial = append(o.lines, string(line)), rest
	}
}

// since returns the lines after the first n.
func (o *output) since(n int) []string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Clone(o.lines[n:])
}
