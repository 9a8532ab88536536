package names_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/colonymq/colony/internal/names"
)

func TestExplainReadsTopicsBack(t *testing.T) {
	t.Parallel()
	long := strings.Repeat("long.", 20)
	for _, c := range []struct {
		contentType, service string
		needsHints           bool
	}{
		{"order.placed", "billing.v2", false},
		{"text/plain", "old audit", false},
		{"résumé", "mail", true},
		{long, long, true},
	} {
		for _, space := range []names.Space{"", "eu.test"} {
			for topic, want := range map[string]names.Meaning{
				space.Topic(c.contentType):                               {ContentType: c.contentType},
				space.Private(c.service, c.contentType):                  {ContentType: c.contentType, Service: c.service},
				space.Topic(names.DeadLetters(c.service, c.contentType)): {ContentType: c.contentType, Service: c.service, Dead: true},
			} {
				types, services := []string{"decoy", c.contentType}, []string{"decoy", c.service}
				got, _ := space.Explain(topic, types, services)
				assert.Equal(t, want, got, topic)

				want.Twin = true
				got, _ = space.Explain(names.Twin(topic), types, services)
				assert.Equal(t, want, got, "twin of %s", topic)
				assert.False(t, names.Space("eu").MayOwn(names.Twin(topic), types, services), "twin of %s", topic)

				_, ok := space.Explain(topic, nil, nil)
				assert.Equal(t, !c.needsHints, ok, "%s without hints", topic)
				assert.Equal(t, c.needsHints, space.MayOwn(topic, nil, nil), topic)

				_, ok = names.Space("eu").Explain(topic, types, services)
				assert.False(t, ok, "%s in another namespace", topic)
				assert.False(t, names.Space("eu").MayOwn(topic, types, services), topic)
			}
		}
	}
}
