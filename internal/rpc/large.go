package rpc

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// A large payload travels ahead of its response, in a transfer. The responder offers
// it, the caller sets memory aside, and the pieces follow as fast as the caller confirms
// them. Only then is the response sent, with the transfer's ID in place of the payload.
// So a transfer that fails leaves no gap in its stream, and if the responder crashes,
// another replica can still answer.

const (
	// maxPayload is the largest payload of a transfer.
	maxPayload = 64 << 20
	// maxWhole is the largest response that is sent whole, even if nsqd would take more.
	maxWhole = 1 << 20
)

var errUnreachable = errors.New("the caller went out of reach while it was getting a large response")

// isLarge reports whether a response's payload is to travel in a transfer.
func (r *Responder) isLarge(e *wire.Envelope) bool {
	if len(e.Payload) == 0 {
		return false
	}
	room, size := r.endpoint.Outbox.ReplyRoom(), sizeOf(e)+len(e.ID)+len(e.ContentType)
	switch {
	case size <= min(room, maxWhole):
		return false
	case size-len(e.Payload) >= room, len(e.Payload) > maxPayload && size <= room:
		return false // a transfer would not help, so nsqd's limit decides
	}
	return !r.endpoint.Roster.View().Outdated(&roster.Audience{Instance: r.to.Token})
}

// queue gives the outbox a response that has its number.
func (r *Responder) queue(l wait.Limit, e *wire.Envelope, c outbox.Callback) (outbox.Ticket, error) {
	if !r.isLarge(e) {
		return r.endpoint.Outbox.Add(l, r.dest(), e, c)
	}
	ctx, cancel := l.Within(time.Until(l.Deadline))
	defer cancel()
	rest, err := r.sendAhead(ctx, e)
	if err != nil {
		return outbox.Ticket{}, err
	}
	return r.endpoint.Outbox.Add(l, r.dest(), rest, c)
}

// dest prefers the node by which the request came, since the caller can reach that.
func (r *Responder) dest() outbox.Dest {
	return outbox.Dest{Kind: wire.Replies, Instance: r.to.Token, Via: r.to.Via}
}

// respondLarge is respond for a large response. It has until the caller's deadline, and
// the request is still open meanwhile, so that a drain can hand it back.
func (in *incoming) respondLarge(e *wire.Envelope) {
	ctx := in.job.Context()
	if in.expires != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, wire.Time(in.expires))
		defer cancel()
	}
	switch rest, err := in.sendAhead(ctx, e); {
	case err == nil:
		in.respond(rest)
	case in.job.Context().Err() != nil:
		in.job.HandBack()
	default:
		in.respond(in.endpoint.failed(fmt.Errorf("response: %w", err)))
	}
}

// sendAhead transfers a response's payload, and returns what is left to send.
func (r *Responder) sendAhead(ctx context.Context, e *wire.Envelope) (*wire.Envelope, error) {
	if len(e.Payload) > maxPayload {
		return nil, fmt.Errorf("%w: %d bytes, and a response may have %d MiB", broker.ErrTooLarge, len(e.Payload), maxPayload>>20)
	}
	r.mu.Lock()
	r.report(e) // those who wait for the same cached query do not depend on this caller
	r.mu.Unlock()

	ep := r.endpoint
	t := ep.transfers.open(r.to.Token)
	defer ep.transfers.close(t)
	if err := r.transfer(ctx, t, e.Payload); err != nil {
		ep.Outbox.Notify(wire.Replies, r.to.Token, &wire.Envelope{Step: wire.Withdraw, Answer: r.ask, Transfer: t.id})
		return nil, err
	}
	rest := *e
	rest.Payload, rest.Transfer = []byte{}, t.id // a nil payload would mean no response
	return &rest, nil
}

// transfer returns nil once the caller has the whole payload. If ctx has no deadline, it
// gives up after the endpoint's Timeout without progress.
func (r *Responder) transfer(ctx context.Context, t *transfer, payload []byte) error {
	ep, now := r.endpoint, time.Now()
	l, seen := ep.Timeout.Limit(ctx, now), now
	if err := r.offer(l, t, len(payload)); err != nil {
		return err
	}
	ticker := time.NewTicker(checkReader)
	defer ticker.Stop()
	var slots chan<- struct{} // nil unless there is something to send
	for sent := 0; ; {
		select {
		case slots <- struct{}{}:
			t.held++
			end := min(sent+slotSize, len(payload))
			if err := r.sendPieces(l, t, payload[:end], sent); err != nil {
				return err
			}
			if sent = end; sent == len(payload) {
				slots = nil
			}
		case <-t.answered:
			received, declined := ep.transfers.progress(t)
			switch {
			case declined:
				return errReaderGone
			case received == len(payload):
				return nil
			case sent < len(payload):
				slots = t.lane.slots
			}
			t.release((sent - received + slotSize - 1) / slotSize)
			l = ep.Timeout.Limit(ctx, time.Now())
		case now := <-ticker.C:
			switch {
			case l.Err() != nil:
				return fmt.Errorf("%w: the caller has stopped taking a large response", l.Err())
			case ep.Roster.View().SaidGoodbye(r.to.Token):
				return errReaderGone
			case !r.readerIsGone():
				seen = now
			case now.Sub(seen) > roster.Lease: // long enough to reconnect after nsqd has restarted
				return errUnreachable
			}
		case <-ctx.Done():
			return ctx.Err()
		case <-ep.closed.Done():
			return broker.ErrClosed
		}
	}
}

// offer tells the caller the size of a transfer. It fails if nsqd refuses that.
func (r *Responder) offer(l wait.Limit, t *transfer, size int) error {
	e := wire.Envelope{Step: wire.Offer, Answer: r.ask, Transfer: t.id, Seq: uint64(size)}
	ticket, err := r.endpoint.Outbox.Add(l, r.dest(), &e, outbox.Callback{})
	if err == nil {
		err = ticket.Batch.Wait(l)
	}
	if errors.Is(err, roster.ErrGone) {
		return nil // the window sends it again if the caller returns
	}
	return err
}

// sendPieces queues a payload from an offset on. Its destination has no node, which gives
// the pieces another queue and window than the caller's other responses.
func (r *Responder) sendPieces(l wait.Limit, t *transfer, payload []byte, offset int) error {
	out, to := r.endpoint.Outbox, outbox.Dest{Kind: wire.Replies, Instance: r.to.Token}
	for offset < len(payload) {
		end := min(offset+max(out.ReplyRoom(), 1), len(payload))
		e := wire.Envelope{Step: wire.Piece, Answer: r.ask, Transfer: t.id, Seq: uint64(offset), Payload: payload[offset:end]}
		if _, err := out.Add(l, to, &e, outbox.Callback{}); err != nil {
			return err
		}
		offset = end
	}
	return nil
}
