package wire

import "time"

// An Original tells the reader of a standby copy where the original bundle is.
//
// A copy is that bundle, then optional fields, then one byte with their length.
type Original struct {
	Node    uint64        // the nsqd that has it
	Started int64         // when that nsqd had started, in Unix seconds, or 0
	Marker  uint64        // see broker.Voucher
	Delay   time.Duration // how long it was to defer the bundle
}

const (
	tagNode = 1 + iota
	tagStarted
	tagDelay
	tagMarker
)

// MaxOriginal is the most that [Original.Append] adds to a bundle.
const MaxOriginal = 48

// Append turns a sealed bundle into its copy.
func (o Original) Append(bundle []byte) []byte {
	b := appendNumberField(appendNumberField(bundle, tagNode, o.Node), tagStarted, uint64(o.Started))
	b = appendNumberField(appendNumberField(b, tagDelay, uint64(max(o.Delay, 0))), tagMarker, o.Marker)
	return append(b, byte(len(b)-len(bundle)))
}

// DecodeCopy is the inverse of [Original.Append], and of encoding the bundle.
func DecodeCopy(body []byte) (b Bundle, o Original, err error) {
	last := len(body) - 1
	if last < 0 || int(body[last]) > last {
		return b, o, errField
	}
	end := last - int(body[last])
	r := reader{rest: appendBytes(nil, body[end:last])}
	for tag, value := range r.fields() {
		switch tag {
		case tagNode:
			o.Node = value.uvarint()
		case tagStarted:
			o.Started = int64(value.uvarint())
		case tagMarker:
			o.Marker = value.uvarint()
		case tagDelay:
			o.Delay = time.Duration(value.uvarint())
		}
	}
	if r.bad {
		return b, o, errField
	}
	b, err = Decode(body[:end])
	return b, o, err
}
