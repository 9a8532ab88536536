package main

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/colonymq/colony"
)

// In these rows the handlers take time, so arithmetic gives the best rate that there can be.

const concurrency = 64 // colony's default, for each replica

// capacity is the rate at which the trial's replicas answer if they are never idle.
func capacity(t *trial) result {
	return result{value: float64(t.servers*concurrency) / t.handling.Seconds()}
}

// idealRate is the rate of callers that wait for nothing but their handler.
func idealRate(t *trial) result {
	return result{value: min(float64(t.callers)/t.handling.Seconds(), capacity(t).value)}
}

// occupy takes a handler's time, unless its context ends first.
func (t *trial) occupy(ctx context.Context) error {
	if t.handling == 0 {
		return nil
	}
	select {
	case <-time.After(t.handling):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// overload starts calls at a multiple of the capacity, however many are still waiting, and measures the rate of
// those that are answered within their deadline. Any call may fail, but none may start twice or get a wrong answer.
func overload(factor float64) side {
	const (
		deadline = time.Second
		warmUp   = 2 * deadline // by then the queue is as long as it will get
		period   = 3 * time.Second
	)
	return func(t *trial) result {
		rate := factor * capacity(t).value
		started := make([]atomic.Bool, int(rate*(warmUp+period).Seconds()))
		for range t.servers {
			t.serve(func(ctx context.Context, m colony.Message) ([]byte, error) {
				if _, seq, err := verify(m.Payload, t.size); err != nil || seq >= len(started) {
					t.fail(errDamaged)
				} else if started[seq].Swap(true) {
					t.fail(fmt.Errorf("call %d started twice", seq))
				}
				return m.Payload, t.occupy(ctx)
			})
		}
		s := t.open(client)

		var calling sync.WaitGroup
		start := now()
		for seq := 0; seq < len(started) && t.ctx.Err() == nil; seq++ {
			time.Sleep(time.Duration(float64(seq)/rate*1e9) - time.Duration(now()-start))
			calling.Go(func() {
				ctx, cancel := context.WithTimeout(context.Background(), deadline)
				defer cancel()
				p, sent := fill(make([]byte, t.size), 0, seq), now()
				r, err := s.Call(ctx, s.NewMessage(subject, p))
				if err != nil {
					return
				}
				t.note(same(r.Payload, p))
				if at := time.Duration(now() - start); ctx.Err() == nil && warmUp <= at && at < warmUp+period {
					t.latency.record(sent)
				}
			})
		}
		calling.Wait()
		samples := t.latency.sorted()
		return result{value: float64(len(samples)) / period.Seconds(), p50: quantile(samples, 0.5), p99: quantile(samples, 0.99)}
	}
}
