package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/colonytest"
)

func TestAMissThenAHitCostOneRun(t *testing.T) {
	var out strings.Builder
	require.NoError(t, run(t.Context(), &out, colonytest.NewCluster(t).Lookupd()))
	require.Equal(t, `miss: "rain in Bergen"
hit:  "rain in Bergen"
runs of the handler: 1
`, out.String())
}
