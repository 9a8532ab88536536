package delivery

import (
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

// requeueDelay spaces out the redeliveries of a bundle for which a retry or a
// dead letter could not be published.
const requeueDelay = time.Second

// An Origin is the sender of a bundle, and the way back to it.
type Origin struct {
	Token    uint64 // 0 for a plain NSQ message
	Name, ID string
	Inbox    string
	Via      *broker.Node // the node through which the bundle came, or nil
}

// OriginOf returns the origin of a bundle that came through a node.
func OriginOf(h *wire.Header, via *broker.Node) *Origin {
	o := &Origin{Token: h.Token, Name: h.Name, ID: h.ID, Via: via}
	if h.Token != 0 {
		o.Inbox = names.Inbox(h.Token)
	}
	return o
}

// A bundle is a received NSQ message, with a job for each of its envelopes.
type bundle struct {
	wire.Bundle
	sub *Subscription
	// link and message are nil if nsqd no longer holds the bundle.
	link    *broker.Link
	message *nsq.Message

	from    *Origin
	topic   string
	arrived time.Time
	size    int
	// oversize marks a plain NSQ message that is too near the size limit to fit
	// in a bundle. It can only be requeued, which nsqd counts as an attempt.
	oversize bool

	jobs    []Job
	next    int          // the first job that no worker has taken; guarded by queue.mu
	pending atomic.Int32 // jobs whose outcome is not yet safe in nsqd
	failed  atomic.Bool  // some outcome could not be published
}

// open makes the bundle's jobs.
func (b *bundle) open() {
	b.jobs = make([]Job, len(b.Records))
	for i := range b.jobs {
		b.jobs[i].bundle, b.jobs[i].index = b, int32(i)
	}
	b.pending.Store(int32(len(b.jobs)))
}

// settleFrom returns the jobs from an index on that were not settled yet. The
// caller decides their outcome.
func (b *bundle) settleFrom(first int) (jobs []*Job) {
	for i := first; i < len(b.jobs); i++ {
		if b.jobs[i].settle() {
			jobs = append(jobs, &b.jobs[i])
		}
	}
	return jobs
}

// complete records that the outcome of n settled jobs is safe or, if ok is
// false, that it could not be published. After the last job it finishes the NSQ
// message, or requeues it if any outcome failed.
func (b *bundle) complete(n int, ok bool) {
	if !ok {
		b.failed.Store(true)
	}
	if b.pending.Add(int32(-n)) != 0 {
		return
	}
	switch {
	case b.message == nil:
	case b.failed.Load():
		b.message.RequeueWithoutBackoff(requeueDelay)
	case b.sub.queue.stopped.Load():
		b.message.Finish() // a worker may still be reading a job that was handed back
	default:
		b.link.Recycle(b.message)
	}
	b.sub.queue.completed(b)
}

// history returns what is known of the bundle's earlier deliveries.
func (b *bundle) history() history {
	h := history{attempts: b.Attempts, isolated: b.Isolated, oversize: b.oversize}
	if b.message != nil && b.Reason == "" { // listing dead letters requeues them
		h.crashes = max(int(b.message.Attempts)-1, 0)
	}
	return h
}
