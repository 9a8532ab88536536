package colony_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony"
)

func TestATypedEventHasItsMessageWithinReach(t *testing.T) {
	c := newCluster(t)
	type order struct{ Item string }
	shop, mailer, orders, seen := c.Service("shop"), c.Service("mailer", new(journal).attach), make(chan order, 2), newRecorder()
	handle(t, mailer, "order", colony.OnJSON(func(ctx context.Context, o order) error {
		m, ok := colony.MessageFrom(context.WithoutCancel(ctx))
		assert.True(t, ok)
		seen.add(m)
		orders <- o
		return nil
	}))
	letters := record(t, shop, colony.DeadLetters("mailer", "order"))

	require.NoError(t, colony.PublishJSON(t.Context(), shop, "order", order{"honey"}))
	assert.Equal(t, order{"honey"}, receive(t, orders))
	assert.Equal(t, "shop", seen.all()[0].FromName)

	m := message("order", `{"Item":"wax"}`)
	m.MessageID, m.Header = "17", map[string]string{"k": "v"}
	assert.Empty(t, call(t, shop, m).Payload)
	assert.Equal(t, []any{"17", m.Header}, []any{seen.all()[1].MessageID, seen.all()[1].Header})

	publish(t, shop, message("order", "not JSON"))
	letter := letters.await(t, 1)[0]
	assert.Equal(t, "1", letter.Header[colony.HeaderAttempts])
	assert.Contains(t, letter.Header[colony.HeaderReason], "decoding the JSON payload")

	_, ok := colony.MessageFrom(t.Context())
	assert.False(t, ok)
}

func TestATypedCallHasItsMessageWithinReach(t *testing.T) {
	c := newCluster(t)
	handle(t, c.Service("greeter"), "who", colony.JSON(func(ctx context.Context, _ any) (string, error) {
		m, _ := colony.MessageFrom(ctx)
		return m.FromName, nil
	}))

	name, err := colony.CallJSON[string](t.Context(), c.Service("ant"), "who", nil)

	require.NoError(t, err)
	assert.Equal(t, "ant", name)
}
