package ops

import (
	"context"
	"time"

	"github.com/colonymq/colony/internal/broker"
)

// healthTimeout is how long a node has to report on its disk.
const healthTimeout = 500 * time.Millisecond

// A FailedDisk is an nsqd that has failed to write to its disk since it started.
type FailedDisk struct {
	NSQD string `json:"nsqd"` // its HTTP address
	// Error has nsqd's reason. It is empty if the latest write has succeeded.
	Error string `json:"error,omitempty"`
}

// surveyNodes counts the nodes, and those that can take a message or its copy. It also
// asks the nodes that are not attached about their disks: without a memory queue, a
// failed disk is what keeps an instance from attaching.
func (s *Survey) surveyNodes(ctx context.Context, nodes []*broker.Node, answered map[*broker.Node]bool) {
	counted := map[uint64]bool{} // One nsqd may be known under two addresses.
	for _, n := range nodes {
		if id := n.Run().Node; answered[n] {
			if counted[id] {
				continue
			}
			counted[id] = true
		}
		s.nodes++
		ctx, cancel := context.WithTimeout(ctx, healthTimeout)
		record, _ := n.Record(ctx) // Err names the nodes that do not answer.
		cancel()
		if err := n.Unhealthy(); err != nil {
			s.failedDisks = append(s.failedDisks, FailedDisk{n.String(), err.Error()})
			continue
		}
		if record.Damaged {
			s.failedDisks = append(s.failedDisks, FailedDisk{NSQD: n.String()})
		}
		if answered[n] {
			s.usable++
		} else {
			s.unreachable = append(s.unreachable, n.String())
		}
	}
}
