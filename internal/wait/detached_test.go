package wait

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestADetachedContextIsKnownByItsDescendants(t *testing.T) {
	type key struct{}
	type own struct{ context.Context }
	for parent, detached := range map[context.Context]bool{t.Context(): false, context.WithoutCancel(t.Context()): true} {
		ctx, cancel := context.WithTimeout(context.WithValue(own{parent}, key{}, 1), time.Minute)
		assert.Equal(t, detached, IsDetached(ctx))
		assert.Equal(t, detached, IsDetached(&own{Uncancelled(ctx)}))
		cancel()
	}
}
