package outbox

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony/internal/wire"
)

// corked runs a test with an outbox that has woken two goroutines, and holds the envelope "a".
// sent returns what has left.
func corked(t *testing.T, test func(t *testing.T, o *Outbox, sent func() [][]string)) {
	synctest.Test(t, func(t *testing.T) {
		f := new(fakeTransport)
		o := newOutbox(t, f)
		o.Cork.Woke()
		o.Cork.Woke()
		add(t, o, jobs, wire.Envelope{ID: "a"})
		test(t, o, func() [][]string {
			synctest.Wait()
			return f.ids(t)
		})
	})
}

func TestASmallBundleLeavesWhenAllWokenGoroutinesHaveRun(t *testing.T) {
	corked(t, func(t *testing.T, o *Outbox, sent func() [][]string) {
		o.Cork.Ran()
		assert.Empty(t, sent())
		add(t, o, jobs, wire.Envelope{ID: "b"})
		o.Cork.Ran()
		assert.Equal(t, [][]string{{"a", "b"}}, sent())
	})
}

func TestASmallBundleLeavesThoughGoroutinesAreWokenWithoutEnd(t *testing.T) {
	corked(t, func(t *testing.T, o *Outbox, sent func() [][]string) {
		time.Sleep(2 * maxCorked)
		o.Cork.Woke()
		o.Cork.Ran()
		assert.Equal(t, [][]string{{"a"}}, sent())
	})
}

func TestABundleThatHasGrownWaitsForNobody(t *testing.T) {
	corked(t, func(t *testing.T, o *Outbox, sent func() [][]string) {
		for range uncorkedEnvelopes - 1 {
			add(t, o, jobs, wire.Envelope{ID: "b"})
		}
		assert.Len(t, sent(), 1)
		add(t, o, jobs, wire.Envelope{ID: "c", Payload: make([]byte, uncorkedBytes)})
		assert.Len(t, sent(), 2)
	})
}

func TestCloseSendsWhatIsHeld(t *testing.T) {
	corked(t, func(t *testing.T, o *Outbox, sent func() [][]string) {
		o.Close()
		assert.Equal(t, [][]string{{"a"}}, sent())
	})
}
