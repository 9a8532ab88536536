//go:build unix

package chaos

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/colonymq/colony"
)

const (
	eventType    = "event"
	rollCallType = "roll-call"

	maxBatch = 500
	// patience is the deadline of one operation. Some faults last longer.
	patience = 4 * time.Second
)

var errPlanned = errors.New("planned failure")

func isFlaky(n int64) bool  { return n%1009 == 1 }
func isPoison(n int64) bool { return n%10007 == 2 }

func number(m colony.Message) int64 { return int64(binary.BigEndian.Uint64(m.Payload)) }

func echoType(service int) string { return "echo." + services[service] }

func (in *instance) subscribe() error {
	if in.service == source {
		var errs []error
		for i, name := range services {
			errs = append(errs, in.Handle(colony.DeadLetters(name, eventType), func(_ context.Context, m colony.Message) ([]byte, error) {
				in.ledger.services[i].events[number(m)].dead.Add(1)
				return nil, nil
			}))
		}
		return errors.Join(errs...)
	}
	echo := func(_ context.Context, m colony.Message) ([]byte, error) { return m.Payload, nil }
	return errors.Join(
		in.Handle(eventType, in.handleEvent),
		in.Handle(echoType(in.service), echo),
		in.Handle(rollCallType, echo, colony.Broadcast()),
	)
}

func (in *instance) handleEvent(_ context.Context, m colony.Message) ([]byte, error) {
	n := number(m)
	switch {
	case isPoison(n):
		return nil, colony.Permanent(errPlanned)
	case isFlaky(n) && m.Attempt == 1:
		return nil, errPlanned
	case n%211 == 0:
		time.Sleep(100 * time.Millisecond) // so that every fault finds work half done
	}
	in.ledger.services[in.service].events[n].handled.Add(1)
	return nil, nil
}

// work starts the instance's traffic, which lasts until ctx ends.
func (in *instance) work(ctx context.Context, working *sync.WaitGroup) {
	repeat := func(interval time.Duration, operation func(context.Context)) {
		working.Go(func() {
			every(ctx, interval, func() {
				if in.ledger.busy.Load() {
					ctx, cancel := context.WithTimeout(ctx, patience)
					defer cancel()
					operation(ctx)
				}
			})
		})
	}
	for service := range services {
		repeat(25*time.Millisecond, func(ctx context.Context) { in.call(ctx, service) })
	}
	repeat(250*time.Millisecond, in.gather)
	if in.service == source {
		working.Go(func() { every(ctx, 2*time.Millisecond, func() { in.publish(ctx) }) })
	} else {
		repeat(50*time.Millisecond, in.write)
		repeat(5*time.Millisecond, in.read)
	}
}

// publish sends the events that the test has released, each until it is accepted.
func (in *instance) publish(ctx context.Context) {
	for l := in.ledger; l.accepted.Load() < l.release.Load(); {
		first := l.accepted.Load()
		batch := make([]colony.Message, min(l.release.Load()-first, 1+rand.Int64N(maxBatch)))
		for i := range batch {
			batch[i] = colony.Message{ContentType: eventType, Payload: binary.BigEndian.AppendUint64(nil, uint64(first)+uint64(i))}
		}
		ctx, cancel := context.WithTimeout(ctx, patience)
		err := in.Publish(ctx, batch...)
		cancel()
		if err != nil {
			l.publishErrors.Add(1)
			return
		}
		l.accepted.Add(int64(len(batch)))
	}
}

// question returns a request that no other is like. All share one MessageID,
// which must not confuse their responses.
func (in *instance) question(contentType string) colony.Message {
	return colony.Message{ContentType: contentType, MessageID: "question", Payload: fmt.Appendf(nil, "%s %x", in.id, rand.Uint64())}
}

func (in *instance) call(ctx context.Context, service int) {
	request := in.question(echoType(service))
	response, err := in.Call(ctx, request)
	in.judge(request, response, err)
}

func (in *instance) gather(ctx context.Context) {
	request := in.question(rollCallType)
	for response, err := range in.Gather(ctx, request) {
		in.judge(request, response, err)
	}
}

func (in *instance) judge(request, response colony.Message, err error) {
	switch {
	case err != nil:
		in.ledger.unanswered.Add(1)
	case string(response.Payload) != string(request.Payload):
		in.ledger.misrouted.Add(1)
		in.log.Error("wrong response", "asked", request.Payload, "got", response.Payload, "from", response.FromID)
	default:
		in.ledger.answered.Add(1)
	}
}

// valuePrefix starts each value of a key. The ticket of its write follows.
func (in *instance) valuePrefix(key int) string { return fmt.Sprintf("%s %d ", in.Name, key) }

// write sets or deletes a key. All replicas write all keys.
func (in *instance) write(ctx context.Context) {
	key, ticket := rand.IntN(cacheKeys), in.ledger.lastTicket.Add(1)
	var err error
	if rand.IntN(5) == 0 {
		err = in.Cache().Delete(ctx, strconv.Itoa(key))
	} else {
		err = in.Cache().Set(ctx, strconv.Itoa(key), fmt.Append(nil, in.valuePrefix(key), ticket), 0)
	}
	if err != nil {
		in.ledger.writeErrors.Add(1)
		return
	}
	in.ledger.wrote(in.service, key, ticket)
}

// read checks a key against the newest write that succeeded before the read began.
func (in *instance) read(ctx context.Context) {
	l, key := in.ledger, rand.IntN(cacheKeys)
	newest := l.services[in.service].newest[key].Load()
	value, ok, err := in.Cache().Get(ctx, strconv.Itoa(key))
	ticket, foreign := strconv.ParseInt(strings.TrimPrefix(string(value), in.valuePrefix(key)), 10, 64)
	switch {
	case err != nil:
		l.readErrors.Add(1)
	case !ok:
		l.misses.Add(1)
	case foreign != nil || l.precedes(ticket, newest):
		l.stale.Add(1)
		in.log.Error("stale read", "key", key, "value", value, "newest", newest)
	default:
		l.hits.Add(1)
	}
}
