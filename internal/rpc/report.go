package rpc

import (
	"cmp"
	"context"
	"encoding/json"
	"hash/fnv"
	"slices"
	"time"

	"github.com/colonymq/colony/internal/delivery"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// inquiryTimeout is how long an instance has to give its report. A silent one counts as busy.
const inquiryTimeout = time.Second

// A subject is what an inquiry asks about. It crosses the wire in Seq.
type subject uint64

const (
	aboutWorkers subject = iota
	aboutResponses
)

// Window is what an Endpoint needs to know which of its responses may not have arrived.
type Window interface {
	Unacknowledged(wire.Kind) map[uint64][][]byte
}

// A nestedCall is what a stream knows of the handler that waits for it.
type nestedCall struct {
	ctx   context.Context // of the call
	job   *delivery.Job
	in    *incoming // nil for an event
	since time.Time
}

// incomingKey is the key under which the context of a request's handler has that request.
type incomingKey struct{}

// nest records that the worker of a job waits for the stream.
func (st *Stream) nest(ctx context.Context, job *delivery.Job, now time.Time) {
	if job.Engine().Outbox != st.endpoint.Outbox {
		return // the worker is another instance's
	}
	in, _ := ctx.Value(incomingKey{}).(*incoming)
	st.endpoint.meet(job)
	st.mu.Lock()
	st.nested = &nestedCall{ctx, job, in, now}
	st.mu.Unlock()
	st.endpoint.nesting.Send()
}

// meet learns from a job which engine has this instance's workers.
func (ep *Endpoint) meet(job *delivery.Job) {
	if ep.engine.Load() == nil {
		ep.engine.Store(job.Engine())
	}
}

// waits holds an instance's nested calls at one moment.
type waits struct {
	waiters map[*delivery.Job]*worker
	targets []target
	indexes map[targetKey]int
	any     bool // some nested call is open, whether or not it waits
}

type targetKey struct {
	service, contentType string
	token                uint64
}

// report returns what this instance's workers wait for, and whether any nested call is open.
func (ep *Endpoint) report() (r *report, nesting bool) {
	view, w := ep.Roster.View(), waits{waiters: map[*delivery.Job]*worker{}, indexes: map[targetKey]int{}}
	if slots := ep.streams.slots.Load(); slots != nil {
		for _, st := range *slots {
			w.add(st, view)
		}
	}
	bySubscription := map[*delivery.Subscription][]*worker{}
	for job, waiter := range w.waiters {
		sub := job.Running()
		bySubscription[sub] = append(bySubscription[sub], waiter)
	}

	engine := ep.engine.Load()
	r = &report{Service: engine.Self.Name, Targets: w.targets}
	for _, p := range engine.Pools() {
		waiters := bySubscription[p.Subscription]
		slices.SortFunc(waiters, func(a, b *worker) int { return b.since.Compare(a.since) })
		listed := pool{ContentType: jsonSafe(p.ContentType), Workers: p.Workers}
		for _, waiter := range waiters {
			listed.Waiting = append(listed.Waiting, *waiter)
		}
		r.Pools = append(r.Pools, listed)
	}
	return r, w.any
}

// add records a stream if it is a nested call for which no response is at hand.
func (w *waits) add(st *Stream, view *roster.View) {
	st.mu.Lock()
	defer st.mu.Unlock()
	nested := st.nested
	if w.any = w.any || nested != nil; nested == nil || st.done || st.head < len(st.unread) || len(st.assemblies) > 0 {
		return
	}
	if wait.IsDetached(nested.ctx) {
		st.nested = nil // its handler does not wait for it
		return
	}
	c := openCall{Ask: st.id, Query: queryHash(st.contentType, st.sent.envelope.CacheKey)}
	for _, p := range st.peers {
		if !p.done {
			c.Targets = append(c.Targets, w.target(targetKey{p.name, st.contentType, p.token}, view))
		}
	}
	this := w.waiters[nested.job]
	if this == nil {
		this = new(worker)
		if in := nested.in; in != nil {
			this.Caller, this.Ask, this.Query = in.to.Token, in.ask, in.query
		}
		w.waiters[nested.job] = this
	}
	if this.Calls = append(this.Calls, c); nested.since.After(this.since) {
		this.since = nested.since
	}
}

// target returns the index of a responder.
func (w *waits) target(key targetKey, view *roster.View) int {
	i, known := w.indexes[key]
	if !known {
		t := target{ContentType: jsonSafe(key.contentType)}
		for _, m := range view.Siblings(key.service, 0) { // one that has given up its handler may still be running it
			if cmp.Or(key.token, m.Token) == m.Token && m.HasConsumed(key.contentType) {
				t.Instances = append(t.Instances, m.Token)
			}
		}
		i, w.targets = len(w.targets), append(w.targets, t)
		w.indexes[key] = i
	}
	return i
}

// jsonSafe returns a name as it is after a trip through JSON, which changes invalid UTF-8.
func jsonSafe(name string) string { return string([]rune(name)) }

// queryHash names a cached query in a report. It is 0 for any other request.
func queryHash(contentType, key string) uint64 {
	if key == "" {
		return 0
	}
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(contentType + "\x00" + key)) // never fails
	return hash.Sum64()
}

// inTransit returns the report on the responses that their callers have not acknowledged.
func (ep *Endpoint) inTransit() *report {
	r := &report{InTransit: map[uint64][]uint64{}}
	for caller, bodies := range ep.Window.Unacknowledged(wire.Replies) {
		for _, body := range bodies {
			b, _ := wire.Decode(body) // this instance has encoded it
			for _, record := range b.Records {
				var e wire.Envelope
				if e.Decode(record) == nil && slices.Contains([]wire.Step{wire.More, wire.Last, wire.Done, wire.Failed, wire.Offer}, e.Step) {
					r.InTransit[caller] = append(r.InTransit[caller], e.Answer)
				}
			}
		}
	}
	return r
}

// answerInquiry sends this instance's report to another. Before its first request or nested
// call it sends an empty response, since its workers are then all free or busy.
func (ep *Endpoint) answerInquiry(from *delivery.Origin, ask uint64, about subject) {
	ep.surveys.Go(func() {
		e := wire.Envelope{Step: wire.Last}
		if about == aboutResponses {
			e.Payload, _ = json.Marshal(ep.inTransit()) // it has only integers
		} else if ep.engine.Load() != nil {
			r, _ := ep.report()
			e.Payload, _ = json.Marshal(r) // it has only strings and integers
		}
		ctx, cancel := context.WithTimeout(ep.running, inquiryTimeout)
		defer cancel()
		_, _ = (&Responder{endpoint: ep, to: from, ask: ask}).Send(wait.On(ctx), &e, outbox.Callback{}) // it will be asked again
	})
}

// inquire returns the report of an instance, or nil if that gives none.
func (ep *Endpoint) inquire(ctx context.Context, token uint64, about subject) (r *report) {
	m := ep.Roster.View().Recall(token)
	if m == nil || m.Outdated() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, inquiryTimeout)
	defer cancel()
	st := ep.openLocked(time.Now().Add(inquiryTimeout))
	defer st.Close()
	st.peers = append(st.peers, peer{name: m.Name, id: m.ID, token: token, conversing: true})
	ask := st.id
	st.mu.Unlock()

	ep.Outbox.Notify(wire.Replies, token, &wire.Envelope{Step: wire.Inquire, Answer: ask, Seq: uint64(about)})
	var response Response
	if st.First(ctx, &response) != nil {
		return nil
	}
	if r = new(report); len(response.Payload) == 0 { // none of its workers waits
		for _, sub := range m.Subs {
			r.Pools = append(r.Pools, pool{ContentType: jsonSafe(sub.ContentType), Workers: 1})
		}
	} else if json.Unmarshal(response.Payload, r) != nil {
		return nil
	}
	return r
}
