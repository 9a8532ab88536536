package delivery

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/wire"
)

// ErrExited stands in for the result of a handler that calls runtime.Goexit.
var ErrExited = errors.New("the handler's goroutine exited")

// A Delivery is a job with its envelope decoded. Its ContentType is that of the
// subscription, and its Payload is valid only until the job is settled.
type Delivery struct {
	wire.Envelope
	Job     *Job
	From    *Origin
	Topic   string
	Scope   wire.Scope
	Attempt int
	// Shared says that this replica got the message on behalf of its service.
	Shared bool
	// Reason and Failures say why, and after how many attempts, a dead letter
	// was given up. Reason is empty for any other message.
	Reason   string
	Failures int

	slot *slot // of its worker
}

// A Job is one envelope of a bundle. The first call of Finish, Fail, Respond or
// HandBack settles it, and later calls do nothing. That can happen while its
// handler still runs, when a subscription is out of time to drain.
type Job struct {
	bundle *bundle
	index  int32
	state  atomic.Int32
}

// A state is how far a job has come. In the last three it is concluded.
type state int32

const (
	open     state = iota
	settled        // its outcome is decided, but nsqd does not have that yet
	finished       // it need never run again under its number
	moved          // it waits elsewhere, and has kept its number
	failed         // its outcome could not be published
)

func (j *Job) settle(s state) bool { return j.state.CompareAndSwap(int32(open), int32(s)) }
func (j *Job) record() []byte      { return j.bundle.Records[j.index] }

// settleForHandler is settle, and records whether the handler ran out of time.
// It does that first, because a drain can end as soon as the job is complete.
func (j *Job) settleForHandler(s state) bool {
	if sub := j.bundle.sub; sub.ctx.Err() != nil {
		sub.interrupted.Store(true)
	}
	return j.settle(s)
}

// Context returns the context for the job's handler. It ends when the
// subscription is out of time to drain.
func (j *Job) Context() context.Context { return j.bundle.sub.ctx }

// Now is time.Now at half the cost, since it reads only the monotonic clock.
func (j *Job) Now() time.Time { return j.bundle.arrived.Add(time.Since(j.bundle.arrived)) }

// Finish settles a job that needs nothing more.
func (j *Job) Finish() {
	if j.settleForHandler(finished) {
		j.bundle.complete(1)
	}
}

// Fail settles an event whose handler has failed. It is retried, or becomes a
// dead letter if it has no attempts left or the error is [Permanent].
func (j *Job) Fail(err error) {
	if j.settleForHandler(settled) {
		j.bundle.sub.retry(j, err)
	}
}

// HandBack settles a job by returning it to its service, without using an attempt.
func (j *Job) HandBack() {
	if j.settleForHandler(settled) {
		j.bundle.sub.handBack([]*Job{j}, 1)
	}
}

// Respond settles a request. send is to queue the last response with the given
// callback, and to report whether it did. The job is finished when nsqd has that
// response, so that a crash before then runs the request again.
func (j *Job) Respond(send func(outbox.Callback) (queued bool)) {
	if r := (*responded)(j); j.settleForHandler(settled) && !send(outbox.Callback{Listener: r}) {
		r.Published(0, nil)
	}
}

// responded finishes a request once its response is published, or cannot be.
type responded Job

func (j *responded) Published(uint64, error) {
	j.state.Store(int32(finished))
	j.bundle.complete(1)
}

// Resume has the next free worker run work on a job that an earlier Work has
// left unsettled. Meanwhile the job occupies no worker.
func (j *Job) Resume(work Work) { j.bundle.sub.queue.resume(task{job: j, work: work}) }

// EventFunc returns the Work that runs f and settles the job by its result.
func EventFunc(f func(context.Context, *Delivery) error) Work {
	return func(d *Delivery) {
		ctx, cancel := d.Job.bundle.sub.context(d)
		err := ErrExited
		defer func() {
			d.Job.settleBy(resultOf(ctx, err))
			cancel()
		}()
		err = f(ctx, d)
	}
}

// settleBy settles an event by the result of its run.
func (j *Job) settleBy(err error) {
	switch {
	case err == nil:
		j.Finish()
	case j.Context().Err() != nil: // the drain has caused the failure
		j.HandBack()
	default:
		j.Fail(err)
	}
}

// messageID returns the ID of a job's message, for the log. The job must not be concluded.
func (j *Job) messageID() string {
	var e wire.Envelope
	_ = e.Decode(j.record()) // a corrupt one may have none
	return e.ID
}

// work decodes a task's job into d, and gives it to the handler.
func (sub *Subscription) work(t task, d *Delivery) {
	b := t.job.bundle
	attempt := b.history().attempt()
	if err := d.Decode(t.job.record()); err != nil {
		if t.job.settle(settled) {
			sub.deadLetter([]*Job{t.job}, [][]byte{(&wire.Envelope{Payload: t.job.record()}).Record()}, attempt, err)
		}
		return
	}
	d.ContentType, d.Job, d.From, d.Topic, d.Scope, d.Attempt = sub.contentType, t.job, b.from, b.topic, b.Scope, attempt
	d.Shared = !b.own()
	if sub.deadLetters {
		d.Ask, d.Scope, d.Attempt, d.Reason, d.Failures = 0, wire.ToAll, b.Attempts+1, b.Reason, b.Failures
	}

	switch {
	case t.work != nil:
		t.work(d)
	case d.Ask != 0:
		sub.handler.Request(d)
	default:
		sub.handler.Event(d)
	}
}
