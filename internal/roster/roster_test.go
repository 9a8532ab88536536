package roster

import (
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/wait"
	"github.com/colonymq/colony/internal/wire"
)

func TestOverlappingUpdatesBothTakeEffect(t *testing.T) {
	log := slog.New(slog.DiscardHandler)
	cluster, err := broker.New(broker.Config{Lookupd: []string{"127.0.0.1:1"}, Logger: log}) // never started
	require.NoError(t, err)
	r := New(Config{Cluster: cluster, Token: self, Name: "hill", Logger: log})
	defer r.Close(wait.On(t.Context()))

	overlapped := false
	require.NoError(t, r.Update(t.Context(), func(p *wire.Profile) {
		if !overlapped {
			overlapped = true
			require.NoError(t, r.Update(t.Context(), func(p *wire.Profile) { p.Announces = append(p.Announces, "ants") }))
		}
		p.Announces = append(p.Announces, "bees")
	}))

	own := r.View().Members[0]
	assert.Equal(t, []string{"ants", "bees"}, own.Announces)
	assert.EqualValues(t, 3, own.Version)
}
