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
	eventType = "event"

	maxBatch = 500
	// patience is the deadline of one operation. Some faults last longer.
	patience = 4 * time.Second
	// gentlePatience is the deadline among gentle faults, where nothing may fail.
	gentlePatience = 10 * time.Second
)

var errPlanned = errors.New("planned failure")

func isFlaky(n int64) bool  { return n%1009 == 1 }
func isPoison(n int64) bool { return n%10007 == 2 }

// delayOf is zero for most events. The longest delays outlast the absence of a lost nsqd.
func delayOf(n int64) time.Duration {
	switch {
	case n%503 != 3:
		return 0
	case n < warmUp:
		return 100 * time.Millisecond
	}
	return time.Duration(1+n/503%7) * 500 * time.Millisecond
}

func number(m colony.Message) int64 { return int64(binary.BigEndian.Uint64(m.Payload)) }

// origin names an event or a request in the log.
func origin(m colony.Message) string {
	text := fmt.Sprintf("%s %d, sent %s by %s", m.ContentType, number(m), clock(m.Time), m.FromID)
	if m.Attempt > 0 {
		text += fmt.Sprint(", attempt ", m.Attempt)
	}
	return text
}

func (in *instance) patience() time.Duration {
	if in.ledger.mode == gentle {
		return gentlePatience
	}
	return patience
}

func (in *instance) subscribe() error {
	if in.service == source {
		var errs []error
		for i, name := range services {
			errs = append(errs,
				in.Handle(colony.DeadLetters(name, eventType), in.readDead(i)),
				in.Handle(colony.DeadLetters(name, multicastType), in.readLiveDead(i)),
				in.Handle(colony.DeadLetters(name, directType), in.readLiveDead(i)),
			)
		}
		return errors.Join(errs...)
	}
	return errors.Join(
		in.Handle(eventType, in.handleEvent),
		in.Handle(echoType(in.service), in.echo),
		in.Handle(rowsType(in.service), in.serveRows),
		in.Handle(rollCallType, in.echo, colony.Broadcast()),
		in.Handle(multicastType, in.handleLive, colony.Broadcast()),
		in.Handle(directType, in.handleLive),
	)
}

// readDead returns the handler for one service's dead letters of unicast events.
func (in *instance) readDead(service int) colony.Func {
	return func(_ context.Context, m colony.Message) ([]byte, error) {
		if in.ledger.services[service].events[number(m)].dead.Add(1) > 1 {
			in.report(duplicateEvent, "%s is a dead letter again", origin(m))
		}
		if !isPoison(number(m)) {
			in.report(healthyDead, "%s, after %s attempts: %s", origin(m), m.Header[colony.HeaderAttempts], m.Header[colony.HeaderReason])
		}
		return nil, nil
	}
}

func (in *instance) handleEvent(ctx context.Context, m colony.Message) ([]byte, error) {
	for in.ledger.services[in.service].behind.Load() && ctx.Err() == nil {
		time.Sleep(50 * time.Millisecond)
	}
	n := number(m)
	switch {
	case isPoison(n):
		return nil, colony.Permanent(errPlanned)
	case isFlaky(n) && m.Attempt == 1:
		return nil, errPlanned
	case n%211 == 0:
		time.Sleep(100 * time.Millisecond) // so that every fault finds work half done
	}
	event := &in.ledger.services[in.service].events[n]
	event.handled.Add(1)
	if other := runID(event.by.Swap(uint32(in.run))); other != 0 {
		in.report(duplicateEvent, "%s had been handled by %s", origin(m), in.ledger.describe(other))
	}
	return nil, nil
}

// work starts the instance's traffic, which lasts until ctx ends.
func (in *instance) work(ctx context.Context, working *sync.WaitGroup) {
	repeat := func(interval time.Duration, operation func(context.Context)) {
		working.Go(func() {
			every(ctx, interval, func() {
				if in.ledger.busy.Load() {
					ctx, cancel := context.WithTimeout(ctx, in.patience())
					defer cancel()
					operation(ctx)
				}
			})
		})
	}
	for service := range services {
		repeat(25*time.Millisecond, func(ctx context.Context) { in.call(ctx, service) })
		repeat(200*time.Millisecond, func(ctx context.Context) { in.stream(ctx, service) })
	}
	// The source sends most live events, since no kill excuses their loss.
	interval := 125 * time.Millisecond
	if in.service == source {
		interval = 20 * time.Millisecond
	}
	interval *= time.Duration(in.ledger.stretch)
	repeat(interval, in.multicast)
	repeat(interval, in.direct)
	working.Go(func() { every(ctx, 100*time.Millisecond, func() { in.look() }) })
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
			n := first + int64(i)
			batch[i] = colony.Message{ContentType: eventType, Payload: binary.BigEndian.AppendUint64(nil, uint64(n))}
			if d := delayOf(n); d > 0 {
				batch[i].NotBefore = time.Now().Add(d)
			}
		}
		ctx, cancel := context.WithTimeout(ctx, in.patience())
		err := in.Publish(ctx, batch...)
		cancel()
		if err != nil {
			l.publishErrors.Add(1)
			in.report(failedPublish, "events %d to %d, which will be sent again: %v", first, first+int64(len(batch))-1, err)
			return
		}
		l.accepted.Add(int64(len(batch)))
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
