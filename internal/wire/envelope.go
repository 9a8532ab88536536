package wire

import (
	"encoding/binary"
)

// An Envelope is one event, request or response, or a step in the flow control
// of a response stream. Fields that are zero take no room.
type Envelope struct {
	ID        string
	Time      int64 // like all times here, in Unix nanoseconds
	NotBefore int64
	Header    map[string]string
	Payload   []byte

	// A request.

	Ask      uint64 // the correlation ID that replies are to carry
	Deadline int64
	CacheKey string
	CacheTTL int64
	Path     []string // the handlers that wait for it, outermost first
	// CallType is the content type of a request in a bundle of Calls. It goes before the
	// envelope, where SplitCall finds it.
	CallType string

	// A reply. One that also has Ask carries on a conversation.

	Answer      uint64 // the Ask that this answers
	Seq         uint64 // position among the replies of one run, from 0
	Run         uint64 // names one run of a handler within its instance; 0 if this reply is its only one
	Attempt     int    // of the request, unless it is the first
	Transfer    uint64 // if not 0, names a payload that travels ahead of its response, in pieces
	Blocked     bool   // the responder has used its credit, and waits for Credit or Stop
	Step        Step
	Shared      bool   // the responder stands for its whole service (unicast)
	Endless     bool   // the responder never says that it has finished (Consume)
	Slow        bool   // the handler takes long enough for its calls to be spread
	CacheHit    bool   // the response comes from the cache
	ContentType string // empty for that of the request
	Code, Text  string // of a Failed step
}

// A Step is what a reply does to its stream.
type Step uint8

// The steps. Version 1 used 4 to 7 for flow control, and a receiver ignores them.
const (
	More   Step = iota // a response, and more may follow
	Last               // a response, and the responder has finished
	Done               // no response: the responder has finished
	Failed             // the responder has failed

	Lost   Step = 8  // whatever its Seq: the responder has given up the request
	Credit Step = 9  // to the blocked run that Answer names: Seq is its new credit
	Stop   Step = 10 // to the same: nobody reads any more
	Cancel Step = 11 // the caller has given up its request with the Ask in Answer

	Offer    Step = 12 // the responder wants to begin Transfer, of Seq bytes
	Piece    Step = 13 // Payload belongs at the offset Seq of Transfer
	Withdraw Step = 14 // the responder has given up Transfer
	Confirm  Step = 15 // the caller has Seq bytes of the transfer that Answer names, and room for the rest
	Decline  Step = 16 // the caller does not want that transfer

	Inquire Step = 17 // the sender asks what the receiver's workers wait for, under the correlation ID in Answer
)

// The flags that every event or call needs come first, so that they fit in
// one byte.
const (
	hasID = 1 << iota
	hasTime
	hasAsk
	hasDeadline
	hasAnswer
	isShared
	isEndless
	hasHeader
	hasNotBefore
	hasCacheKey
	isCacheHit
	hasContentType
	hasError
	isBlocked
	hasOptional
	isSlow
)

const (
	tagRun = 1 + iota
	tagAttempt
	tagPath // once for each handler
	tagTransfer
)

// Append adds the envelope to a bundle as one record.
func (e *Envelope) Append(b []byte) []byte {
	flags := bit(e.ID != "", hasID) | bit(e.Time != 0, hasTime) | bit(e.Ask != 0, hasAsk) |
		bit(e.Deadline != 0, hasDeadline) | bit(e.Answer != 0, hasAnswer) | bit(e.Shared, isShared) |
		bit(e.Endless, isEndless) | bit(len(e.Header) > 0, hasHeader) | bit(e.NotBefore != 0, hasNotBefore) |
		bit(e.CacheKey != "", hasCacheKey) | bit(e.CacheHit, isCacheHit) |
		bit(e.ContentType != "", hasContentType) | bit(e.Code != "" || e.Text != "", hasError) |
		bit(e.Blocked, isBlocked) | bit(e.Run != 0 || e.Attempt != 0 || e.Transfer != 0 || len(e.Path) > 0, hasOptional) | bit(e.Slow, isSlow)

	b, start := beginRecord(b)
	if e.CallType != "" {
		b = appendString(b, e.CallType)
	}
	b = binary.AppendUvarint(b, flags)
	if flags&hasID != 0 {
		b = appendString(b, e.ID)
	}
	if flags&hasTime != 0 {
		b = appendNanos(b, e.Time)
	}
	if flags&hasAsk != 0 {
		b = binary.AppendUvarint(b, e.Ask)
	}
	if flags&hasDeadline != 0 {
		b = appendNanos(b, e.Deadline)
	}
	if flags&hasAnswer != 0 {
		b = appendInt(binary.AppendUvarint(binary.AppendUvarint(b, e.Answer), e.Seq), int(e.Step))
	}
	if flags&hasHeader != 0 {
		b = appendHeader(b, e.Header)
	}
	if flags&hasNotBefore != 0 {
		b = appendNanos(b, e.NotBefore)
	}
	if flags&hasCacheKey != 0 {
		b = appendNanos(appendString(b, e.CacheKey), e.CacheTTL)
	}
	if flags&hasContentType != 0 {
		b = appendString(b, e.ContentType)
	}
	if flags&hasError != 0 {
		b = appendString(appendString(b, e.Code), e.Text)
	}
	if flags&hasOptional != 0 {
		fields := appendNumberField(appendNumberField(make([]byte, 0, 64), tagRun, e.Run), tagAttempt, uint64(e.Attempt))
		for _, handler := range e.Path {
			fields = appendString(appendInt(fields, tagPath), handler)
		}
		b = appendBytes(b, appendNumberField(fields, tagTransfer, e.Transfer))
	}
	return endRecord(append(b, e.Payload...), start)
}

func appendHeader(b []byte, header map[string]string) []byte {
	b = appendInt(b, len(header))
	for key, value := range header {
		b = appendString(appendString(b, key), value)
	}
	return b
}

// Decode fills e from a record. Payload points into the record.
func (e *Envelope) Decode(record []byte) error {
	r := reader{rest: record}
	flags := r.uvarint()
	*e = Envelope{Shared: flags&isShared != 0, Endless: flags&isEndless != 0, CacheHit: flags&isCacheHit != 0, Blocked: flags&isBlocked != 0, Slow: flags&isSlow != 0}
	if flags&hasID != 0 {
		e.ID = r.string()
	}
	if flags&hasTime != 0 {
		e.Time = r.nanos()
	}
	if flags&hasAsk != 0 {
		e.Ask = r.uvarint()
	}
	if flags&hasDeadline != 0 {
		e.Deadline = r.nanos()
	}
	if flags&hasAnswer != 0 {
		e.Answer, e.Seq, e.Step = r.uvarint(), r.uvarint(), Step(r.int())
	}
	if flags&hasHeader != 0 {
		e.Header = map[string]string{}
		for range r.count(2) {
			key := r.string()
			e.Header[key] = r.string()
		}
	}
	if flags&hasNotBefore != 0 {
		e.NotBefore = r.nanos()
	}
	if flags&hasCacheKey != 0 {
		e.CacheKey, e.CacheTTL = r.string(), r.nanos()
	}
	if flags&hasContentType != 0 {
		e.ContentType = r.string()
	}
	if flags&hasError != 0 {
		e.Code, e.Text = r.string(), r.string()
	}
	if flags&hasOptional != 0 {
		e.decodeOptional(&r)
	}
	e.Payload = r.rest
	return r.err()
}

func (e *Envelope) decodeOptional(r *reader) {
	for tag, value := range r.fields() {
		switch tag {
		case tagRun:
			e.Run = value.uvarint()
		case tagAttempt:
			e.Attempt = value.int()
		case tagPath:
			e.Path = append(e.Path, string(value.rest))
		case tagTransfer:
			e.Transfer = value.uvarint()
		}
	}
}

// SplitCall returns the content type and the envelope in a record of a bundle of Calls.
func SplitCall(record []byte) (contentType, envelope []byte, err error) {
	r := reader{rest: record}
	contentType = r.bytes()
	if len(contentType) == 0 || len(r.rest) == 0 {
		return nil, nil, errField
	}
	return contentType, r.rest, nil
}

// Record returns the envelope in the form that Decode reads.
func (e *Envelope) Record() []byte {
	return e.Append(make([]byte, 0, 32+len(e.ID)+len(e.Payload)))[4:]
}

// Copy returns a copy of a decoded payload that is never nil. A payload that a
// receiver keeps must not point into its bundle, whose buffer is used again.
func Copy(payload []byte) []byte {
	owned := make([]byte, len(payload))
	copy(owned, payload)
	return owned
}

// MayAsk reports, without decoding a record, whether its envelope may be a request.
func MayAsk(record []byte) bool { return len(record) > 0 && record[0]&hasAsk != 0 }
