package intake

import (
	"sync/atomic"
	"time"

	"github.com/nsqio/go-nsq"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/wire"
)

// requeueDelay spaces out the redelivery of a bundle of which some envelope
// could not be published again.
const requeueDelay = time.Second

// An Origin is the sender of a bundle, and the way back to it.
type Origin struct {
	Token    uint64
	Name, ID string
	Inbox    string
	Via      *broker.Node // the node through which the bundle came, if known
}

// OriginOf returns the origin of a bundle that came through a node.
func OriginOf(h *wire.Header, via *broker.Node) *Origin {
	o := &Origin{Token: h.Token, Name: h.Name, ID: h.ID, Via: via}
	if h.Token != 0 {
		o.Inbox = names.Inbox(h.Token)
	}
	return o
}

// A Parcel is a received bundle. Its NSQ message is finished once each of its
// envelopes has been claimed and released.
type Parcel struct {
	wire.Bundle
	// Link and Message are nil for a bundle that nsqd no longer holds.
	Link    *broker.Link
	Message *nsq.Message

	From    *Origin
	Topic   string
	Arrived time.Time
	Size    int
	// Bare marks a plain NSQ message so near the size limit that it fits in no
	// bundle. It can only be requeued, which nsqd counts as an attempt.
	Bare bool

	queue   *Queue
	next    int // the first envelope not yet taken; guarded by queue.mu
	claimed []atomic.Bool
	open    atomic.Int32 // envelopes not yet released
	failed  atomic.Bool
}

// A Job is one envelope of a Parcel.
type Job struct {
	*Parcel
	Index int
}

// Record returns the encoded envelope.
func (j Job) Record() []byte { return j.Records[j.Index] }

// Alone returns the job's record as a list of one.
func (j Job) Alone() [][]byte { return j.Records[j.Index : j.Index+1] }

// Claim reports whether the caller is the first to decide what becomes of the
// envelope. If so, it owes the Parcel a release.
func (j Job) Claim() bool { return j.claimed[j.Index].CompareAndSwap(false, true) }

// Finish claims and releases the envelope.
func (j Job) Finish() {
	if j.Claim() {
		j.Release(1, true)
	}
}

// Release settles n claimed envelopes. If they are not safe, the whole bundle
// goes back to nsqd.
func (p *Parcel) Release(n int, safe bool) {
	if !safe {
		p.failed.Store(true)
	}
	if p.open.Add(int32(-n)) != 0 {
		return
	}
	switch {
	case p.Message == nil:
	case p.failed.Load():
		p.Message.RequeueWithoutBackoff(requeueDelay)
	case p.queue.stopped.Load():
		p.Message.Finish() // a worker may still read a job that Stop took from it
	default:
		p.Link.Recycle(p.Message)
	}
	p.queue.settled(p)
}

// claimFrom claims every unclaimed envelope from an index on, and returns them.
func (p *Parcel) claimFrom(first int) (records [][]byte) {
	for i := first; i < len(p.Records); i++ {
		if (Job{p, i}).Claim() {
			records = append(records, p.Records[i])
		}
	}
	return records
}
