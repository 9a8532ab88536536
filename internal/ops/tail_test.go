package ops

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony/internal/broker"
	"github.com/colonymq/colony/internal/names"
)

func TestATailFollowsConsumersButNotOtherTails(t *testing.T) {
	for channel, want := range map[broker.ChannelStats]bool{
		{Name: "billing"}: true,
		{Name: names.Own("dashboard", 7), Clients: 1}: true,
		{Name: names.Own("dashboard", 7)}:             false,
		{Name: names.Own(tailLabel, 7), Clients: 1}:   false,
	} {
		assert.Equal(t, want, isConsumer(channel), "%+v", channel)
	}
}
