package wire_test

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

// A source makes random values. Each field is often zero, since the format
// leaves those out.
type source struct{ *rand.Rand }

func (s source) bool() bool   { return s.IntN(2) == 0 }
func (s source) int64() int64 { return int64(s.uint64()) }
func (s source) int() int     { return int(s.uint64() % (math.MaxInt32 + 1)) }

func (s source) uint64() uint64 {
	return []uint64{0, s.Uint64(), s.Uint64() >> s.IntN(64)}[s.IntN(3)]
}

func (s source) bytes() []byte {
	b := make([]byte, []int{0, s.IntN(8), s.IntN(300)}[s.IntN(3)])
	for i := range b {
		b[i] = byte(s.Uint32())
	}
	return b
}

func (s source) string() string { return string(s.bytes()) }

func (s source) header() wire.Header {
	return wire.Header{
		Kind: wire.Kind(s.IntN(6)), Scope: wire.Scope(s.IntN(3)), Token: s.uint64(),
		Name: s.string(), ID: s.string(), ContentType: s.string(), Due: s.int64(),
		Requeued: s.bool(), Isolated: s.bool(), Hops: s.int(), Attempts: s.int(), Failures: s.int(), Reason: s.string(),
		Doubtful: s.bool(), Optional: wire.Optional{Crashes: s.int(), Checkpoint: s.uint64(), Died: int64(s.uint64())},
	}
}

// list returns n numbers, with gaps between some.
func (s source) list(n int) numbers.List {
	if n == 0 {
		return numbers.List{}
	}
	l, next := numbers.List{Sequence: s.Uint64()}, 1+s.uint64()>>3
	for range n {
		l.Set.Add(numbers.Range{First: next, End: next + 1})
		next += 1 + s.uint64()>>8
	}
	return l
}

// numbered returns a header for n records.
func (s source) numbered(n int) wire.Header {
	h := s.header()
	h.Numbers = s.list(n)
	return h
}

func (s source) control() wire.Control {
	c := wire.Control{Verb: wire.Verb(s.IntN(256)), Busy: s.bool(), Round: s.uint64(), ContentType: s.string()}
	for range s.IntN(4) {
		c.Numbers = append(c.Numbers, s.list(s.IntN(6)))
	}
	return c
}

func (s source) envelope() wire.Envelope {
	e := wire.Envelope{
		ID: s.string(), Time: s.int64(), NotBefore: s.int64(), Payload: s.bytes(),
		Ask: s.uint64(), Deadline: s.int64(), CacheKey: s.string(), Answer: s.uint64(),
		Shared: s.bool(), Endless: s.bool(), CacheHit: s.bool(), ContentType: s.string(), Code: s.string(), Text: s.string(),
		Run: s.uint64(), Attempt: s.int(), Transfer: s.uint64(), Blocked: s.bool(),
	}
	if e.CacheKey != "" {
		e.CacheTTL = s.int64()
	}
	if e.Answer != 0 {
		e.Seq, e.Step = s.uint64(), wire.Step(s.IntN(int(wire.Stop)+1))
	}
	if s.bool() {
		e.Header = map[string]string{}
		for range 1 + s.IntN(3) {
			e.Header[s.string()] = s.string()
		}
	}
	return e
}

func (s source) note() wire.Note {
	n := wire.Note{
		Profile: wire.Profile{Born: s.int64(), Version: s.uint64(), Cache: s.bool(), Leaving: s.bool(), Gone: s.bool()},
		Seq:     s.uint64(), Answers: s.uint64(), Clock: s.int64(), Ask: s.bool(), Ready: s.bool(), Alarm: s.bool(),
	}
	n.Format, n.Nodes, n.Breaks = s.int(), s.int(), s.uint64()
	for range s.IntN(4) {
		n.Subs = append(n.Subs, wire.Sub{ContentType: s.string(), Shared: s.bool(), Endless: s.bool()})
	}
	for range s.IntN(4) {
		n.Announces = append(n.Announces, s.string())
	}
	return n
}

func (s source) entry() wire.Entry {
	return wire.Entry{
		Key: wire.Key{Space: s.string(), Name: s.string()}, Stamp: wire.Stamp{Time: s.int64(), Token: s.uint64()},
		State: wire.State(s.IntN(3)), Expires: s.int64(), Value: s.bytes(),
	}
}

func (s source) frame() wire.Frame {
	return wire.Frame{
		Purpose: wire.Purpose(s.IntN(6)), Session: s.int64(), Seq: s.uint64(), Clock: s.int64(),
		Synced: s.bool(), Claims: s.uint64(), Floor: s.int64(),
	}
}

// A record is a pointer to one of the types that a bundle holds.
type record[T any] interface {
	*T
	Append([]byte) []byte
	Decode([]byte) error
}

func encode[T any, R record[T]](h wire.Header, records ...T) []byte {
	body := h.Begin(nil)
	for _, r := range records {
		body = R(&r).Append(body)
	}
	return wire.Seal(body)
}

func requireDecodes[T any, R record[T]](t *testing.T, body []byte, h wire.Header, want ...T) {
	t.Helper()
	b, err := wire.Decode(body)
	require.NoError(t, err)
	require.Equal(t, h, b.Header)
	require.Len(t, b.Records, len(want))
	var got T // reused, so that a field left over from the last record shows
	for i, record := range b.Records {
		require.NoError(t, R(&got).Decode(record))
		require.Equal(t, want[i], got)
	}
	require.Equal(t, body, b.Encode(), "a bundle is published again as it came")
}

func roundTrip[T any, R record[T]](random func(source) T) func(*testing.T) {
	return func(t *testing.T) {
		s := source{rand.New(rand.NewPCG(1, 2))}
		for range 500 {
			h, records := s.header(), make([]T, s.IntN(5))
			if s.bool() {
				h.Numbers = s.list(len(records))
			}
			for i := range records {
				records[i] = random(s)
			}
			requireDecodes[T, R](t, encode[T, R](h, records...), h, records...)
		}
	}
}

func TestRecordsSurviveARoundTrip(t *testing.T) {
	t.Run("Envelope", roundTrip(source.envelope))
	t.Run("Note", roundTrip(source.note))
	t.Run("Entry", roundTrip(source.entry))
	t.Run("Frame", roundTrip(source.frame))
}

func TestAControlSurvivesARoundTrip(t *testing.T) {
	s := source{rand.New(rand.NewPCG(1, 2))}
	var got wire.Control
	for range 500 {
		want := s.control()
		require.NoError(t, got.Decode(want.Record()))
		require.Equal(t, want, got)
	}
}

func TestTimesOutOfRangeNeverWrap(t *testing.T) {
	now := time.Now()
	assert.True(t, now.Equal(wire.Time(wire.Nanos(now))))
	assert.Zero(t, wire.Time(wire.Nanos(time.Time{})))
	assert.Equal(t, 2262, wire.Time(wire.Nanos(now.AddDate(1000, 0, 0))).Year())
	assert.Equal(t, 1677, wire.Time(wire.Nanos(now.AddDate(-1000, 0, 0))).Year())
}
