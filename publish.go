package colony

import (
	"context"
	"errors"
	"fmt"

	"github.com/colonymq/colony/internal/outbox"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

// Emit is [Service.Publish] for one message, without a context.
func (s *Service) Emit(m Message) error { return s.Publish(context.Background(), m) }

// Publish sends events, or responses made by [Service.NewResponse]. A nil error
// means that an nsqd has accepted every one, and a second nsqd its standby copy if
// it has one (see Config.Copies). After an error, some may have been sent. Call
// [Service.Shutdown] before the program exits, because this instance keeps multicast
// and direct events until their receivers have them.
//
// Each service that has subscribed to the content type before gets the event at
// least once, even if it is down now; with [Broadcast], each live replica does.
// If none has yet, the first to subscribe gets it.
// A message for an instance that is not there fails with [ErrNoResponders].
// Order is not promised between events, but is between responses.
//
// An event must fit nsqd's --max-msg-size, and a response may have a payload of
// 64 MiB. Anything larger fails with [ErrTooLarge].
//
// Publish waits while nsqd, the reader of the responses, or an instance that gets its
// own copy is far behind. If time runs out, the error names that instance.
func (s *Service) Publish(ctx context.Context, ms ...Message) error {
	for i := range ms {
		if err := ms[i].check(); err != nil {
			return s.failure("publish", ms[i].ContentType, err)
		}
	}
	if s.observer != nil {
		return s.publishObserved(ctx, ms)
	}
	_, err := s.publish(ctx, ms)
	return err
}

// publish also returns how many messages, from the first on, were queued for nsqd.
func (s *Service) publish(ctx context.Context, ms []Message) (queued int, err error) {
	if len(ms) == 0 {
		return 0, nil
	}
	l, err := s.ready(ctx)
	if err != nil {
		return 0, s.failure("publish", ms[0].ContentType, err)
	}

	type pending struct {
		batch *outbox.Batch
		first int // its first message
	}
	sent := make([]pending, 0, 4)
	for i := range ms {
		batch, err := s.send(l, &ms[i])
		if err != nil {
			return i, s.failure("publish", ms[i].ContentType, err)
		}
		if batch != nil && (len(sent) == 0 || sent[len(sent)-1].batch != batch) {
			sent = append(sent, pending{batch, i})
		}
	}
	for _, p := range sent {
		if err := ms[p.first].outcome(p.batch.Wait(l)); err != nil {
			return len(ms), s.failure("publish", ms[p.first].ContentType, err)
		}
	}
	return len(ms), nil
}

// send queues an event or a response. The batch is nil for a response that
// nobody wants.
func (s *Service) send(l wait.Limit, m *Message) (*outbox.Batch, error) {
	var e wire.Envelope
	s.fill(&e, m)
	if m.answers != nil {
		e.ContentType = m.ContentType
		return m.answers.Send(l, &e, outbox.Callback{})
	}
	dest := outbox.Dest{ContentType: m.ContentType, Service: m.ToName}
	if m.ToID != "" {
		to, err := m.address().Instance(s.instance.Roster.View())
		if err != nil {
			return nil, err
		}
		dest.Instance = to.Token
	}
	t, err := s.instance.Outbox.Add(l, dest, &e, outbox.Callback{})
	return t.Batch, err
}

// outcome translates the result of a message's batch for its sender.
func (m *Message) outcome(err error) error {
	switch {
	case err == nil || !errors.Is(err, roster.ErrGone):
		return err
	case m.answers != nil:
		return nil
	}
	return fmt.Errorf("%w: instance %q of %q is gone", ErrNoResponders, m.ToID, m.ToName)
}

// PublishBare sends each payload as one plain NSQ message, for consumers that
// do not use colony. colony's own consumers get it too, without sender or
// header. A nil error means that an nsqd has accepted every one. They have no standby
// copy, and are not sent again to a multicast replica that misses them. A payload
// must not be empty, which NSQ forbids.
func (s *Service) PublishBare(ctx context.Context, contentType string, payloads ...[]byte) error {
	return s.failure("publish", contentType, s.publishBare(ctx, contentType, payloads))
}

func (s *Service) publishBare(ctx context.Context, contentType string, payloads [][]byte) error {
	if contentType == "" {
		return errNoContentType
	}
	for _, payload := range payloads {
		if len(payload) == 0 {
			return errors.New("NSQ does not accept an empty bare payload")
		}
		if wire.IsBundle(payload) {
			return errors.New("a bare payload cannot start with the four bytes that mark colony's own messages")
		}
	}
	l, err := s.ready(ctx)
	if err != nil {
		return err
	}
	batches := make([]*outbox.Batch, len(payloads))
	for i, payload := range payloads {
		body := append([]byte(nil), payload...) // the outbox may hold it after ctx has ended
		if batches[i], err = s.instance.Outbox.AddWhole(l, outbox.Dest{ContentType: contentType}, body); err != nil {
			return err
		}
	}
	for _, batch := range batches {
		if err := batch.Wait(l); err != nil {
			return err
		}
	}
	return nil
}
