package broker

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/names"
)

// refusalPause is how long publishes to a refused topic fail without being sent.
// nsqd closes the connection at each refusal, which fails every pending publish.
const refusalPause = time.Second

// refusals are the topics to which a node has refused to let us publish.
type refusals struct {
	count atomic.Int32

	mu      sync.Mutex
	byTopic map[string]refusedTopic
}

type refusedTopic struct {
	err error
	at  time.Time
}

// permissionKey returns the key under which a topic's refusal is recorded. All
// inboxes share one, because one permission covers them all.
func permissionKey(topic string) string {
	if names.IsInbox(topic) {
		return "inbox*" // no topic has this name
	}
	return topic
}

// set records nsqd's latest answer to a publish, where nil means that it was
// accepted. It reports whether the topic has changed between refused and
// allowed.
func (r *refusals) set(topic string, err error) bool {
	if err == nil && r.count.Load() == 0 {
		return false
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	before := len(r.byTopic)
	if err == nil {
		delete(r.byTopic, permissionKey(topic))
	} else if r.byTopic == nil {
		r.byTopic = map[string]refusedTopic{permissionKey(topic): {err, time.Now()}}
	} else {
		r.byTopic[permissionKey(topic)] = refusedTopic{err, time.Now()}
	}
	r.count.Store(int32(len(r.byTopic)))
	return len(r.byTopic) != before
}

func (r *refusals) get(topic string) refusedTopic {
	if r.count.Load() == 0 {
		return refusedTopic{}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.byTopic[permissionKey(topic)]
}

// Refusal returns nsqd's reason if it refused the last publish to a topic.
func (n *Node) Refusal(topic string) error {
	if err := n.refusals.get(topic).err; err != nil {
		return fmt.Errorf("nsqd %s: %w", n, err)
	}
	return nil
}

// Refusal returns the reason of any node that refused the last publish to one of
// the topics.
func (c *Cluster) Refusal(topics ...string) error {
	for _, n := range c.Nodes() {
		for _, topic := range topics {
			if err := n.Refusal(topic); err != nil {
				return err
			}
		}
	}
	return nil
}
