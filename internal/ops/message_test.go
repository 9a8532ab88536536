package ops

import (
	"testing"
	"time"

	"github.com/nsqio/go-nsq"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/wire"
)

func TestUnpackReturnsEachRecordWithTheBundlesHeader(t *testing.T) {
	header := map[string]string{"k": "v"}
	body := bundle(wire.Header{Name: "shop", ID: "shop-1", Attempts: 1, Failures: 3, Reason: "declined"},
		wire.Envelope{ID: "a", Time: 5, Header: header, Payload: []byte("event")},
		wire.Envelope{ID: "b", Ask: 1, Payload: []byte("request")}) // without a time, it gets nsqd's
	a := Message{FromName: "shop", FromID: "shop-1", Attempt: 2, Reason: "declined", Attempts: 3, Died: time.Unix(0, 9)}
	b := a
	a.ID, a.Time, a.Header, a.Payload = "a", time.Unix(0, 5), header, []byte("event")
	b.ID, b.Time, b.Request, b.Payload = "b", time.Unix(0, 9), true, []byte("request")
	assert.Equal(t, []Message{a, b}, unpack(&nsq.Message{Body: body, Timestamp: 9}))
}

func TestUnpackReturnsAPlainMessageWhole(t *testing.T) {
	assert.Equal(t, []Message{{ID: "0123456789abcdef-9", Time: time.Unix(0, 9), Payload: []byte("plain"), Attempt: 1, Died: time.Unix(0, 9)}},
		unpack(&nsq.Message{ID: nsq.MessageID([]byte("0123456789abcdef")), Body: []byte("plain"), Timestamp: 9}))
}

func TestUnpackKeepsTheBytesThatItCannotDecode(t *testing.T) {
	body := wire.Bundle{Records: [][]byte{badRecord, (&wire.Envelope{ID: "a"}).Record()}}.Encode()
	messages := unpack(&nsq.Message{Body: body})
	require.Len(t, messages, 2)
	assert.ErrorIs(t, messages[0].Err, wire.ErrCorrupt)
	assert.Equal(t, badRecord, messages[0].Payload)
	assert.NoError(t, messages[1].Err, "a bad record does not spoil the next")

	messages = unpack(&nsq.Message{Body: body[:20]})
	require.Len(t, messages, 1)
	assert.ErrorIs(t, messages[0].Err, wire.ErrCorrupt)
	assert.Equal(t, body[:20], messages[0].Payload)
}
