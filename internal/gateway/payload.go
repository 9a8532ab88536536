package gateway

import "unicode/utf8"

// A Payload is a message's payload, to be embedded in a JSON object. It is text if it is
// valid UTF-8, and otherwise base64. The zero value adds no field.
type Payload struct {
	Text   *string `json:"payload,omitempty"`
	Binary []byte  `json:"payload_base64,omitempty"`
}

// PayloadOf returns the JSON form of a payload.
func PayloadOf(b []byte) Payload {
	if utf8.Valid(b) {
		return Payload{Text: new(string(b))}
	}
	return Payload{Binary: b}
}
