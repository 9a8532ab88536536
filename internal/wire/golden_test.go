package wire_test

import (
	"encoding/hex"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

func golden[T any, R record[T]](h wire.Header, r T, digits string) func(*testing.T) {
	return func(t *testing.T) {
		digits = strings.Join(strings.Fields(digits), "")
		require.Equal(t, digits, hex.EncodeToString(encode[T, R](h, r)))
		body, err := hex.DecodeString(digits)
		require.NoError(t, err)
		requireDecodes[T, R](t, body, h, r)
	}
}

// Bundles wait on nsqd's disk across upgrades, and travel between releases. If
// this test fails, the format needs a new version. The lines of each bundle are
// its magic, version and checksum; its header; its record; and its padding.
func TestVersion1KeepsItsBytes(t *testing.T) {
	from := func(kind wire.Kind) wire.Header {
		return wire.Header{Kind: kind, Token: 0x0807060504030201, Name: "hill", ID: "a"}
	}
	again := from(wire.Messages)
	again.Scope, again.ContentType, again.Due, again.Requeued = wire.ToInstance, "ants", 300, true
	again.Hops, again.Attempts, again.Failures, again.Reason = 3, 4, 5, "why"

	t.Run("event", golden(from(wire.Messages), wire.Envelope{ID: "id", Time: 0x11, Payload: []byte("ant")}, `
		c04c4e59 01 90e057dc
		00 00 00 0102030405060708 0468696c6c 0161 00 00 00 00 00 00
		0f000000 03 026964 1100000000000000 616e74
		00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000`))
	t.Run("request", golden(again, wire.Envelope{
		ID: "id", Time: 0x11, NotBefore: 0x22, Header: map[string]string{"k": "v"}, Payload: []byte("ant"),
		Ask: 7, Deadline: 0x33, CacheKey: "key", CacheTTL: 0x44,
	}, `
		c04c4e59 01 4b05f305
		00 02 01 0102030405060708 0468696c6c 0161 04616e7473 ac02 03 04 05 03776879
		32000000 8f07 026964 1100000000000000 07 3300000000000000 01 016b 0176 2200000000000000 036b6579 4400000000000000 616e74
		00000000`))
	t.Run("reply", golden(from(wire.Replies), wire.Envelope{
		Answer: 7, Seq: 2, Step: wire.Failed, Shared: true, CacheHit: true, ContentType: "bees", Code: "c", Text: "t", Payload: []byte{},
	}, `
		c04c4e59 01 226f8fb0
		01 00 00 0102030405060708 0468696c6c 0161 00 00 00 00 00 00
		0e000000 b038 07 02 03 0462656573 0163 0174
		00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000`))
	t.Run("note", golden(from(wire.Roster), wire.Note{
		Profile: wire.Profile{Born: 0x11, Version: 2, Subs: []wire.Sub{{ContentType: "ants", Shared: true}}, Announces: []string{"bees"}, Cache: true},
		Seq:     3, Answers: 4, Clock: 0x22, Ready: true,
	}, `
		c04c4e59 01 c77ca917
		02 00 00 0102030405060708 0468696c6c 0161 00 00 00 00 00 00
		22000000 11 1100000000000000 2200000000000000 02 03 04 01 04616e7473 01 01 0462656573 00
		00000000 00000000 00000000 00000000 00000000 00000000 00000000`))
	t.Run("entry", golden(from(wire.Cache), wire.Entry{
		Key: wire.Key{Space: "s", Name: "k"}, Stamp: wire.Stamp{Time: 0x11, Token: 0x22}, State: wire.Claimed, Expires: 300, Value: []byte("v"),
	}, `
		c04c4e59 01 5493aadf
		03 00 00 0102030405060708 0468696c6c 0161 00 00 00 00 00 00
		18000000 0173 016b 1100000000000000 2200000000000000 02 ac02 76
		00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000`))
	t.Run("frame", golden(from(wire.Cache), wire.Frame{
		Purpose: wire.LastPart, Session: 0x11, Seq: 2, Clock: 0x22, Synced: true, Claims: 3, Floor: 0x33,
	}, `
		c04c4e59 01 c58acdff
		03 00 00 0102030405060708 0468696c6c 0161 00 00 00 00 00 00
		1c000000 05 01 1100000000000000 2200000000000000 3300000000000000 02 03
		00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000`))
}

// A header of version 2 ends with its optional fields.
func TestVersion2KeepsItsBytes(t *testing.T) {
	from := func(kind wire.Kind) wire.Header {
		h := wire.Header{Kind: kind, Token: 0x0807060504030201, Name: "hill", ID: "a"}
		h.Numbers = numbers.List{Sequence: 0x55, Set: numbers.Set{{First: 300, End: 301}}}
		return h
	}
	again := from(wire.Messages)
	again.Doubtful, again.Crashes, again.Checkpoint = true, 2, 9
	roster := from(wire.Roster)
	roster.Numbers = numbers.List{}

	t.Run("event", golden(again, wire.Envelope{Payload: []byte("ant")}, `
		c04c4e59 02 55d6ce08
		00 00 04 0102030405060708 0468696c6c 0161 00 00 00 00 00 00 12 010a5500000000000000ac02 020102 030109
		04000000 00 616e74
		00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000`))
	t.Run("reply", golden(from(wire.Replies), wire.Envelope{Answer: 7, Seq: 2, Run: 5, Attempt: 3, Blocked: true, Payload: []byte("ant")}, `
		c04c4e59 02 9698330d
		01 00 00 0102030405060708 0468696c6c 0161 00 00 00 00 00 00 0c 010a5500000000000000ac02
		10000000 90c001 07 02 00 06 010105 020103 616e74
		00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000`))
	t.Run("credit", golden(from(wire.Replies), wire.Envelope{Answer: 5, Seq: 128, Step: wire.Credit, Payload: []byte{}}, `
		c04c4e59 02 43859a45
		01 00 00 0102030405060708 0468696c6c 0161 00 00 00 00 00 00 0c 010a5500000000000000ac02
		05000000 10 05 8001 09
		00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000`))
	t.Run("note, which stays in version 1", golden(roster, wire.Note{Profile: wire.Profile{Format: 2}, Nodes: 3, Breaks: 4}, `
		c04c4e59 01 5fd29a06
		02 00 00 0102030405060708 0468696c6c 0161 00 00 00 00 00 00
		1e000000 00 0000000000000000 0000000000000000 00 00 00 00 00 03 06 010102 020104
		00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000`))

	gaps := numbers.List{Sequence: 0x55, Set: numbers.Set{{First: 3, End: 5}, {First: 9, End: 10}}}
	t.Run("numbers with a gap", func(t *testing.T) {
		h := from(wire.Messages)
		h.Numbers = gaps
		requireDigits(t, encode(h, make([]wire.Envelope, 3)...), `
		c04c4e59 02 1b20baba
		00 00 00 0102030405060708 0468696c6c 0161 00 00 00 00 00 00 0d 010b5500000000000000030204
		01000000 00
		01000000 00
		01000000 00
		00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000 00000000`)
	})
	t.Run("control", func(t *testing.T) {
		c := wire.Control{Verb: wire.Verdict, Busy: true, Round: 7, ContentType: "ants", Numbers: []numbers.List{gaps}}
		requireDigits(t, c.Record(), "12 01 07 04616e7473 01 5500000000000000 02 0302 0401")
	})
	t.Run("constants", func(t *testing.T) {
		assert.Equal(t, []wire.Kind{4, 5}, []wire.Kind{wire.Window, wire.Ledger})
		assert.Equal(t, []wire.Step{8, 9, 10}, []wire.Step{wire.Lost, wire.Credit, wire.Stop})
		assert.Equal(t, []wire.Verb{0, 1, 2, 3, 16, 17, 18, 19, 20}, []wire.Verb{
			wire.Received, wire.Missed, wire.Closing, wire.Flushed, wire.Finished, wire.Claim, wire.Verdict, wire.Hello, wire.Contested,
		})
	})
}

func requireDigits(t *testing.T, got []byte, digits string) {
	t.Helper()
	require.Equal(t, strings.Join(strings.Fields(digits), ""), hex.EncodeToString(got))
}
