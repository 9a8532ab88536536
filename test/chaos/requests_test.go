//go:build unix

package chaos

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/colonymq/colony"
)

const (
	rollCallType = "roll-call"

	// recentRequests is how many the ledger remembers, which is minutes' worth.
	recentRequests = 1 << 17
	maxRows        = 20
)

func echoType(service int) string { return "echo." + services[service] }
func rowsType(service int) string { return "rows." + services[service] }

// rowCount is the length of the stream that answers request n.
func rowCount(n int64) int { return 1 + int(n%maxRows) }

// question returns a request that no other is like. All share one MessageID,
// which must not confuse their responses.
func (in *instance) question(contentType string) colony.Message {
	payload := binary.BigEndian.AppendUint64(nil, uint64(in.ledger.lastRequest.Add(1)))
	return colony.Message{ContentType: contentType, MessageID: "question", Time: time.Now(), FromID: in.ID, Payload: payload}
}

// begin records that a request has started. Each replica may start a roll call
// once, and only one of them any other request.
func (in *instance) begin(m colony.Message) {
	n, slot := number(m), 0
	if m.ContentType == rollCallType {
		slot = in.index
	}
	old := in.ledger.requests[n%recentRequests][slot].Swap(n*maxRuns + int64(in.run))
	if other := runID(old % maxRuns); old/maxRuns == n && (m.ContentType != rollCallType || other == in.run) {
		in.report(repeatedRequest, "%s had started at %s", origin(m), in.ledger.describe(other))
	}
}

func (in *instance) echo(_ context.Context, m colony.Message) ([]byte, error) {
	in.begin(m)
	if number(m)%61 == 0 {
		time.Sleep(100 * time.Millisecond) // so that faults find requests running
	}
	return m.Payload, nil
}

// serveRows streams rows. Each holds the request, a number that is new for each
// start of the handler, and its index.
func (in *instance) serveRows(ctx context.Context, m colony.Message) ([]byte, error) {
	in.begin(m)
	prefix := binary.BigEndian.AppendUint64(slices.Clone(m.Payload), rand.Uint64())
	for i := range rowCount(number(m)) {
		if err := in.Publish(ctx, in.NewResponse(m, "row", append(slices.Clip(prefix), byte(i)))); err != nil {
			return nil, err
		}
		time.Sleep(rand.N(30 * time.Millisecond))
	}
	return nil, nil
}

func (in *instance) call(ctx context.Context, service int) {
	request := in.question(echoType(service))
	response, err := in.Call(ctx, request)
	in.judge(ctx, request, response, err)
}

// gather expects one response from each replica. Gentle faults give it no reason
// for an error: a replica that shuts down either answers or is left out, and it is
// never the only responder.
func (in *instance) gather(ctx context.Context) {
	request, expected := in.question(rollCallType), in.look()
	var answered []runID
	complete := true
	for response, err := range in.Gather(ctx, request) {
		if !in.judge(ctx, request, response, err) {
			complete = false
			continue
		}
		if slices.Contains(answered, runOf(response.FromID)) {
			in.report(brokenStream, "%s has a second response from %s", origin(request), response.FromID)
		}
		answered = append(answered, runOf(response.FromID))
	}
	for _, s := range expected {
		r := &in.ledger.runs[s.run]
		if complete && s.before && !slices.Contains(answered, s.run) && !r.stopping.came() && !r.killed.came() {
			in.report(failedCall, "%s left out %s", origin(request), in.ledger.describe(s.run))
		}
	}
}

// judge reports whether a response is the right one.
func (in *instance) judge(ctx context.Context, request, response colony.Message, err error) bool {
	switch {
	case err != nil:
		in.ledger.unanswered.Add(1)
		in.failed(ctx, request, err)
	case !bytes.Equal(response.Payload, request.Payload):
		in.ledger.misrouted.Add(1)
		in.log.Error("wrong response", "asked", origin(request), "got", response.Payload, "from", response.FromID)
	default:
		in.ledger.answered.Add(1)
		return true
	}
	return false
}

// failed reports a request's error, unless its caller is shutting down.
func (in *instance) failed(ctx context.Context, request colony.Message, err error) {
	if !errors.Is(ctx.Err(), context.Canceled) {
		in.report(failedCall, "%s: %v", origin(request), err)
	}
}

// stream expects all the rows of one start of the handler, in order, or the first
// few of them and then an error.
func (in *instance) stream(ctx context.Context, service int) {
	request := in.question(rowsType(service))
	var (
		prefix  []byte // of the first row
		rows    int
		failure error
		history []string
		broken  bool
	)
	for row, err := range in.Gather(ctx, request) {
		if err != nil {
			failure, history = err, append(history, "error")
			continue
		}
		const size = 8 + 8 + 1
		if len(row.Payload) != size || !bytes.HasPrefix(row.Payload, request.Payload) {
			broken, history = true, append(history, "a foreign row from "+row.FromID)
			continue
		}
		if rows == 0 || !bytes.HasPrefix(row.Payload, prefix) {
			broken = broken || rows > 0
			prefix, history = row.Payload[:size-1], append(history, fmt.Sprintf("(start %x at %s)", row.Payload[8:10], row.FromID))
		}
		index := int(row.Payload[size-1])
		broken, history = broken || index != rows || failure != nil, append(history, fmt.Sprint(index))
		rows++
	}
	switch want := rowCount(number(request)); {
	case broken || failure == nil && rows != want:
		in.report(brokenStream, "%s wanted %d rows, and got %v; error: %v", origin(request), want, history, failure)
	case failure != nil:
		in.ledger.streamErrors.Add(1)
		in.failed(ctx, request, fmt.Errorf("after %v of %d rows: %w", history, want, failure))
	default:
		in.ledger.streams.Add(1)
	}
}
