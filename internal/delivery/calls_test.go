package delivery

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/numbers"
	"github.com/colonymq/colony/internal/wire"
)

func TestEachCallKeepsItsTypeAndNumberWhenItsBundleIsSplit(t *testing.T) {
	for seed := range uint64(500) {
		random, want := rand.New(rand.NewPCG(seed, 0)), map[uint64]string{}
		h := wire.Header{Kind: wire.Calls, Optional: wire.Optional{Numbers: numbers.List{Sequence: 1, Set: numbers.Set{{First: 7, End: 8}}}}}
		body := h.Begin(nil)
		for n := range 1 + random.Uint64N(20) {
			e := wire.Envelope{CallType: fmt.Sprint("type", random.IntN(1+int(seed%4))), ID: fmt.Sprint(7 + n), Path: []string{"a/b"}}
			body, want[7+n] = e.Append(body), e.CallType+" "+e.ID+" a/b"
		}
		calls, err := wire.Decode(wire.Seal(body))
		require.NoError(t, err)

		parts, err := split(&calls, nil)

		require.NoError(t, err)
		got := map[uint64]string{}
		for _, p := range parts {
			require.Len(t, p.records, p.numbers.Len())
			for i, record := range p.records {
				var e wire.Envelope
				require.NoError(t, e.Decode(record))
				got[p.numbers.At(i)] = string(p.contentType) + " " + e.ID + " " + e.Path[0]
			}
		}
		require.Equal(t, want, got, "seed %d", seed)
	}
}
