package ops

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/colonymq/colony/internal/names"
	"github.com/colonymq/colony/internal/roster"
	"github.com/colonymq/colony/internal/wire"
)

const space = names.Space("prod")

// longType is cut short in topic names, so nobody can guess it from them.
var longType = strings.Repeat("long", 20)

func member(name, id string, subs ...wire.Sub) *roster.Member {
	return &roster.Member{Token: 7, Name: name, ID: id, Profile: wire.Profile{Subs: subs}}
}

func unicast(contentType string) wire.Sub   { return wire.Sub{ContentType: contentType, Shared: true} }
func multicast(contentType string) wire.Sub { return wire.Sub{ContentType: contentType} }

func deadQueue(service, contentType string) *Queue {
	return &Queue{Topic: space.Topic(names.DeadLetters(service, contentType)), Channel: names.DeadChannel, Dead: true}
}

// resolved returns the survey of queues that have only their NSQ names.
func resolved(hint Filter, members []*roster.Member, queues ...*Queue) *Survey {
	s := &Survey{Members: members, Queues: queues}
	s.resolveNames(space, hint, func(*Queue) string { return "" })
	return s
}

func TestFilterSelectsByServiceAndContentType(t *testing.T) {
	known := &Queue{Topic: "t", Service: "billing", ContentType: "order"}
	unknownType, unknown := &Queue{Topic: "t", Service: "billing"}, &Queue{Topic: "t"}
	for _, c := range []struct {
		filter Filter
		queue  *Queue
		want   bool
	}{
		{Filter{}, known, true},
		{Filter{}, unknown, true},
		{Filter{"billing", ""}, known, true},
		{Filter{"billing", "order"}, known, true},
		{Filter{"billing", "refund"}, known, false},
		{Filter{"billing", "t"}, known, false},
		{Filter{"mail", ""}, known, false},
		{Filter{"billing", ""}, unknownType, false},
		{Filter{"billing", "t"}, unknownType, true},
		{Filter{"mail", "t"}, unknownType, false},
		{Filter{"mail", "t"}, unknown, true},
	} {
		assert.Equal(t, c.want, c.filter.matches(c.queue), "%+v, %+v", c.filter, c.queue)
	}
}

func TestQueuesAreRecognisedByTheirNSQNames(t *testing.T) {
	topic, private := space.Topic("order"), space.Private("billing", "order")
	for name, want := range map[string]Queue{
		"unicast":                 {Topic: topic, Channel: "billing", Service: "billing", ContentType: "order"},
		"no subscriber":           {Topic: topic, ContentType: "order"},
		"multicast":               {Topic: topic, Channel: names.Own("1.dash", 7), Service: "dashboard", ContentType: "order"},
		"private":                 {Topic: private, Channel: "billing", Service: "billing", ContentType: "order", Private: true},
		"private without channel": {Topic: private, Service: "billing", ContentType: "order", Private: true},
		"dead letters":            {Topic: deadQueue("billing", "order").Topic, Channel: names.DeadChannel, Service: "billing", ContentType: "order", Dead: true},
		"unknown content type":    {Topic: space.Topic(longType), Channel: "billing", Service: "billing"},
	} {
		s := resolved(Filter{}, []*roster.Member{member("dashboard", "1")}, &Queue{Topic: want.Topic, Channel: want.Channel, Dead: want.Dead})
		assert.Equal(t, []*Queue{&want}, s.Queues, name)
	}
}

func TestAShortenedNameIsRecognisedFromAnySource(t *testing.T) {
	announcer := member("shop", "1")
	announcer.Announces = []string{longType}
	for name, c := range map[string]struct {
		hint    Filter
		members []*roster.Member
		header  string
	}{
		"hint":               {hint: Filter{ContentType: longType}},
		"subscription":       {members: []*roster.Member{member("mail", "1", unicast(longType))}},
		"announcement":       {members: []*roster.Member{announcer}},
		"dead-letter reader": {members: []*roster.Member{member("support", "1", unicast(names.DeadLetters("billing", longType)))}},
		"dead letter":        {header: longType},
	} {
		// Only the second queue's channel reveals the service that the first belongs to.
		dead := deadQueue("billing", longType)
		s := Survey{Members: c.members, Queues: []*Queue{dead, {Topic: space.Topic("order"), Channel: "billing"}}}
		s.resolveNames(space, c.hint, func(*Queue) string {
			assert.NotEmpty(t, c.header, "%s: the survey read a dead letter without need", name)
			return c.header
		})
		assert.Equal(t, [2]string{"billing", longType}, [2]string{dead.Service, dead.ContentType}, name)
	}
}

func TestOtherNamespacesAndUnknownEphemeralChannelsAreLeftOut(t *testing.T) {
	s := Survey{Queues: []*Queue{
		{Topic: "order", Channel: "billing"},
		{Topic: names.Space("test").Topic("order"), Channel: "billing"},
		{Topic: names.Space("prod.eu").Topic("order"), Channel: "billing"},
		{Topic: names.Space("test").Topic(names.DeadLetters("billing", longType)), Channel: names.DeadChannel, Dead: true},
		{Topic: space.Topic("order"), Channel: names.Own(tailLabel, 8)},
	}}
	s.resolveNames(space, Filter{}, func(q *Queue) string {
		t.Errorf("the survey read from %s, which belongs to another namespace", q.Topic)
		return ""
	})
	assert.Empty(t, s.Queues)
	assert.True(t, s.hasChannel[space.Topic("order")])
}

func TestAUnicastChannelIsLeftOverOnlyIfAllReplicasUseMulticast(t *testing.T) {
	changed := member("billing", "1", multicast("order"))
	for name, c := range map[string]struct {
		members []*roster.Member
		want    bool
	}{
		"all multicast":   {[]*roster.Member{changed, member("mail", "1", unicast("order"))}, true},
		"during a deploy": {[]*roster.Member{changed, member("billing", "2", unicast("order"))}, false},
		"service is down": {nil, false},
	} {
		s := resolved(Filter{}, c.members, &Queue{Topic: space.Topic("order"), Channel: "billing"})
		require.Len(t, s.Queues, 1, name)
		assert.Equal(t, c.want, s.Queues[0].Leftover, name)
	}
	own := &Queue{Topic: space.Topic("order"), Channel: names.Own("1.billing", 7)}
	resolved(Filter{}, []*roster.Member{changed}, own)
	assert.False(t, own.Leftover, "the multicast channel itself is in use")
}
